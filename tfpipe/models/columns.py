"""Numbers and labels beside a pretrained model: a small network that corrects its outputs."""

import os
from typing import Any

import keras
from keras import ops

from tfpipe.backends.kernels import Kernels
from tfpipe.features.base import Feature
from tfpipe.models import custom, keras_file, tabular
from tfpipe.models.network import Network, Request, in_units
from tfpipe.recipe import Recipe
from tfpipe.tasks.base import along_outputs

FOLDER = "columns"

_OUTPUTS = "row_id"  # The one key that no feature can have.


def new_side(columns: list[Feature], request: Request) -> Network:
    """It sees the outputs too, so that a column can change what they mean. It starts at zero."""
    scale, offset = (along_outputs(request.heads, name) for name in ("scale", "offset"))
    specs = {each.name: request.specs()[each.name] for each in columns}
    inputs = custom.inputs_for(specs) | {_OUTPUTS: keras.Input((request.width,))}

    def correction() -> Any:
        raw = keras.layers.Rescaling(
            (1 / scale).tolist(), (-offset / scale).tolist(), dtype="float32"
        )
        x = ops.concatenate(
            [tabular.encoded(columns, request.sample(), inputs), raw(inputs[_OUTPUTS])], 1
        )
        return in_units(tabular.layers(x, request.width, "zeros"), request.heads, shifts=False)

    return Network(*custom.assemble(inputs, correction))


@keras.saving.register_keras_serializable("tfpipe")
class Corrected(keras.Model):
    """Features by name -> `main` of the one in `feature`, plus what `side` makes of the rest."""

    def __init__(self, main: keras.Model, feature: str, side: keras.Model, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.main, self.feature, self.side = main, feature, side
        self.built = True

    def call(self, inputs: dict[str, Any], training: bool = False) -> Any:
        outputs = ops.cast(self.main(inputs[self.feature], training=training), "float32")
        return self.correct(outputs, inputs, training)

    def correct(self, outputs: Any, inputs: dict[str, Any], training: bool = False) -> Any:
        given = {name: inputs.get(name) for name in self.side.input} | {_OUTPUTS: outputs}
        with keras_file.quiet_about_names():
            return outputs + self.side(given, training=training)

    def get_config(self) -> dict[str, Any]:
        parts = {name: keras.layers.serialize(getattr(self, name)) for name in ("main", "side")}
        return {**super().get_config(), "feature": self.feature, **parts}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Corrected":
        return cls(**config | {n: keras.layers.deserialize(config[n]) for n in ("main", "side")})


class BesideColumns(Network):
    def __init__(self, main: Network, feature: str, side: Network, is_new: bool) -> None:
        new_weights = [*main.new_weights, *(side.model.trainable_weights if is_new else [])]
        super().__init__(Corrected(main.model, feature, side.model), new_weights=new_weights)
        self._main, self._feature, self._side = main, feature, side
        self.default_learning_rate = main.default_learning_rate

    def model_input(self, features: dict[str, Any]) -> Any:
        own = {self._feature: features[self._feature]}
        return features | {self._feature: self._main.model_input(own)}

    def outputs_and_embeddings(self, features: dict[str, Any]) -> tuple[Any, Any]:
        own = {self._feature: features[self._feature]}
        outputs, embeddings = self._main.outputs_and_embeddings(own)
        return self.model.correct(outputs, features), embeddings

    def hold_weights(self) -> None:
        self._main.hold_weights()

    def configure(self, precision: str, kernels: Kernels) -> None:
        self._main.configure(precision, kernels)

    def bytes_per_token(self, width: int) -> int | None:
        return self._main.bytes_per_token(width)

    def tune(self, recipe: Recipe) -> None:
        self._main.tune(recipe)
        self._side.tune(Recipe(model=recipe.model, target=recipe.target, dropout=recipe.dropout))

    def save(self, folder: str) -> None:
        self._main.save(folder)
        os.mkdir(inner := os.path.join(folder, FOLDER))
        self._side.save(inner)
