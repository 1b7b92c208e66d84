"""BERT, RoBERTa, XLM-R and DistilBERT."""

from dataclasses import replace

from tfpipe.models.text.architecture import Architecture
from tfpipe.models.text.families.base import Config, Family, require

_DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "classifier_dropout": "seq_classif_dropout",
}


def architecture(config: Config) -> Architecture:
    require(config, position_embedding_type="absolute", is_decoder=False)
    dropout, head_dropout = config.get("hidden_dropout_prob", 0.1), config.get("classifier_dropout")
    return Architecture(
        vocabulary_size=config["vocab_size"],
        width=config["hidden_size"],
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        inner_width=config["intermediate_size"],
        positions=config["max_position_embeddings"],
        token_types=config.get("type_vocab_size", 2),
        activation=config.get("hidden_act", "gelu"),
        epsilon=config.get("layer_norm_eps", 1e-12),
        dropout=dropout,
        attention_dropout=config.get("attention_probs_dropout_prob", 0.1),
        head_dropout=dropout if head_dropout is None else head_dropout,
        head_activation="tanh",
        pooling=config.get("tfpipe_pooling", "first"),
    )


def _roberta(config: Config) -> Architecture:
    return replace(architecture(config), position_pad_id=config.get("pad_token_id", 1))


def _distilbert(config: Config) -> Architecture:
    config = config | {key: config[own] for key, own in _DISTILBERT_KEYS.items() if own in config}
    return replace(architecture(config), token_types=0, head_activation="relu")


def block_modules(blocks: str, **layers: str) -> dict[str, str]:
    return {
        f"block/{layer}": " ".join(f".{blocks}.{{}}.{name}" for name in names.split())
        for layer, names in layers.items()
    }


MODULES = {
    "embeddings/word": ".embeddings.word_embeddings",
    "embeddings/position": ".embeddings.position_embeddings",
    "embeddings/type": ".embeddings.token_type_embeddings",
    "embeddings/norm": ".embeddings.LayerNorm",
    **block_modules(
        "encoder.layer",
        qkv="attention.self.query attention.self.key attention.self.value",
        attended="attention.output.dense",
        attended_norm="attention.output.LayerNorm",
        inner="intermediate.dense",
        outer="output.dense",
        outer_norm="output.LayerNorm",
    ),
    "pooler/dense": "classifier.dense",
    "classifier/dense": "classifier.out_proj",
}
"""RoBERTa's, from which most others differ least."""

BERT = Family(
    title="Bert",
    root="bert",
    architecture=architecture,
    modules=MODULES | {"pooler/dense": ".pooler.dense", "classifier/dense": "classifier"},
)
ROBERTA = Family(title="Roberta", root="roberta", architecture=_roberta, modules=MODULES)
XLM_ROBERTA = replace(ROBERTA, title="XLMRoberta")
DISTILBERT = Family(
    title="DistilBert",
    root="distilbert",
    architecture=_distilbert,
    modules=MODULES
    | block_modules(
        "transformer.layer",
        qkv="attention.q_lin attention.k_lin attention.v_lin",
        attended="attention.out_lin",
        attended_norm="sa_layer_norm",
        inner="ffn.lin1",
        outer="ffn.lin2",
        outer_norm="output_layer_norm",
    )
    | {"pooler/dense": "pre_classifier", "classifier/dense": "classifier"},
)
