"""RSNA STR Pulmonary Embolism Detection, from the competition's files to a submission.

    python examples/rsna_pe.py rsna/ work/

One model scores and embeds each CT slice. A second reads a summary of a study's slices and gives
its nine labels. The probabilities are not made to obey the hosts' rules of label consistency.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import tfpipe

SPEC = Path(__file__).resolve().parent.parent / "data_specs" / "rsna_pe.yaml"
STUDY, SLICE, SCORE = "StudyInstanceUID", "SOPInstanceUID", "pe_present_on_image"
STUDY_LABELS = [
    "negative_exam_for_pe",
    "rv_lv_ratio_gte_1",
    "rv_lv_ratio_lt_1",
    "leftsided_pe",
    "chronic_pe",
    "rightsided_pe",
    "acute_and_chronic_pe",
    "central_pe",
    "indeterminate",
]


def read_table(path: Path) -> pd.DataFrame:
    # As numbers, ids such as 12e5 would change.
    return pd.read_csv(path, dtype={STUDY: str, SLICE: str, "id": str})


def score_slices(work: Path, split: str, table: pd.DataFrame) -> pd.DataFrame:
    """Each slice's score and embedding, by study and slice."""
    slices = tfpipe.predict(work / "slices", work / "shards", split=split, embeddings=True)
    return slices.merge(table[[STUDY, SLICE]], on=SLICE).set_index([STUDY, SLICE])


def summarize(slices: pd.DataFrame) -> pd.DataFrame:
    """For each study: how its scores are spread, and the embedding of its suspect slices."""

    def summary(own: pd.DataFrame) -> np.ndarray:
        scores = own[SCORE].to_numpy()
        embedding = np.average(own.filter(like="embedding:"), axis=0, weights=scores + 1e-6)
        return np.concatenate([np.quantile(scores, [0.5, 0.75, 0.9, 1]), embedding])

    return slices.groupby(STUDY).apply(summary).to_frame("summary")


def train_on_studies(work: Path, studies: pd.DataFrame) -> None:
    features = {
        "summary": {"kind": "array", "shape": [len(studies.summary.iloc[0])]},
        "labels": {"kind": "multilabel", "columns": STUDY_LABELS},
    }
    spec = {"splits": {"train": studies}, "holdout": 0.2, "features": features}
    tfpipe.shard(spec, work / "study-shards")
    tfpipe.train(
        work / "study-shards",
        work / "studies",
        model="tfpipe:table",
        target="labels",
        monitor="loss",
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the competition's files")
    parser.add_argument("work", type=Path, help="a folder for shards, runs and submission.csv")
    parser.add_argument("--spec", type=Path, default=SPEC)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args(arguments)
    data, work = options.data, options.work

    tfpipe.shard(options.spec, work / "shards", data_dir=data)
    tfpipe.train(
        work / "shards", work / "slices", model=options.model, target=SCORE, epochs=options.epochs
    )

    # The slice model is too sure of its own training rows, so the second learns from the others.
    train = read_table(data / "train.csv")
    held_out = summarize(score_slices(work, "validation", train))
    train_on_studies(work, held_out.join(train.groupby(STUDY)[STUDY_LABELS].first()))

    slices = score_slices(work, "test", read_table(data / "test.csv"))
    studies = summarize(slices)
    labels = tfpipe.Predictor(work / "studies")(studies)
    answers = dict(slices[SCORE].droplevel(STUDY))
    for label in STUDY_LABELS:
        answers |= zip(studies.index + f"_{label}", labels[f"labels:{label}"], strict=True)
    submission = read_table(data / "sample_submission.csv")
    submission["label"] = [answers[name] for name in submission["id"]]
    submission.to_csv(work / "submission.csv", index=False)


if __name__ == "__main__":
    main()
