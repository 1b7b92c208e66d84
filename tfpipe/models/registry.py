"""The kinds of model."""

import os
from dataclasses import replace

from tfpipe.features.base import Feature
from tfpipe.models.columns import FOLDER, BesideColumns, new_side
from tfpipe.models.custom import CustomNetwork
from tfpipe.models.network import Network, Request
from tfpipe.models.tabular import TableNetwork
from tfpipe.models.text.network import TextNetwork
from tfpipe.models.vision import ImageNetwork

KINDS: tuple[type[Network], ...] = (TableNetwork, CustomNetwork, TextNetwork, ImageNetwork)
"""The first that claims a `--model` builds it."""


def kind_for(source: str) -> type[Network]:
    return next(kind for kind in KINDS if kind.claims(source))


def kind_named(name: str) -> type[Network]:
    return {kind.kind: kind for kind in KINDS}[name]


def choose_inputs(
    kind: type[Network], source: str, features: list[Feature], are_named: bool
) -> list[Feature]:
    beside = _columns_beside(kind, features) if are_named else []
    own = [each for each in features if each not in beside]
    return [*kind.choose_inputs(source, own or features, are_named), *beside]


def build(kind: type[Network], source: str, request: Request, is_stored: bool) -> Network:
    """`source` is what `--model` names or, if `is_stored`, a local folder that was saved to."""
    beside = _columns_beside(kind, request.inputs)
    own = replace(request, inputs=[each for each in request.inputs if each not in beside])
    network = kind.open(source, own) if is_stored else kind.create(source, own)
    if not beside:
        return network
    stored = os.path.join(source, FOLDER)
    keeps_side = is_stored and not request.has_other_heads
    side = CustomNetwork.open(stored, request) if keeps_side else new_side(beside, request)
    return BesideColumns(network, own.inputs[0].name, side, is_new=not keeps_side)


def _columns_beside(kind: type[Network], features: list[Feature]) -> list[Feature]:
    return [] if kind.reads_columns else [each for each in features if each.is_column]
