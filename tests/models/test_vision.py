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


def pooled_and_input(name, mean, deviation):
    import keras

    pixels = np.stack([support.photo(seed, 224, 224) for seed in range(2)])
    request = Request(inputs=[Image(name="x", columns=("x",))], heads=[Head(("a", "b"), "")])
    model = vision.ImageNetwork.create(name, request).model
    pooled = keras.Model(model.input, model.get_layer("classifier").input)(pixels)
    return pooled, torch.tensor((pixels / 255 - mean) / deviation).float().permute(0, 3, 1, 2)


def test_vit_equals_transformers():
    from transformers import ViTModel

    name = "google/vit-base-patch16-224"
    found, x = pooled_and_input(name, 0.5, 0.5)
    with torch.no_grad():
        expected = ViTModel.from_pretrained(name)(x).last_hidden_state[:, 0]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_resnet_equals_its_pytorch_layers():
    from safetensors.torch import load_file

    name = "timm/resnet18.a1_in1k"
    found, x = pooled_and_input(name, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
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
