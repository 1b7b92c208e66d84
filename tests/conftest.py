import gc
import os
from pathlib import Path

import pytest
import support

import tfpipe
import tfpipe.backends.tensorflow  # Imports TensorFlow as the command does.


def pytest_configure():
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


@pytest.fixture
def own_objects():
    """The collector sees only what the test makes, and frees that at its end."""
    gc.freeze()
    yield
    gc.collect()
    gc.unfreeze()


@pytest.fixture(scope="session")
def data():
    if "TFPIPE_TEST_DATA" not in os.environ:
        pytest.skip("TFPIPE_TEST_DATA does not name the folder of public test data")
    return Path(os.environ["TFPIPE_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def comments(data):
    return support.shared_comments(data)


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    return support.write_tiny_model(tmp_path_factory.mktemp("tiny-bert"))


@pytest.fixture(scope="session")
def reviews(tmp_path_factory, tiny_bert):
    """A folder with `train.csv`, `validation.csv`, `test.csv`, `spec.yaml` and `shards`."""
    return support.write_reviews(tmp_path_factory.mktemp("reviews"), tiny_bert)


@pytest.fixture(scope="session")
def rich(tmp_path_factory, tiny_bert):
    """As `reviews`, with numbers and gaps."""
    return support.write_rich(tmp_path_factory.mktemp("rich"), tiny_bert)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, reviews, tiny_bert):
    run = tmp_path_factory.mktemp("trained") / "run"
    options = {"target": "toxic", "epochs": 4, "learning_rate": 5e-3, "precision": "float32"}
    tfpipe.train(reviews / "shards", run, model=tiny_bert, **options)
    return run
