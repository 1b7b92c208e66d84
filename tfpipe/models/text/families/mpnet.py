"""MPNet: RoBERTa with a learnt bias for the distance between two tokens."""

from dataclasses import replace

from tfpipe.models.text.architecture import Architecture
from tfpipe.models.text.families import bert
from tfpipe.models.text.families.base import Config, Family


def _architecture(config: Config) -> Architecture:
    return replace(
        bert.architecture(config),
        token_types=0,
        position_pad_id=1,  # transformers takes no other, whatever the config says.
        attention="bucketed",
        attention_options={"rows": config.get("relative_attention_num_buckets", 32)},
    )


MPNET = Family(
    title="MPNet",
    root="mpnet",
    architecture=_architecture,
    modules=bert.MODULES
    | bert.block_modules(
        "encoder.layer",
        qkv="attention.attn.q attention.attn.k attention.attn.v",
        attended="attention.attn.o",
        attended_norm="attention.LayerNorm",
    )
    | {"distances/distance": ".encoder.relative_attention_bias"},
)
