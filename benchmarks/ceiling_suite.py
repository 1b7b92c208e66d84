"""An estimate, on paper, of the most that a v5e-8 could do with the JAX step for XLM-R base.

Nothing here runs on a TPU. The step is lowered for one, and compiled for 8 CPU devices.
"""

import dataclasses
import itertools
import json
import math
import sys
import time
from collections import Counter
from unittest import mock

import numpy as np
from harness import WORK, XLMR, against, corpus, heading, row, shard, timed, write_spec

CORES, PEAK, MEMORY, BANDWIDTH = 8, 197e12, 16 * 10**9, 819e9
LINK = 90e9  # Assumed: bytes a second that a chip sends to the others.
ROWS = 223_549 + 1_902_194  # The competition's two training files.
# With these the model has 200 million weights. Made-up rows would use fewer than real ones.
IDS_USED = 150_000
# Times that a chip sends all but its own share of the whole tensor.
SENDS = {"all_gather": 1, "reduce_scatter": 1, "all_reduce": 2}


def run():
    text = {"kind": "text", "tokenizer": XLMR, "max_length": 224}
    splits = {"train": corpus(ROWS), "validation": corpus(8000, "multilingual")}
    shard(write_spec(splits, {"comment_text": text, "toxic": "label"}), "jigsaw")
    plain, default = (
        timed(__file__, WORK / "jigsaw", name, JAX_NUM_CPU_DEVICES=str(CORES)).result
        for name in ("plain", "default")
    )
    heading("Estimate for a v5e-8", "16 rows a core, whole float32 update", "default")
    for name in default:
        row(name, plain[name], default[name])
    ceiling = "ceiling: useful share of the peak"
    row("against the target", "", against(default[ceiling], 0.5))
    row("over the plain step", "", against(default[ceiling] / plain[ceiling], 3))
    row("16 GB over the peak", "", against(MEMORY / 1e9 / default["compiled: peak GB"], 1))
    row("loader over the ceiling", "", against(default["loader, rows/s"] / default["rows/s"], 1))


def size_of(value):
    return math.prod(value.type.shape) * value.type.element_type.width // 8


def costs(module):
    """Of one core, from the step as it is lowered for a TPU."""
    from jax.extend.mlir.dialects import stablehlo as hlo

    functions = {each.name.value: each for each in module.body if hasattr(each, "body")}
    found = Counter()

    def visit(op):
        name = op.operation.name.rpartition(".")[2]
        if name == "call":
            visit(functions[op.callee.value])
        elif name == "dot_general":
            result = math.prod(op.result.type.shape)
            numbers = hlo.DotDimensionNumbers(op.dot_dimension_numbers)
            inner = math.prod(op.lhs.type.shape[n] for n in numbers.lhs_contracting_dimensions)
            flops, moved = 2 * result * inner, sum(map(size_of, (*op.operands, op.result)))
            found.update(flops=flops, products=max(flops / PEAK, moved / BANDWIDTH))
        elif name in SENDS:
            whole = max(sum(map(size_of, each)) for each in (op.operands, op.results))
            found["sent"] += SENDS[name] * whole * (CORES - 1) / CORES  # All are on one host.
        for region in op.operation.regions:
            for inner in itertools.chain.from_iterable(region):
                visit(inner)

    visit(functions["main"])
    return found


def useful_flops(architecture, split):
    """An epoch's, both ways, on real tokens. The last block does next to nothing."""
    a, lengths = architecture, np.array(split.lengths, float)
    dense = (a.depth - 1) * (4 * a.width + 2 * a.inner_width) * a.width
    attention = (a.depth - 1) * 2 * a.width * lengths
    return 6 * np.dot((dense + attention) * lengths, split.length_counts)


def prepared(shards, is_plain):
    """The plain step is that of 0.1: each core has all of the state, and sends float32."""
    import jax

    from tfpipe import backends
    from tfpipe.loader.opening import Shards
    from tfpipe.models.network import TokenUsage
    from tfpipe.plumbing.accelerators import Accelerator
    from tfpipe.plumbing.importing import Functions
    from tfpipe.recipe import Recipe
    from tfpipe.training import session, step

    backend = backends.choose("jax", "mirrored", "bfloat16", [])
    backend = dataclasses.replace(backend, accelerator=Accelerator("TPU", "v5e", True, MEMORY))
    recipe, whole = Recipe(model=XLMR, target=("toxic",), epochs=3), step.Whole
    if is_plain:
        mesh = jax.sharding.Mesh(backend.mesh.devices.T, backend.mesh.axis_names)
        backend = dataclasses.replace(backend, mesh=mesh)
        recipe = dataclasses.replace(recipe, batch_size=16 * CORES)
    with (
        mock.patch.object(session.vocabulary, "token_usage") as usage,
        mock.patch.object(
            step, "Whole", lambda s, dtype: whole(s, "float32" if is_plain else dtype)
        ),
    ):
        usage.return_value = TokenUsage(np.arange(IDS_USED), 224)
        return session.prepare(
            Shards.open(shards), str(WORK / "unused"), recipe, backend, Functions()
        )


def estimate(shards, name):
    from tfpipe.backends.jax.programs import BY_ROW
    from tfpipe.shards.manifest import Manifest

    # isort: split
    import jax

    loop = prepared(shards, name == "plain")
    feed, stepper, mesh = loop.feed, loop.stepper, loop.backend.mesh

    def described(each, spec):
        where = jax.sharding.NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=where)

    state = {k: described(v, stepper.specs[k]) for k, v in stepper.first_state().items()}
    kept = sum(4 * math.prod(each.sharding.shard_shape(each.shape)) for each in state.values())
    buckets = list(itertools.islice(feed.buckets(0), feed.steps_in(0)))
    stream, examples = feed.arrays(0, 1, 0), {}
    examples[buckets[0]], started = next(stream), time.perf_counter()
    for bucket in buckets[1:]:
        examples[bucket] = next(stream)
    loaded = feed.plan.mix.rows / (time.perf_counter() - started)

    epoch = Counter()
    for bucket, steps in sorted(Counter(buckets).items()):
        batch = jax.tree.map(lambda each: described(each, BY_ROW), examples[bucket])
        jitted, constants = stepper.learning.trace(state, stepper.facts, batch)
        traced = jitted.trace(constants, state, stepper.facts, batch)
        own = costs(traced.lower(lowering_platforms=("tpu",)).compiler_ir())
        epoch.update({key: value * steps for key, value in own.items()})
    compiled = traced.lower().compile()  # The widest shape, which needs the most memory.
    cost, memory = compiled.cost_analysis(), compiled.memory_analysis()

    # The state is read and written, and so is a gradient a third of its size.
    update, steps = 2 * kept * 4 / 3 / BANDWIDTH, len(buckets)
    seconds = epoch["products"] + epoch["sent"] / LINK + update * steps
    useful = useful_flops(loop.network.model.architecture, Manifest.read(shards).splits["train"])
    share = useful / CORES / seconds / PEAK
    ideal = own["products"] + own["sent"] / LINK + update
    unfused = max(cost["flops"] / PEAK, cost["bytes accessed"] / BANDWIDTH) + own["sent"] / LINK
    return {
        "rows a step": feed.plan.mix.rows / steps,
        "learning rate": loop.run.recipe.learning_rate,
        "shapes": len(feed.shapes),
        "a core's GFLOP a step": epoch["flops"] / steps / 1e9,
        "MB sent": epoch["sent"] / steps / 1e6,
        "ms in matrix products": 1e3 * epoch["products"] / steps,
        "ms in the update": 1e3 * update,
        "ms in collectives": 1e3 * epoch["sent"] / steps / LINK,
        "ceiling: useful share of the peak": share,
        "rows/s": feed.plan.mix.rows / seconds,
        "loader, rows/s": loaded,
        "compiled: GFLOP": cost["flops"] / 1e9,
        "compiled: GB of traffic": cost["bytes accessed"] / 1e9,
        "compiled: peak GB": (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e9,
        "useful share with that traffic": share * ideal / unfused,
    }


if __name__ == "__main__":
    print(json.dumps(estimate(*sys.argv[1:])))
