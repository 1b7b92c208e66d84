import numpy as np
import pytest
import tensorflow as tf

from tfpipe.backends.kernels import Kernels
from tfpipe.backends.tensorflow.kernels import UncompiledKernels
from tfpipe.models.network import TokenUsage
from tfpipe.models.text import checkpoint
from tfpipe.models.text.network import TextNetwork
from tfpipe.recipe import Recipe
from tfpipe.tasks.base import Head

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXTS = ["Short.", "A longer one, with <pad> and [PAD] typed in it, and then some more words."]


def heads(classes):
    return [Head(tuple(classes), "single_label_classification")]


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-uncased",
    ],
)
def test_pretrained_outputs_equal_pytorchs(name, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = dict(tokenizer(TEXTS, TEXTS[::-1][:1] * 2, padding=True, return_tensors="np"))
    inputs = {key: tf.constant(ids, tf.int32) for key, ids in batch.items()}
    network = TextNetwork(name, heads("abc"), TokenUsage(np.unique(batch["input_ids"]), 40))
    network.save(str(tmp_path))
    # Only the new head comes from tfpipe; the encoder is read from the original by transformers.
    ours = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=3)
    head = {key: value for key, value in ours.state_dict().items() if "classifier" in key}
    theirs.load_state_dict(head, strict=False)
    for reference in (theirs, ours):
        with torch.no_grad():
            expected = reference(**{key: torch.tensor(ids) for key, ids in batch.items()}).logits
        for is_static in (True, False):
            network.configure("float32", Kernels() if is_static else UncompiledKernels())
            found = network({"text": inputs})
            np.testing.assert_allclose(found, expected.numpy(), atol=1e-4)
    print(name, "largest difference", np.abs(found - expected.numpy()).max())


@pytest.mark.parametrize(("is_static", "recompute"), [(True, False), (False, False), (False, True)])
def test_gradients_equal_pytorchs(tiny_bert, is_static, recompute):
    ids = np.array([[2, 5, 6, 7, 14, 3], [2, 15, 3, 0, 0, 0]], np.int32)
    batch = {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int32)}
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_bert)
    network = TextNetwork(tiny_bert, heads("ab"))
    model, head = network.model, reference.classifier
    model.classifier.set_weights([head.weight.detach().numpy().T, head.bias.detach().numpy()])
    network.configure("float32", Kernels() if is_static else UncompiledKernels())
    network.tune(Recipe(model="", target=(), dropout=0, gradient_checkpointing=recompute))

    reference(
        **{k: torch.tensor(v).long() for k, v in batch.items()}
    ).logits.square().sum().backward()
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(tf.nest.map_structure(tf.constant, batch), training=True) ** 2)
    for weight, gradient in zip(model.weights, tape.gradient(loss, model.weights), strict=True):
        weight.assign(tf.convert_to_tensor(gradient))
    found = checkpoint.extract(model, checkpoint.FAMILIES["bert"])
    for name, parameter in reference.named_parameters():
        np.testing.assert_allclose(found[name], parameter.grad, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("kernels", [Kernels(), UncompiledKernels()])
def test_dropout_drops_at_its_rate_and_follows_its_seed(kernels):
    first, again, other = (
        kernels.dropout(tf.ones([500, 77]), 0.1, tf.constant([1, n])).numpy() for n in (1, 1, 2)
    )
    assert (first == 0).mean() == pytest.approx(0.1, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.01)
    assert (first == again).all()
    assert ((first == 0) & (other == 0)).mean() == pytest.approx(0.01, abs=0.004)
