"""A checkpoint for transformers' `AutoModelForSequenceClassification`."""

import json
import os

from tfpipe.features.text import Text
from tfpipe.models import hub
from tfpipe.plumbing import folders, storage
from tfpipe.plumbing.errors import UserError
from tfpipe.runs.run import MODEL, Run
from tfpipe.tokenizer.bundle import FACTS, read_bundle


def write(run: Run, folder: str) -> None:
    with folders.readable(run.path(MODEL)) as model:
        if not os.path.exists(config := os.path.join(model, hub.CONFIG)) or len(run.inputs) > 1:
            raise UserError(
                "Only text models have a transformers form, and only if they read nothing else. "
                "Use --format keras."
            )
        if hub.read_json(config).get("tfpipe_pooling") == "mean":
            raise UserError(
                "transformers' classifiers read the first token, but this run pools by mean. "
                "Use --format saved-model or keras."
            )
        folders.copy_folder(model, folder)
    (feature,) = run.inputs
    if isinstance(feature, Text) and feature.stored_in:
        bundle = read_bundle(run.path(feature.stored_in))
        for name in bundle.keys() - {FACTS}:
            content = bundle[name]
            if name == "tokenizer_config.json":  # So that `truncation=True` cuts as training did.
                side = "left" if feature.truncate == "tail" else "right"
                cut = {"model_max_length": feature.max_length, "truncation_side": side}
                content = storage.to_json(json.loads(content) | cut)
            folders.write(storage.join(folder, name), content)
