"""ModernBERT: norms first, gated layers, rotary positions, and mostly local attention."""

from tfpipe.models.text.architecture import Architecture
from tfpipe.models.text.families import bert
from tfpipe.models.text.families.base import Config, Family, require

_BIASES = {
    "attention_bias": ("qkv", "attended"),
    "mlp_bias": ("inner", "outer"),
    "norm_bias": ("norm",),
    "classifier_bias": ("pooler",),
}


def _base_of_waves(config: Config, is_local: bool) -> float:
    """transformers 5 writes it in another place than 4 did."""
    kind = "sliding_attention" if is_local else "full_attention"
    given = ((config.get("rope_parameters") or {}).get(kind) or {}) | (
        config.get("rope_scaling") or {}
    )
    require(given, rope_type="default")
    whole = config.get("global_rope_theta", 160_000.0)
    return (
        given.get("rope_theta") or (is_local and config.get("local_rope_theta", 10_000.0)) or whole
    )


def _architecture(config: Config) -> Architecture:
    depth, every = config["num_hidden_layers"], config.get("global_attn_every_n_layers", 3)
    is_local = [kind == "sliding_attention" for kind in config.get("layer_types") or ()]
    is_local = is_local or [bool(number % every) for number in range(depth)]
    return Architecture(
        vocabulary_size=config["vocab_size"],
        width=config["hidden_size"],
        depth=depth,
        heads=config["num_attention_heads"],
        inner_width=config["intermediate_size"],
        positions=config["max_position_embeddings"],
        token_types=0,
        activation=config.get("hidden_activation", "gelu"),
        epsilon=config.get("norm_eps", 1e-5),
        dropout=config.get("mlp_dropout", 0.0),
        attention_dropout=config.get("attention_dropout", 0.0),
        head_dropout=config.get("classifier_dropout", 0.0),
        head_activation=config.get("classifier_activation", "gelu"),
        pooling="mean" if config.get("classifier_pooling") == "mean" else "first",
        has_position_table=False,
        attention="rotary",
        attention_options={
            "bases": [_base_of_waves(config, each) for each in is_local],
            "windows": [config.get("local_attention", 128) // 2 * each for each in is_local],
        },
        is_pre_norm=True,
        is_gated=True,
        unbiased=[name for key, names in _BIASES.items() if not config.get(key) for name in names],
    )


MODERNBERT = Family(
    title="ModernBert",
    root="model",
    architecture=_architecture,
    modules={
        "embeddings/word": ".embeddings.tok_embeddings",
        "embeddings/norm": ".embeddings.norm",
        **bert.block_modules(
            "layers",
            qkv="attn.Wqkv",
            attended="attn.Wo",
            attended_norm="attn_norm",
            inner="mlp.Wi",
            outer="mlp.Wo",
            outer_norm="mlp_norm",
        ),
        "last/norm": ".final_norm",
        "pooler/dense": "head.dense",
        "pooler/norm": "head.norm",
        "classifier/dense": "classifier",
    },
    pooling_config=lambda pooling: {"classifier_pooling": "mean" if pooling == "mean" else "cls"},
)
