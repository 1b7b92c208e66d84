"""Trace training, evaluation and prediction under the real TPUStrategy, without a TPU.

Usage: trace_tpu.py HOSTS OUTPUT (SHARDS MODEL TARGET)...  Prints what the graphs hold, as JSON.
"""

import contextlib
import itertools
import json
import os
import sys
from types import SimpleNamespace

import tfpipe.backends.tensorflow  # noqa: F401  Sets TensorFlow up before its import.

# isort: split
import tensorflow as tf
from tensorflow.python.framework import kernels
from tensorflow.python.ops import cond_v2

from tfpipe.backends.tensorflow.distributing import distribute
from tfpipe.backends.tensorflow.hardware import Hardware
from tfpipe.loader.opening import Shards
from tfpipe.loader.selection import Selection
from tfpipe.plumbing import launcher
from tfpipe.plumbing.accelerators import Accelerator
from tfpipe.plumbing.importing import Functions
from tfpipe.plumbing.options import build
from tfpipe.prediction.passing import Pass
from tfpipe.recipe import Recipe, gather_options
from tfpipe.training import session

CORES = 8


def start_hosts(count):
    """Real TensorFlow servers on loopback. As on a pod, they run the input pipelines."""
    cluster = tf.train.ClusterSpec({"worker": launcher.free_addresses(count)})
    config = tf.compat.v1.ConfigProto(device_count={"CPU": CORES // count})
    servers = [tf.distribute.Server(cluster, "worker", n, config=config) for n in range(count)]
    tf.config.experimental_connect_to_cluster(cluster)
    return servers


class StandIn(str):
    """A remote CPU that passes for a TPU core, since soft placement does not reach other hosts."""

    def __contains__(self, part):
        return part in self.replace("CPU", "TPU")


def described_tpu(hosts):
    names = [
        f"/job:localhost/replica:0/task:0/device:TPU:{core}"
        if hosts == 1
        else StandIn(f"/job:worker/replica:0/task:{host}/device:CPU:{core}")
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


def operations_in(graph):
    """Those of its loops and branches too."""
    for op in graph.get_operations():
        yield op
        # Branches are read back from their stored form, which must have kept the shapes.
        branches = cond_v2.get_func_graphs(op) if op.type == "Case" else []
        for each in [op._body_graph] if op.type == "While" else branches:
            yield from operations_in(each)


def summarize(function, shapes, registry, rewrites):
    operations = list(operations_in(function.graph))
    replicated = [op for op in operations if "_tpu_replicate" in op.node_def.attr]
    return {
        "shapes": shapes,
        "clusters": clusters_in(function) if rewrites else None,
        "programs": sum(op.type == "TPUReplicateMetadata" for op in operations),
        "outside_the_loop": [op.type for op in function.graph.get_operations()],
        "summed": sorted(
            {op.inputs[0].dtype.name for op in replicated if op.type == "CrossReplicaSum"}
        ),
        "ops": sorted({op.type for op in operations}),
        "dynamic": [
            t.name
            for op in replicated
            # Its outputs are lists of axes, which XLA works out from static shapes when compiling.
            if op.type != "BroadcastGradientArgs"
            for t in op.outputs
            if t.dtype != tf.resource and not t.shape.is_fully_defined()
        ],
        "unlisted": sorted({op.type for op in replicated if not has_kernel(op, registry)})
        if registry
        else None,
    }


def clusters_in(function):
    """Those that the first half of TensorFlow's own rewrite for a TPU makes of it."""
    passes = "tf-replicated-clustering-bridge-v2"
    return tf.mlir.experimental.convert_function(function, passes).count("tf_device.cluster_func")


def first_batches(feed, hardware):
    """The stream really runs, and each core gets the shape that the plan foretold."""
    batches = distribute(feed, hardware.strategy, 0)
    for shape in (feed.shapes[n] for n in itertools.islice(feed.buckets(0), 4)):
        inputs = tf.nest.flatten(next(batches)["inputs"], expand_composites=True)
        assert len(inputs) % CORES == 0
        assert all(each.shape in [shape, shape[:1], (shape.rows, 224, 224, 3)] for each in inputs)
    return batches


def main():
    hosts, output, *jobs = sys.argv[1:]
    tf.config.set_soft_device_placement(True)
    servers = start_hosts(int(hosts)) if hosts != "1" else []  # noqa: F841
    registry, chip = tpu_kernels(), Accelerator("TPU", "TPU v5e", True, 16 * 10**9)
    hardware = Hardware.of("tpu", described_tpu(int(hosts)), "bfloat16", chip)
    report, kept = {}, []
    for number, (shards, model, target) in enumerate(zip(*[iter(jobs)] * 3, strict=True)):
        options = {"model": model, "target": target, "buckets": 2, "accumulate": 1 + number % 2}
        if target == "tags":
            options |= {"balance": "tags", "pooling": "mean", "gradient_checkpointing": True}
        if "," in target:
            options |= {
                "inputs": "text,lang",
                "weight": "w",
                "balance": "price,marks",
                "soft_labels": True,
            }
        recipe = build(Recipe, gather_options(None, options, functions := Functions())[0], "")
        loop = session.prepare(Shards.open(shards), output, recipe, hardware, functions)
        loop.stepper.start(0)
        rewrites = bool(registry) and (hosts, number) == ("1", 1)
        kept += [loop, first_batches(loop.feed, hardware)]
        shapes = len(loop.feed.shapes) + (recipe.accumulate > 1)
        report[model] = {
            "training": summarize(loop.stepper.traced_steps, shapes, registry, rewrites)
        }
        everything = Selection.of(Shards.open(shards), "train")
        predictor = Pass(loop.run, loop.network, hardware, everything)
        for name, each in (("evaluation", loop.validate.outputs), ("prediction", predictor)):
            kept.append(batches := first_batches(each.feed, hardware))
            traced = each.forward.traced.get_concrete_function(
                batches, tf.TensorSpec([None], "int32")
            )
            shapes = len(set(itertools.islice(each.feed.buckets(0), each.feed.steps_in(0))))
            report[model][name] = summarize(traced, shapes, registry, rewrites)
    print(json.dumps(report), flush=True)
    os._exit(0)  # TensorFlow 2.19 takes up to a minute to free each stand-in core's iterator.


if __name__ == "__main__":
    main()
