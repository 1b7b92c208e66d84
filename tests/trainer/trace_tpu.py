"""Trace training, evaluation and prediction under the real TPUStrategy, without a TPU.

Usage: trace_tpu.py HOSTS OUTPUT (SHARDS MODEL TARGET)...  Prints what the graphs hold, as JSON.
"""

import contextlib
import json
import sys
from types import SimpleNamespace

import tfpipe.trainer  # noqa: F401  Sets TensorFlow up before its import.

# isort: split
import tensorflow as tf
from tensorflow.python.framework import kernels

from tfpipe.loader.batching import Shape
from tfpipe.loader.selection import Selection
from tfpipe.recipe import make_recipe
from tfpipe.trainer import training
from tfpipe.trainer.hardware import Hardware
from tfpipe.trainer.inference import Predictor

CORES = 8


def described_tpu(hosts):
    names = [
        f"/job:localhost/replica:0/task:{host}/device:TPU:{core}"
        for host in range(hosts)
        for core in range(CORES // hosts)
    ]
    metadata = SimpleNamespace(
        devices=[SimpleNamespace(name=name) for name in names],
        num_cores=CORES,
        num_hosts=hosts,
        num_of_cores_per_host=CORES // hosts,
    )
    return tf.distribute.TPUStrategy(SimpleNamespace(get_tpu_system_metadata=lambda: metadata))


def tpu_kernels():
    with contextlib.suppress(tf.errors.OpError):  # The attempt fills the registry.
        tf.function(tf.abs, jit_compile=True)(1.0)
    registered = kernels.get_all_registered_kernels().kernel
    return [kernel for kernel in registered if kernel.device_type == "XLA_TPU_JIT"]


def has_kernel(operation, registry):
    return any(
        kernel.op == operation.type
        and all(
            tf.as_dtype(each).as_datatype_enum in constraint.allowed_values.list.type
            for constraint in kernel.constraint
            for each in tf.nest.flatten(operation.get_attr(constraint.name))
        )
        for kernel in registry
    )


def summarize(function, arguments, registry):
    graphs = [function.get_concrete_function(*each).graph for each in arguments * 2]
    operations = [op for graph in set(graphs) for op in graph.get_operations()]
    replicated = [op for op in operations if "_tpu_replicate" in op.node_def.attr]
    return {
        "shapes": len(arguments),
        "traces": function.experimental_get_tracing_count(),
        "ops": sorted({op.type for op in operations}),
        "dynamic": [
            t.name
            for op in replicated
            for t in op.outputs
            if t.dtype != tf.resource and not t.shape.is_fully_defined()
        ],
        "unlisted": sorted({op.type for op in replicated if not has_kernel(op, registry)})
        if registry
        else None,
    }


def replica_calls(feed):
    batches = feed.iterator(0)
    return [(batches, Shape(rows // CORES, width)) for rows, width in feed.plan.shapes]


def main():
    hosts, output, *jobs = sys.argv[1:]
    tf.config.set_soft_device_placement(True)
    registry = tpu_kernels()
    hardware = Hardware("tpu", described_tpu(int(hosts)), "bfloat16")
    report = {}
    for number, (shards, model, target) in enumerate(zip(*[iter(jobs)] * 3, strict=True)):
        options = {"model": model, "target": target, "buckets": 2, "accumulate": 1 + number % 2}
        if target == "tags":
            options |= {"balance": "tags", "pooling": "mean", "gradient_checkpointing": True}
        loop = training.prepare(shards, output, make_recipe(None, options), hardware)
        inputs = loop.recipe.inputs
        steps = {"training": (loop.stepper.step, replica_calls(loop.feed))}
        if loop.recipe.accumulate > 1:
            steps["update"] = (loop.stepper.flush, [()])
        predictor = Predictor(loop.network, hardware, Selection.open(shards, "train"), inputs)
        for name, each in (("evaluation", loop.validate.predictor), ("prediction", predictor)):
            steps[name] = (each.step, replica_calls(each.feed)[:2])
        report[model] = {name: summarize(*step, registry) for name, step in steps.items()}
    print(json.dumps(report))


if __name__ == "__main__":
    main()
