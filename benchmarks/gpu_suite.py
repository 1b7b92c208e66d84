"""The JAX step on one GPU, beside transformers on PyTorch: bfloat16, compiled, grouped by length.

Both train XLM-R base from random weights on the same made-up rows, with Jigsaw's lengths. It needs
no TensorFlow, data or network. Each side runs an epoch to compile, and the next one is timed.
"""

import json
import sys
import tempfile
import time
from types import SimpleNamespace

import numpy as np
from harness import against, heading, row, timed

# XLM-R's tokens in Jigsaw's 2018 comments, cut at 224: at each twentieth of the rows.
LENGTHS = (4, 11, 15, 18, 22, 26, 31, 36, 41, 48, 55, 62, 71, 80, 91, 108, 135, 162, 210, 224, 224)
SIZES = {
    "base": {
        "rows": 40_000,
        "tokens": 16_384,
        "shapes": 8,
        "depth": 12,
        "width": 768,
        "ids": 250_002,
    },
    "rehearsal": {"rows": 120, "tokens": 2048, "shapes": 1, "depth": 2, "width": 64, "ids": 500},
}
USUAL_ROWS, TARGET = 32, 2


def run(size="base"):
    from tfpipe.plumbing import accelerators

    if (found := accelerators.find()).kind != "GPU" and size == "base":
        return print("There is no GPU here.")
    ours = timed(__file__, "tfpipe", size).result
    heading(found.name, "rows a batch", "rows/s", "tfpipe over it")
    row("tfpipe", ours["rows"], ours["rate"], "")
    for rows in (USUAL_ROWS, round(ours["rows"])):
        theirs = timed(__file__, "transformers", size, rows).result["rate"]
        row("transformers", rows, theirs, against(ours["rate"] / theirs, TARGET))


def config_of(size):
    return {
        "model_type": "xlm-roberta",
        "vocab_size": size["ids"],
        "hidden_size": size["width"],
        "num_hidden_layers": size["depth"],
        "num_attention_heads": size["width"] // 64,
        "intermediate_size": 4 * size["width"],
        "max_position_embeddings": 514,
        "type_vocab_size": 1,
    }


def rows_of(size):
    """Ids padded to the longest, lengths and labels."""
    rng = np.random.default_rng(0)
    lengths = np.interp(rng.random(size["rows"]), np.linspace(0, 1, len(LENGTHS)), LENGTHS).astype(
        int
    )
    ids = rng.integers(2, size["ids"], (size["rows"], max(LENGTHS)), np.int32)
    ids[np.arange(max(LENGTHS)) >= lengths[:, None]] = 1
    return ids, lengths, rng.integers(0, 2, size["rows"], np.int32)


def bucketed(size):
    """Full batches, as the loader cuts them from a token budget."""
    from tfpipe.shards.lengths import choose_widths

    ids, lengths, labels = rows_of(size)
    values, counts = np.unique(lengths, return_counts=True)
    order, batches = np.argsort(lengths), []
    for width in choose_widths(
        SimpleNamespace(lengths=values, length_counts=counts), size["shapes"]
    ):
        rows = size["tokens"] // width
        while len(order) >= rows and lengths[order[rows - 1]] <= width:
            own, order = order[:rows], order[rows:]
            text = {
                "input_ids": ids[own, :width],
                "attention_mask": np.int32(ids[own, :width] != 1),
            }
            batches.append(
                {
                    "inputs": {"text": text},
                    "labels": {"toxic": labels[own]},
                    "cell": np.zeros(rows, np.int32),
                    "sample_weight": np.ones(rows, np.float32),
                }
            )
    return batches


def time_tfpipe(size):
    from tfpipe import backends

    backend = backends.choose("jax", "single", "bfloat16", [])

    from tfpipe.features.label import Label
    from tfpipe.models.text import checkpoint
    from tfpipe.models.text.encoder import TextClassifier
    from tfpipe.models.text.network import TextNetwork
    from tfpipe.recipe import Recipe
    from tfpipe.tasks import task_for
    from tfpipe.training import objective, optimizer, step

    task, config = (
        task_for(Label(name="toxic", columns=("toxic",), classes=("0", "1"))),
        config_of(size),
    )
    with backend.scope(), tempfile.TemporaryDirectory() as folder:
        blank = TextClassifier(vars(checkpoint.architecture_of(config, 2)))
        weights = checkpoint.extract(blank, checkpoint.family_of(config))
        rng = np.random.default_rng(0)
        weights = {
            name: np.float32(rng.normal("Norm.weight" in name, 0.02, each.shape))
            for name, each in weights.items()
        }
        checkpoint.write_checkpoint(folder, config, weights)
        network = TextNetwork(folder, [task.head()])
    backend, batches = network.run_on(backend), bucketed(size)
    recipe = Recipe(model="", target=("toxic",), target_weights=(1.0,))
    learning = objective.Objective([task], [task.head()], [None], None, recipe)
    rows = np.mean([len(batch["cell"]) for batch in batches])
    facts = optimizer.schedule(1e-4, 0.1, 2 * len(batches)) | {
        "weight_per_update": np.float32(rows),
        "class_of_cell": np.zeros(2, np.int32),
        "scale": np.ones(2, np.float32),
    }
    feed = SimpleNamespace(arrays=lambda *_: iter(batches))
    stepper, losses = (
        backend.stepper(step.Step(network, learning, recipe, backend), facts, feed),
        [],
    )
    for _ in range(2):
        stepper.start(0)
        started = time.perf_counter()
        for _ in batches:
            stepper.learn()
        totals = stepper.take_totals()[0]
        losses.append(totals.loss / totals.rows)
    return {"rate": totals.rows / (time.perf_counter() - started), "rows": rows, "losses": losses}


def time_transformers(size, rows):
    import torch
    import transformers
    from transformers.trainer_pt_utils import get_length_grouped_indices

    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = transformers.AutoConfig.for_model(**config_of(size))
    model = transformers.AutoModelForSequenceClassification.from_config(config).to(device).train()
    adam, compiled = (
        torch.optim.AdamW(model.parameters(), 1e-4, fused=True),
        torch.compile(model, dynamic=True),
    )
    ids, lengths, labels = rows_of(size)
    order, batches = get_length_grouped_indices(lengths.tolist(), rows), []
    for own in (order[start : start + rows] for start in range(0, len(order) - rows + 1, rows)):
        cut = ids[own, : -(-lengths[own].max() // 8) * 8]
        batch = {"input_ids": cut, "attention_mask": cut != 1, "labels": labels[own]}
        batches.append({key: torch.tensor(each).long().to(device) for key, each in batch.items()})
    for _ in range(2):
        started = time.perf_counter()
        for batch in batches:
            with torch.autocast(device, torch.bfloat16):
                loss = compiled(**batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            adam.step()
            adam.zero_grad()
        loss.item()
    return {"rate": rows * len(batches) / (time.perf_counter() - started)}


if __name__ == "__main__":
    side, size, *rows = sys.argv[1:]
    timing = time_tfpipe if side == "tfpipe" else time_transformers
    print(json.dumps(timing(SIZES[size], *map(int, rows))))
