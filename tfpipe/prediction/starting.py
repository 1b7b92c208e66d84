"""`evaluate` and `predict`, up to where Keras is imported, which settles its back end."""

from typing import Any

from tfpipe.plumbing import runtime, storage
from tfpipe.plumbing.arguments import Data, Runs, checked


@checked
def evaluate(
    run: Runs, shards: Data | None = None, *, backend: str = "auto", **options: Any
) -> dict[str, Any]:
    """A run's metrics on a split: by default the split, or fold, that it was validated on.

    `options` are `split`, `fold`, `out_of_fold`, `by`, `run_weights`, `tta`, `strategy` and
    `precision`.

    Several runs are averaged. With `out_of_fold`, each predicts the fold that it left out.
    `shards` may also be a table, a DataFrame or a folder, and by default are the run's own.
    Rows that it has learnt a real share of are scored only if `split` or `fold` names them.
    `by` names label features; the result's `by` then holds the metrics for each of their classes.
    """
    runtime.start_keras(backend)
    from tfpipe.prediction import evaluation

    return evaluation.evaluate(run, shards, **options)


@checked
def predict(
    runs: Runs,
    data: Data,
    output: storage.PathLike | None = None,
    *,
    backend: str = "auto",
    **options: Any,
) -> Any:
    """A DataFrame with a row for each row of `data`, also written to `output` if given.

    `data` is shards, a table, a DataFrame or a folder of pictures. `options` are `split`,
    `columns`, `like`, `out_of_fold`, `run_weights`, `tta`, `embeddings`, `data_dir`, `strategy` and
    `precision`, as for the command.
    """
    runtime.start_keras(backend)
    from tfpipe.prediction import predicting

    return predicting.predict_to_frame(runs, data, output, **options)
