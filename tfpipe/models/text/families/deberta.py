"""DeBERTa-v2 and v3, which share one architecture."""

from dataclasses import replace

from tfpipe.models.text.architecture import Architecture
from tfpipe.models.text.families import bert
from tfpipe.models.text.families.base import Config, Family, require

_DEFAULTS = {
    "type_vocab_size": 0,
    "layer_norm_eps": 1e-7,
    "relative_attention": False,
    "share_att_key": False,
}


def _architecture(config: Config) -> Architecture:
    config = _DEFAULTS | config | {"classifier_dropout": config.get("cls_dropout")}
    like_bert, terms = bert.architecture(config), config.get("pos_att_type") or []
    terms = terms.lower().replace(" ", "").split("|") if isinstance(terms, str) else terms
    # Every checkpoint that Microsoft published has these.
    require(
        config | {"pos_att_type": sorted(terms)},
        relative_attention=True,
        share_att_key=True,
        pos_att_type=["c2p", "p2c"],
        embedding_size=like_bert.width,
        attention_head_size=like_bert.width // like_bert.heads,
        conv_groups=1,
    )
    reach = max(config.get("max_relative_positions", 0), 0) or like_bert.positions
    bands, size = max(config.get("position_buckets", 0), 0), config.get("conv_kernel_size", 0)
    has_table = config.get("position_biased_input", True)
    return replace(
        like_bert,
        has_position_table=has_table,
        # Distances have no end, and competitions read essays of thousands of tokens so.
        positions=like_bert.positions if has_table else 2**31 - 1,
        attention="disentangled",
        attention_options={
            "reach": reach,
            "span": bands or reach,
            "is_banded": bool(bands),
            "has_norm": "layer_norm" in config.get("norm_rel_ebd", "").lower(),
        },
        convolution=(size, config.get("conv_act", "tanh")) if size > 0 else None,
        head_activation=config.get("pooler_hidden_act", "gelu"),
    )


DEBERTA = Family(
    title="DebertaV2",
    root="deberta",
    architecture=_architecture,
    modules=bert.MODULES
    | bert.block_modules(
        "encoder.layer",
        qkv="attention.self.query_proj attention.self.key_proj attention.self.value_proj",
    )
    | {
        "distances/distance": ".encoder.rel_embeddings",
        "distances/norm": ".encoder.LayerNorm",
        "convolution/dense": ".encoder.conv.conv",
        "convolution/norm": ".encoder.conv.LayerNorm",
        "pooler/dense": "pooler.dense",
        "classifier/dense": "classifier",
    },
)
