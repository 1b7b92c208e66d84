"""A TensorFlow Datasets builder over any examples, kept from looking in its public bucket."""

import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

gcs_utils._is_gcs_disabled = True


def build(features, examples, output):
    class Benchmark(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield from enumerate(examples)

    config = tfds.download.DownloadConfig(try_download_gcs=False)
    Benchmark(data_dir=output).download_and_prepare(download_config=config)
