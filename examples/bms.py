"""BMS Molecular Translation: a small model that writes out the string that a drawing shows.

    python examples/bms.py bms/ work/

It shows `tfpipe.load` in a loop of your own, under a strategy. Batches come in length buckets, so
the decoder works on little padding. For a good score on the real drawings, make the model larger.
"""

import argparse
import time
from pathlib import Path

import tfpipe  # Before TensorFlow, which it sets up.

# isort: split
import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers, ops

SPEC = Path(__file__).resolve().parent.parent / "data_specs" / "bms.yaml"
WIDTH, HEADS, LONGEST, BUCKETS = 64, 4, 512, 4


class WithPositions(layers.Layer):
    def __init__(self, most: int) -> None:
        super().__init__()
        self.table = self.add_weight((most, WIDTH), keras.initializers.RandomNormal(stddev=1.0))

    def call(self, x):
        return x + self.table[: ops.shape(x)[1]]

    def compute_output_shape(self, shape):
        return shape


def build_encoder(shape: tuple) -> keras.Model:
    """A drawing -> a vector for each patch of 8 by 8 pixels."""
    pixels = keras.Input(shape, dtype="uint8")
    x = layers.Rescaling(-1 / 255, 1)(pixels)
    for filters in (WIDTH // 4, WIDTH // 2, WIDTH):
        x = layers.Conv2D(filters, 3, 2, "same", activation="relu")(x)
    x = layers.LayerNormalization()(layers.Reshape((-1, WIDTH))(x))
    return keras.Model(pixels, WithPositions(x.shape[1])(x))


def build_decoder(vocabulary_size: int) -> keras.Model:
    """Tokens and patches -> for each token, logits of the next."""
    ids, patches = keras.Input((None,), dtype="int32"), keras.Input((None, WIDTH))
    x = WithPositions(LONGEST)(layers.Embedding(vocabulary_size, WIDTH)(ids))

    def add(x, change):
        return layers.LayerNormalization()(x + change)

    x = add(x, layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(x, x, use_causal_mask=True))
    x = add(x, layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(x, patches))
    x = add(x, layers.Dense(WIDTH)(layers.Dense(2 * WIDTH, "relu")(x)))
    return keras.Model([ids, patches], layers.Dense(vocabulary_size)(x))


def train(shards: Path, vocabulary: tfpipe.Vocabulary, steps: int, rows: int) -> tuple:
    strategy = tf.distribute.MirroredStrategy()  # Or a TPUStrategy.
    with strategy.scope():
        encoder = build_encoder(tfpipe.load(shards).element_spec["image"].shape)
        decoder = build_decoder(vocabulary.size)
        weights = encoder.trainable_weights + decoder.trainable_weights
        rate = keras.optimizers.schedules.CosineDecay(
            0.0, steps, warmup_target=4e-3, warmup_steps=steps // 20
        )
        optimizer = keras.optimizers.Adam(rate)
        optimizer.build(weights)

    def replica_step(batch):
        ids, mask = batch["InChI"]["input_ids"], batch["InChI"]["attention_mask"]
        with tf.GradientTape() as tape:
            logits = decoder([ids[:, :-1], encoder(batch["image"])])
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(ids[:, 1:], logits)
            # Filler rows have no tokens, so the mask leaves them out too.
            loss = tf.reduce_sum(losses * tf.cast(mask[:, 1:], tf.float32)) / rows
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss, tf.cast(tf.shape(ids)[1], tf.float32)

    @tf.function  # Traced once for each bucket.
    def step(batch):
        loss, width = strategy.run(replica_step, (batch,))
        return strategy.reduce("SUM", loss, None), strategy.reduce("MEAN", width, None)

    batches = strategy.distribute_datasets_from_function(
        lambda context: tfpipe.load(
            shards, batch_size=rows, buckets=BUCKETS, epochs=None, input_context=context
        )
    )
    widths, seconds = [], []
    for number, batch in zip(range(1, steps + 1), batches, strict=False):
        started = time.perf_counter()
        loss, width = map(float, step(batch))
        widths.append(width)
        seconds.append(time.perf_counter() - started)
        if number % 200 == 0:
            print(f"step {number}: loss {loss:.2f}")
    report_trimming(pd.Series(seconds).groupby(widths))
    return encoder, decoder, int(max(widths))


def report_trimming(seconds_by_width) -> None:
    """Under fixed padding, every step would be as those of the widest bucket."""
    steps, seconds = seconds_by_width.size(), seconds_by_width.median()
    slots, time_saved = (
        1 - np.average(each, weights=steps) / each[-1]
        for each in (steps.index.to_numpy(), seconds.to_numpy())
    )
    print(f"Trimming saves {slots:.0%} of the slots, and {time_saved:.0%} of the time.")


def transcribe(
    shards: Path, split: str, vocabulary: tfpipe.Vocabulary, model: tuple
) -> pd.DataFrame:
    """Each row's id, its `InChI` as stored, and the likeliest string, token by token."""
    encoder, decoder, longest = model
    encode = tf.function(encoder, reduce_retracing=True)
    signature = [tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None, None, WIDTH])]
    choose = tf.function(
        lambda ids, patches: tf.argmax(decoder([ids, patches])[:, -1:], -1, tf.int32), signature
    )
    parts, features = [], ["image_id", "image", "InChI"]
    for batch in tfpipe.load(
        shards, split, batch_size=256, features=features, shuffle=False, pad_batches=False
    ):
        patches = encode(batch["image"])
        ids = np.full((len(patches), 1), vocabulary.start_id, np.int32)
        while ids.shape[1] < longest and not (ids == vocabulary.end_id).any(axis=1).all():
            ids = np.hstack([ids, choose(ids, patches)])
        columns = {
            "image_id": [name.decode() for name in batch["image_id"].numpy()],
            "stored": vocabulary.decode(batch["InChI"]["input_ids"]),
            "InChI": vocabulary.decode(ids),
        }
        parts.append(pd.DataFrame(columns, index=batch["row_id"].numpy()))
    return pd.concat(parts).sort_index()  # The shards are shuffled.


def mean_distance(found: pd.Series, true: pd.Series) -> float:
    """Levenshtein's, which is the competition's score."""
    letters = (tf.strings.bytes_split(each.tolist()).to_sparse() for each in (found, true))
    return float(np.mean(tf.edit_distance(*letters, normalize=False)))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the competition's files")
    parser.add_argument("work", type=Path, help="a folder for the shards and submission.csv")
    parser.add_argument("--spec", type=Path, default=SPEC)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--batch-size", type=int, default=64)
    options = parser.parse_args(arguments)

    shards = options.work / "shards"
    tfpipe.shard(options.spec, shards, data_dir=options.data)
    vocabulary = tfpipe.Vocabulary(shards)
    model = train(shards, vocabulary, options.steps, options.batch_size)
    held_out = transcribe(shards, "validation", vocabulary, model)
    right, distance = (
        np.mean(held_out.InChI == held_out.stored),
        mean_distance(held_out.InChI, held_out.stored),
    )
    print(f"Held out: {right:.0%} read exactly, at a mean distance of {distance:.2f}.")
    submission = transcribe(shards, "test", vocabulary, model)[["image_id", "InChI"]]
    submission.to_csv(options.work / "submission.csv", index=False)


if __name__ == "__main__":
    main()
