import json
import zipfile

import keras
import numpy as np
import pytest

from tfpipe import UserError
from tfpipe.models import keras_file


def from_a_newer_keras(folder, **options):
    inputs = keras.Input((3,))
    model = keras.Model(inputs, keras.layers.Dense(2, use_bias=False, trainable=False)(inputs))
    keras_file.save(model, [], folder)
    with zipfile.ZipFile(folder / "model.keras") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    config = json.loads(files["config.json"])
    config["config"]["layers"][1]["config"] |= options
    config["config"]["layers"][1]["config"]["kernel_initializer"]["config"]["tilt"] = None
    files |= {"config.json": json.dumps(config), "metadata.json": '{"keras_version": "3.99.0"}'}
    with zipfile.ZipFile(folder / "model.keras", "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return model


def test_a_newer_keras_s_options_are_passed_over_only_if_they_are_off(tmp_path):
    saved = from_a_newer_keras(tmp_path, twist=False, twist_rate=0.5)
    opened, _ = keras_file.load(tmp_path)
    np.testing.assert_array_equal(opened.get_weights(), saved.get_weights())
    from_a_newer_keras(tmp_path, twist=True)
    with pytest.raises(UserError, match="Keras 3.99.0 saved it"):
        keras_file.load(tmp_path)
