import numpy as np
import pytest
import support

from tfpipe.features.image import Image
from tfpipe.models import vision
from tfpipe.models.network import Request
from tfpipe.plumbing import hub
from tfpipe.tasks.base import Head

torch = pytest.importorskip("torch")
F = torch.nn.functional


def pooled_and_input(name, mean, deviation, size=(224, 224), folder=None):
    """With a folder, of the network as it is opened from there."""
    pixels = np.stack([support.photo(seed, *size) for seed in range(2)])
    picture = Image(name="x", columns=("x",), size=size)
    request = Request(inputs=[picture], heads=[Head(("a", "b"), "")])
    network = vision.ImageNetwork.create(name, request)
    if folder:
        network.save(folder)
        network = vision.ImageNetwork.open(folder, request)
    pooled = network.outputs_and_embeddings({"x": pixels})[1]
    return pooled, torch.tensor((pixels / 255 - mean) / deviation).float().permute(0, 3, 1, 2)


IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@pytest.mark.parametrize("size", [(224, 224), (48, 260)])
def test_vit_equals_transformers(size):
    from transformers import ViTModel

    name = "google/vit-base-patch16-224"
    found, x = pooled_and_input(name, 0.5, 0.5, size)
    with torch.no_grad():
        expected = ViTModel.from_pretrained(name)(x, interpolate_pos_encoding=True)
    np.testing.assert_allclose(found, expected.last_hidden_state[:, 0], atol=1e-4)


def test_dinov2_equals_transformers(tmp_path):
    from transformers import Dinov2Model

    name = "facebook/dinov2-small"
    found, x = pooled_and_input(name, *IMAGENET, (100, 56), str(tmp_path))
    with torch.no_grad():
        expected = Dinov2Model.from_pretrained(name)(x).last_hidden_state[:, 0]
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("size", [(224, 224), (75, 60)])
def test_efficientnet_equals_its_pytorch_layers(size):
    from safetensors.torch import load_file

    name = "timm/efficientnet_b0.ra_in1k"
    found, x = pooled_and_input(name, *IMAGENET, size)
    weights = load_file(hub.need_file(name, hub.WEIGHTS))

    def convolve(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = F.conv2d(
            x, kernel, None, stride, kernel.shape[-1] // 2, 1, x.shape[1] // kernel.shape[1]
        )
        parts = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts))

    def excite(x, block):
        reduce, expand = (
            [weights[f"{block}.se.conv_{layer}.{part}"] for part in ("weight", "bias")]
            for layer in ("reduce", "expand")
        )
        return x * F.conv2d(F.silu(F.conv2d(x.mean((2, 3), True), *reduce)), *expand).sigmoid()

    x = F.silu(convolve(x, "conv_stem", "bn1", 2))
    x = excite(F.silu(convolve(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1")), "blocks.0.0")
    x = convolve(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2")
    for stage, (count, stride) in enumerate([(2, 2), (2, 2), (3, 2), (3, 1), (4, 2), (1, 1)], 1):
        for number in range(count):
            block = f"blocks.{stage}.{number}"
            y = F.silu(convolve(x, f"{block}.conv_pw", f"{block}.bn1"))
            y = F.silu(convolve(y, f"{block}.conv_dw", f"{block}.bn2", 1 if number else stride))
            y = convolve(excite(y, block), f"{block}.conv_pwl", f"{block}.bn3")
            x = x + y if number else y
    np.testing.assert_allclose(
        found, F.silu(convolve(x, "conv_head", "bn2")).mean((2, 3)), atol=1e-4
    )


def test_resnet_equals_its_pytorch_layers():
    from safetensors.torch import load_file

    name = "timm/resnet18.a1_in1k"
    found, x = pooled_and_input(name, *IMAGENET)
    weights = load_file(hub.need_file(name, hub.WEIGHTS))

    def convolve(x, conv, norm, stride):
        kernel = weights[f"{conv}.weight"]
        x = F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts))

    x = F.max_pool2d(convolve(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = convolve(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks).relu()
        y = convolve(y, f"{block}.conv2", f"{block}.bn2", 1)
        x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = (x + y).relu()
    np.testing.assert_allclose(found, x.mean((2, 3)), atol=1e-4)
