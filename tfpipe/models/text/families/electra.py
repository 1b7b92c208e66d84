"""ELECTRA: BERT whose embeddings may be narrower than its blocks."""

from dataclasses import replace

from tfpipe.models.text.architecture import Architecture
from tfpipe.models.text.families import bert
from tfpipe.models.text.families.base import Config, Family


def _architecture(config: Config) -> Architecture:
    like_bert, narrow = bert.architecture(config), config.get("embedding_size", 128)
    return replace(
        like_bert,
        embedding_width=None if narrow == like_bert.width else narrow,
        head_activation="gelu",
    )


ELECTRA = Family(
    title="Electra",
    root="electra",
    architecture=_architecture,
    modules=bert.MODULES | {"widening/dense": ".embeddings_project"},
)
