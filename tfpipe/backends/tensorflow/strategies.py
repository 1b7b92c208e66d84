"""Start a distribution strategy, or say why this TensorFlow cannot."""

import functools
from contextlib import suppress
from importlib.util import find_spec

import tensorflow as tf

from tfpipe.plumbing import accelerators, runtime, storage
from tfpipe.plumbing.accelerators import USE_THE_CPU, Accelerator
from tfpipe.plumbing.errors import UserError

_TPU_SETUP = "scripts/setup_tpu_vm.sh, which installs tensorflow-tpu"
_POD_PACKAGES = ("googleapiclient", "oauth2client")


def check(found: Accelerator, paths: list[str]) -> None:
    if found.kind == "GPU" and not tf.config.list_physical_devices("GPU"):
        fix = 'In the tfpipe checkout, run: pip install ".[cuda]"'
        raise _cannot_drive(found, f"{fix}. {USE_THE_CPU}.")
    if found.kind != "TPU":
        return
    if found.name == "TPU7x":
        raise _cannot_drive(
            found, 'None can. In the tfpipe checkout, run: pip install ".[jax-tpu]"'
        )
    if not runtime.has_tpu_wheel():
        raise _cannot_drive(found, f'Run {_TPU_SETUP}, or pip install ".[jax-tpu]".')
    if not accelerators.pod_name():
        return
    if local := [path for path in paths if not storage.is_remote(path)]:
        raise UserError(
            f"TPU_NAME names a pod, whose hosts cannot all reach {local[0]}. "
            "Use a gs:// path, or unset TPU_NAME if this is a single TPU host."
        )
    if not all(map(find_spec, _POD_PACKAGES)):
        raise UserError(
            f"Finding a pod takes google-api-python-client and oauth2client. Run {_TPU_SETUP}."
        )


def _cannot_drive(found: Accelerator, fix: str) -> UserError:
    if runtime.jax_can_drive(found):
        fix = (
            "JAX can: give --backend jax or, in Python, set KERAS_BACKEND=jax before anything "
            "imports Keras or TensorFlow."
        )
    return UserError(f"This machine has a {found.name}, but its TensorFlow cannot drive it. {fix}")


@functools.cache  # A TPU system or a cluster can be set up only once in a process.
def make(name: str) -> tf.distribute.Strategy:
    if name == "tpu":
        return _tpu_strategy()
    if name == "multi-worker":
        return tf.distribute.MultiWorkerMirroredStrategy()
    if name == "single":
        return tf.distribute.get_strategy()
    if tf.config.get_visible_devices("GPU"):
        return tf.distribute.MirroredStrategy()
    with suppress(RuntimeError):  # Once TensorFlow has started, its devices are fixed.
        cpu = tf.config.list_physical_devices("CPU")[0]
        if not tf.config.get_logical_device_configuration(cpu):
            tf.config.set_logical_device_configuration(
                cpu, [tf.config.LogicalDeviceConfiguration()] * 2
            )
    return tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU"))


def _tpu_strategy() -> tf.distribute.Strategy:
    pod = accelerators.pod_name()
    if not pod and not tf.config.list_physical_devices("TPU"):
        raise UserError(
            f"There is a TPU chip, but TensorFlow does not see it. Run {_TPU_SETUP} and libtpu. "
            "In Python, use `tfpipe.train` before anything imports TensorFlow."
        )
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=pod or "local")
        if pod:
            tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    except (tf.errors.OpError, RuntimeError, ValueError, OSError) as error:
        advice = (
            f"Check the name {pod!r}, and that the pod's runtime is TensorFlow {tf.__version__}."
            if pod
            else "Only one process at a time can use it."
        )
        raise UserError(f"The TPU did not start: {error}\n{advice}") from error
