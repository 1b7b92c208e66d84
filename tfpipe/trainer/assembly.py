"""From a recipe's `model` and `inputs` to a network that fits the shards."""

import functools
import posixpath
from typing import Any

import keras

from tfpipe import storage
from tfpipe.errors import UserError, check_choice, listing
from tfpipe.features.base import Feature
from tfpipe.features.classes import Categorical
from tfpipe.features.picture import Picture
from tfpipe.features.text import Text
from tfpipe.features.tokens import Sequence
from tfpipe.loader.loading import load
from tfpipe.loader.selection import Selection
from tfpipe.models import bert_family, custom, hub, tabular, vision
from tfpipe.models.network import Network, Task, TextNetwork
from tfpipe.recipe import TABLE_MODEL, Recipe, names_function
from tfpipe.tokenizer import bundle
from tfpipe.trainer import files
from tfpipe.trainer.learnt import Learnt
from tfpipe.trainer.run import MODEL, Run, check_vocabulary, token_usage

_ROWS_FOR_SCALING = 20_000
_VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model")


def earlier_run(recipe: Recipe) -> Run | None:
    return Run.open(recipe.model) if Run.find(recipe.model) else None


def learnt_before(recipe: Recipe) -> Learnt:
    """By the run that the recipe starts from, be it named by its folder or by its model's."""
    folder, name = posixpath.split(storage.absolute(recipe.model))
    earlier = Run.find(folder if name == MODEL else recipe.model) or earlier_run(recipe)
    return earlier.learnt() if earlier else Learnt.nothing()


def choose_inputs(recipe: Recipe, selection: Selection) -> tuple[str, list[Feature]]:
    """The kind of model, and the features that it reads."""
    features = {name: selection.manifest.spec.features[name] for name in selection.split.features}
    if earlier := earlier_run(recipe):
        earlier.check_inputs(selection)
        return earlier.model_kind, [features[each.name] for each in earlier.inputs]
    for name in recipe.inputs:
        check_choice("input feature", name, [n for n in features if features[n].kind != "string"])
    inputs = [features[name] for name in recipe.inputs]
    if names_function(recipe.model):
        usable = [
            each
            for each in features.values()
            if each.role in ("content", "numbers") or getattr(each, "other", None)
        ]
        if not (inputs or usable):
            raise UserError("The shards hold only labels and strings. Name the `inputs` to read.")
        return "custom", inputs or usable

    config = hub.read_json(hub.need_file(recipe.model, hub.CONFIG))
    is_text = config.get("model_type") in bert_family.FAMILIES
    fitting: list[Feature] = [
        f for f in inputs or features.values() if isinstance(f, Sequence if is_text else Picture)
    ]
    if not is_text and not fitting:
        raise UserError(
            f"The model {recipe.model!r} is of type {config.get('model_type')!r}. For text, tfpipe "
            f"loads {listing(bert_family.FAMILIES)}; build any other with package.module:function."
        )
    if len(fitting) != 1 or len(inputs) > 1:
        raise UserError(
            f"{recipe.model!r} reads one {'text' if is_text else 'picture'} feature, but there are "
            f"{listing(each.name for each in inputs or fitting)}. Name one with --inputs."
        )
    return "text" if is_text else "image", fitting


def build_network(
    recipe: Recipe, selection: Selection, kind: str, inputs: list[Feature], task: Task
) -> Network:
    keras.utils.set_random_seed(recipe.seed)
    earlier = earlier_run(recipe)
    first: Any = inputs[0]
    network: Network
    if kind == "text":
        network = _text_network(recipe, selection, first, task, earlier)
    elif recipe.pooling:
        raise UserError("`pooling` works for the text encoder only.")
    elif earlier:
        network = earlier.network()
        if earlier.task != task:
            if kind == "custom":
                raise UserError(
                    f"The run {recipe.model} predicts other classes than this target's."
                )
            network = vision.with_new_head(network.model, len(task.classes))
    elif kind == "image":
        network = vision.from_checkpoint(recipe.model, first.shape, len(task.classes))
    else:
        network = _own_network(recipe, selection, inputs, task)
    network.tune(recipe.dropout, recipe.freeze_layers, recipe.gradient_checkpointing)
    if not network.model.trainable_weights:
        raise UserError("The model has no weights left to train. Lower `freeze_layers`.")
    return network


def _own_network(
    recipe: Recipe, selection: Selection, inputs: list[Feature], task: Task
) -> Network:
    names, folder = [feature.name for feature in inputs], selection.shards.folder
    rows = load(folder, recipe.train_split, fold=recipe.fold, features=names, epochs=1).batch(1)
    if recipe.model != TABLE_MODEL:
        make = custom.find_function(recipe.model)
    elif unfit := [f.name for f in inputs if f.role != "numbers" and f.kind != "label"]:
        raise UserError(f"{TABLE_MODEL} reads numbers and labels, not {listing(unfit)}.")
    else:
        count = min(_ROWS_FOR_SCALING, selection.rows)
        batches = load(
            folder, recipe.train_split, fold=recipe.fold, features=names, epochs=1, batch_size=count
        )
        classes = {each.name: len(each.names) for each in inputs if isinstance(each, Categorical)}
        make = functools.partial(tabular.logits_for, next(batches.as_numpy_iterator()), classes)
    selection.shards.check_unchanged()
    specs = {name: rows.element_spec[name] for name in names}
    return custom.build(recipe.model, make, specs, len(task.classes))


def _text_network(
    recipe: Recipe, selection: Selection, feature: Sequence, task: Task, earlier: Run | None
) -> TextNetwork:
    if isinstance(feature, Text) and not earlier and hub.has_any(recipe.model, _VOCABULARY_FILES):
        vocabulary = bundle.facts_of(bundle.resolve(recipe.model))["vocabulary"]
        check_vocabulary(selection, feature, vocabulary, recipe.model, recipe.model)
    with files.readable(earlier.path(MODEL) if earlier else recipe.model) as source:
        usage = token_usage(selection, feature.name)
        return TextNetwork(source, task, usage, recipe.pooling, recipe.seed)
