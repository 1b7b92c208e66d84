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


def two_layers(inputs, outputs):
    return keras.layers.Dense(outputs)(keras.layers.Dense(4, activation="tanh")(inputs["x"]))


def with_probabilities(inputs, outputs):
    return keras.layers.Dense(outputs, activation="softmax")(inputs["x"])


def with_softmax_op(inputs, outputs):
    return keras.ops.softmax(dense(inputs, outputs))


class Unregistered(keras.layers.Layer):
    def call(self, x):
        return x


def with_unregistered(inputs, outputs):
    return keras.layers.Dense(outputs)(Unregistered()(inputs["x"]))


@keras.saving.register_keras_serializable("own_models")
class Penalty(keras.layers.Layer):
    def call(self, x):
        self.add_loss(keras.ops.mean(keras.ops.square(x - 1)))
        return x


def penalised(inputs, outputs):
    x = keras.layers.Dense(
        4, activity_regularizer=keras.regularizers.L1(0.3), kernel_regularizer="l2"
    )(inputs["x"])
    limit = keras.constraints.MaxNorm(0.5)
    return keras.layers.Dense(outputs, kernel_constraint=limit)(Penalty()(x))


@keras.saving.register_keras_serializable("own_models")
class Block(keras.layers.Layer):
    """Its inner layer is frozen from outside, which its config does not record."""

    def build(self, shape):
        self.inner = keras.layers.Dense(4)
        self.inner.build(shape)

    def call(self, x):
        return self.inner(x)


def particular(inputs, outputs):
    x = (first := keras.layers.Dense(4, name="first"))(inputs["x"])
    first.bias.trainable = False
    x = (block := Block(name="block"))(keras.layers.Dropout(0.25, name="drop")(x))
    block.inner.trainable = False
    x = keras.layers.Dense(4, dtype="float64", name="wide")(x)
    return keras.layers.Dense(outputs, dtype="float32", name="exact")(x)


def mean_colour(inputs, outputs):
    pixels = keras.layers.Rescaling(1 / 255)(inputs["image"])
    return keras.layers.Dense(outputs)(keras.layers.GlobalAveragePooling2D()(pixels))


def regularised(inputs, outputs):
    x = keras.layers.Dense(8, use_bias=False, kernel_regularizer="l2")(inputs["x"])
    x = keras.layers.BatchNormalization(momentum=0.5)(x)
    return keras.layers.Dense(outputs, kernel_constraint=keras.constraints.MaxNorm(0.5))(x)


def mean_id(inputs, outputs):
    vectors = keras.layers.Embedding(32, 4)(inputs["text"]["input_ids"])
    return keras.layers.Dense(outputs)(keras.layers.GlobalAveragePooling1D()(vectors))


EARLY = keras.layers.Dense(2, name="early")  # Seeded as this is imported, differently each time.


def early(inputs, outputs):
    return EARLY(inputs["x"])
