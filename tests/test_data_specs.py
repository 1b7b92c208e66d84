"""Each spec in data_specs/, on a small tree in its competition's layout."""

import numpy as np
import pandas as pd
import pytest
import support

import tfpipe

LABELS = ["toxic", "severe_toxic", "obscene", "threat", "insult", "identity_hate"]


def save(picture, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)


def write_sample(folder, name, ids, columns, value=0.5):
    """In another order than the test rows."""
    sample = pd.DataFrame({name: list(ids)[::-1]} | dict.fromkeys(columns, value))
    sample.to_csv(folder / "sample_submission.csv", index=False)


def jigsaw_2018(folder):
    table = support.review_table(40, 0).rename(columns={"text": "comment_text"})
    table.assign(**dict.fromkeys(LABELS, table.toxic)).to_csv(folder / "train.csv", index=False)
    table[["id", "comment_text"]].to_csv(folder / "test.csv", index=False)
    write_sample(folder, "id", table.id, LABELS)
    return {"train": 36, "validation": 4, "test": 40}, "labels", (6,)


def jigsaw_multilingual(folder):
    table = support.review_table(40, 0).rename(columns={"text": "comment_text"})
    english = table.drop(columns="lang")
    english.to_csv(folder / "jigsaw-toxic-comment-train.csv", index=False)
    english.assign(toxic=table.score).to_csv(
        folder / "jigsaw-unintended-bias-train.csv", index=False
    )
    table.assign(comment_text=table.comment_text + " unused").to_csv(
        folder / "validation.csv", index=False
    )
    table.assign(content=table.comment_text)[["id", "content", "lang"]].to_csv(folder / "test.csv")
    write_sample(folder, "id", table.id, ["toxic"])
    return {"train": 80, "validation": 40, "test": 40}, "toxic", ()


def goemotions(folder):
    for name in ("train.tsv", "dev.tsv"):
        (folder / name).write_text("".join(f"Wow, {name} {n}\t{n},27\te{n}\n" for n in range(27)))
    return {"train": 27, "validation": 27}, "labels", (28,)


def image_folder(folder):
    for number, split in enumerate(["train"] * 4 + ["validation"] * 2):
        save(support.photo(number), folder / split / ["hat", "dress"][number % 2] / f"{number}.jpg")
    return {"train": 4, "validation": 2}, "image", (224, 224, 3)


def alaska2(folder):
    for method in ("Cover", "JMiPOD", "JUNIWARD", "UERD", "Test"):
        for number in range(5):
            save(support.photo(number, 512, 512), folder / method / f"{number:05d}.jpg")
    write_sample(folder, "Id", [f"{number:05d}.jpg" for number in range(5)], ["Label"])
    return {"train": 20, "test": 5}, "image", (512, 512, 3)


def rsna_pe(folder):
    names = ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"]
    table = pd.DataFrame(
        [(f"{n // 2}e5", f"0{n // 2}", f"00{n}") for n in range(20)], columns=names
    )
    table.assign(pe_present_on_image=[0, 1] * 10).to_csv(folder / "train.csv", index=False)
    table[:3].to_csv(folder / "test.csv", index=False)
    for split in ("train", "test"):
        for study, series, image in table.values:
            support.write_dicom(
                folder / split / study / series / f"{image}.dcm", np.eye(16, dtype="int16")
            )
    return {"train": 16, "validation": 4, "test": 3}, "slice", (256, 256, 3)


def bms(folder):
    ids = [f"{n * 7919:06x}ab" for n in range(100)]
    strings = [f"InChI=1S/C{n}H{'2' * n}" for n in range(100)]
    pd.DataFrame({"image_id": ids, "InChI": strings}).to_csv(
        folder / "train_labels.csv", index=False
    )
    for name in ids:
        save(support.photo(0).convert("L"), folder.joinpath("train", *name[:3], f"{name}.png"))
    save(support.photo(0), folder.joinpath("test", *"abc", "abc.png"))
    write_sample(folder, "image_id", ["abc"], ["InChI"], "InChI=1S/H2O/h1H2")
    return {"train": 98, "validation": 2, "test": 1}, "image", (224, 384, 3)


@pytest.mark.parametrize(
    "write", [jigsaw_2018, jigsaw_multilingual, goemotions, image_folder, alaska2, rsna_pe, bms]
)
def test_a_spec_converts_and_loads(tmp_path, write):
    rows, feature, shape = write(tmp_path)
    spec = support.ROOT / "data_specs" / f"{write.__name__}.yaml"
    manifest = tfpipe.shard(spec, tmp_path / "shards", data_dir=tmp_path)
    assert {name: split.rows for name, split in manifest.splits.items()} == rows
    batches = list(tfpipe.load(tmp_path / "shards", batch_size=4))
    assert {tuple(batch[feature].shape) for batch in batches} == {(4, *shape)}
    if write is bms:
        assert len({batch["InChI"]["input_ids"].shape[1] for batch in batches}) > 3
    if write is alaska2:
        held = support.loaded_rows(tmp_path / "shards", "validation", fold=0, features="name")
        assert (len(held), len({row["name"] for row in held})) == (4, 1)


def test_the_goemotions_recipe_trains(tmp_path):
    goemotions(tmp_path)
    specs, shards = support.ROOT / "data_specs", tmp_path / "shards"
    tfpipe.shard(specs / "goemotions.yaml", shards, data_dir=tmp_path)
    metrics = tfpipe.train(
        shards, tmp_path / "run", config=specs / "goemotions.train.yaml", steps=1
    )
    assert len(metrics["thresholds"]) == 28
