"""For `--model own_models:NAME`."""

import keras


def dense(inputs, outputs):
    return keras.layers.Dense(outputs)(inputs["x"])


def normalized(inputs, outputs):
    x = keras.layers.Dense(4, use_bias=False)(inputs["x"])
    return keras.layers.Dense(outputs)(keras.layers.BatchNormalization(momentum=0.5)(x))


def dropping(inputs, outputs):
    """Each input that survives dropout moves a weight of its own."""
    return keras.layers.Dense(outputs, kernel_initializer="zeros")(
        keras.layers.Dropout(0.5)(inputs["x"])
    )


def with_code(inputs, outputs):
    return keras.layers.Dense(outputs)(keras.layers.Lambda(lambda x: x * 2)(inputs["x"]))
