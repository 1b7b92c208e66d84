import numpy as np
import pytest
import support
import tensorflow as tf

from tfpipe import UserError
from tfpipe.backends.kernels import Kernels
from tfpipe.backends.tensorflow.kernels import UncompiledKernels
from tfpipe.models.network import TokenUsage
from tfpipe.models.text import checkpoint
from tfpipe.models.text.families import FAMILIES
from tfpipe.models.text.network import TextNetwork
from tfpipe.recipe import Recipe
from tfpipe.tasks.base import Head

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXTS = ["Short.", "A longer one, with <pad> and [PAD] typed in it, and then some more words."]
ALL_KERNELS = [Kernels(), UncompiledKernels(fuses=False), UncompiledKernels(fuses=True)]


def heads(classes):
    return [Head(tuple(classes), "single_label_classification")]


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-uncased",
        "answerdotai/ModernBERT-base",
        "sentence-transformers/all-mpnet-base-v2",
    ],
)
def test_pretrained_outputs_equal_pytorchs(name, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    # Distances tell only in long rows: ModernBERT's window is 128, as is MPNet's last band.
    second = TEXTS[1] * (7 if "Modern" in name or "mpnet" in name else 1)
    batch = dict(tokenizer(TEXTS, [TEXTS[1], second], padding=True, return_tensors="np"))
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
        for kernels in ALL_KERNELS:
            network.configure("float32", kernels)
            found = network({"text": inputs})
            np.testing.assert_allclose(found, expected.numpy(), atol=1e-4)
    print(name, "largest difference", np.abs(found - expected.numpy()).max())


def random_model(folder, model_type, **options):
    """Made by transformers, with weights large enough for every term to matter."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=30,
        num_hidden_layers=3,
        id2label={0: "a", 1: "b"},
        **sizes,
        **options,
    )
    config.problem_type = "single_label_classification"
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    for name, parameter in model.named_parameters():
        parameter.data.normal_("norm.weight" in name.lower(), 0.3)
    model.save_pretrained(folder, max_shard_size="8KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    return model


def padded_batch(width):
    ids = np.random.default_rng(0).integers(2, 30, (3, width), np.int32)
    mask = (np.arange(width) < [[width], [width // 2], [1]]).astype(np.int32)
    return {"input_ids": ids * mask, "attention_mask": mask}


MODERN = {"pad_token_id": 0, "local_attention": 6, "bos_token_id": 1, "eos_token_id": 2}
MODERN |= {"cls_token_id": 1, "sep_token_id": 2}
BIASES = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True)
RANDOM_MODELS = [
    ("bert", {}, 6),
    ("electra", {"embedding_size": 8}, 20),
    ("electra", {"embedding_size": 16}, 20),
    ("mpnet", {}, 150),
    ("modernbert", MODERN | {"classifier_pooling": "mean"}, 20),
    ("modernbert", MODERN | BIASES | {"global_attn_every_n_layers": 2}, 20),
    # deberta-v3's own bands, and a row longer than its 512 positions.
    ("deberta-v2", support.DEBERTA | {"position_buckets": 256}, 600),
    ("deberta-v2", support.NEWER_FAMILIES["deberta-v2"] | {"max_relative_positions": 16}, 30),
    (
        "deberta-v2",
        support.DEBERTA
        | {"position_buckets": -1, "max_relative_positions": 4}
        | {"position_biased_input": True, "norm_rel_ebd": "none", "type_vocab_size": 2},
        20,
    ),
]


@pytest.mark.parametrize(("model_type", "options", "width"), RANDOM_MODELS)
def test_outputs_and_gradients_equal_pytorchs(tmp_path, model_type, options, width):
    reference, batch = random_model(tmp_path, model_type, **options), padded_batch(width)
    expected = reference(**{k: torch.tensor(v).long() for k, v in batch.items()}).logits
    expected.square().sum().backward()
    batch = tf.nest.map_structure(tf.constant, batch)
    for number, kernels in enumerate(ALL_KERNELS):
        network = TextNetwork(str(tmp_path), heads("ab"))
        network.configure("float32", kernels)
        network.tune(Recipe(model="", target=(), dropout=0, gradient_checkpointing=number == 2))
        model = network.model
        # Traced, since only then are the kernels fused.
        predict = tf.function(model, autograph=False) if number == 2 else model
        np.testing.assert_allclose(predict(batch), expected.detach(), atol=1e-4)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(batch, training=True) ** 2)
        for weight, gradient in zip(model.weights, tape.gradient(loss, model.weights), strict=True):
            weight.assign(tf.convert_to_tensor(gradient))
        found = checkpoint.extract(model, FAMILIES[model_type])
        assert found.keys() == dict(reference.named_parameters()).keys()
        for name, parameter in reference.named_parameters():
            np.testing.assert_allclose(
                found[name], parameter.grad, rtol=1e-3, atol=2e-5, err_msg=name
            )


def test_in_bfloat16_both_kernels_agree_and_rows_keep_their_own_scores(tiny_bert):
    ids = np.random.default_rng(0).integers(5, 16, (1000, 12), np.int32)
    batch, found = {"text": {"input_ids": ids, "attention_mask": np.ones_like(ids)}}, []
    for precision, kernels in zip(("float32", "bfloat16", "bfloat16"), ALL_KERNELS, strict=True):
        network = TextNetwork(tiny_bert, heads("ab"))
        network.configure(precision, kernels)
        found.append(tf.function(network, autograph=False)(batch).numpy()[:, 0])
        assert len(np.unique(found[-1])) > 990
    for each in found[1:]:
        # Rounding differs by processor, and with AVX2 the worst row is 1.03e-3 off.
        assert np.quantile(abs(each - found[0]), 0.99) < 1e-3
        np.testing.assert_allclose(each, found[0], atol=1.5e-3)


def test_a_config_that_would_be_read_wrongly_is_refused(tmp_path):
    random_model(tmp_path, "deberta-v2", **support.DEBERTA | {"share_att_key": False})
    with pytest.raises(UserError, match="share_att_key = False"):
        TextNetwork(str(tmp_path), heads("ab"))


@pytest.mark.parametrize("kernels", [Kernels(), UncompiledKernels()])
def test_dropout_drops_at_its_rate_and_follows_its_seed(kernels):
    first, again, other = (
        kernels.dropout(tf.ones([500, 77]), 0.1, tf.constant([1, n])).numpy() for n in (1, 1, 2)
    )
    assert (first == 0).mean() == pytest.approx(0.1, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.01)
    assert (first == again).all()
    assert ((first == 0) & (other == 0)).mean() == pytest.approx(0.01, abs=0.004)
