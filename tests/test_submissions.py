"""Five competitions, from small trees in their layouts to submissions."""

import re
import runpy
import shlex

import numpy as np
import pandas as pd
import pytest
import support
import tensorflow as tf
import test_data_specs as trees
from PIL import Image, ImageDraw, ImageFont

import tfpipe
from tfpipe import UserError, cli
from tfpipe.backends.tensorflow import strategies

EXACT = {"precision": "float32"}


def read(path):
    return pd.read_csv(path, converters={0: str})


def smaller(name, folder, changes):
    text = (support.ROOT / "data_specs" / f"{name}.yaml").read_text()
    for old, new in changes.items():
        text = re.sub(old, new, text)
    (folder / "data_specs").mkdir()
    (spec := folder / "data_specs" / f"{name}.yaml").write_text(text)
    return spec


def assert_is_like(path, sample):
    found, sample = read(path), read(sample)
    assert list(found) == list(sample)
    assert found.iloc[:, 0].tolist() == sample.iloc[:, 0].tolist()
    return found


@pytest.mark.parametrize(
    ("write", "data"),
    [
        (trees.jigsaw_2018, "jigsaw-2018"),
        (trees.jigsaw_multilingual, "jigsaw"),
        (trees.alaska2, "alaska2"),
    ],
)
def test_a_specs_own_commands_end_in_a_submission(tmp_path, monkeypatch, tiny_bert, write, data):
    monkeypatch.chdir(tmp_path)
    (tmp_path / data).mkdir()
    write(tmp_path / data)
    changes = {
        r"(sentence-transformers|FacebookAI)/[\w-]+": tiny_bert,
        "max_length: \\d+": "max_length: 40",
        "crop: 512": "crop: 32",
    }
    text = smaller(write.__name__, tmp_path, changes).read_text().replace("\\\n#", "")
    for line in re.findall(r"^#   tfpipe (.*)", text, re.MULTILINE):
        assert cli.main(shlex.split(line + " --steps 2" * line.startswith("train"))) == 0, line
    found = assert_is_like("submission.csv", f"{data}/sample_submission.csv")
    plain = tfpipe.predict("run", "shards", tta="flip" if data == "alaska2" else None)[::-1]
    expected = 1 - plain[["method:Cover"]] if data == "alaska2" else plain.iloc[:, 1:]
    np.testing.assert_allclose(found.iloc[:, 1:], expected, atol=1e-6)


def test_a_sample_keeps_its_ids_and_a_mismatch_is_named(trained, tmp_path, capsys):
    ids = ["=1+1", "007", "1e5", "-2+3", 'a"b']
    table = support.review_table(6, 0)[["text"]].assign(id=[*ids, "spare"])
    expected = tfpipe.Predictor(trained, **EXACT)(table).toxic[4::-1]

    def like(header, rows=table, sample_ids=ids[::-1], name="out.csv", **options):
        sample = pd.DataFrame({header[0]: sample_ids} | dict.fromkeys(header[1:], 0))
        sample.to_csv(tmp_path / "sample.csv", index=False, sep=";", encoding="utf-8-sig")
        return tfpipe.predict(
            trained, rows, tmp_path / name, like=tmp_path / "sample.csv", **EXACT, **options
        )

    for columns, options in ((["ID", "Toxic"], {}), (["key", "p"], {"columns": "p=toxic"})):
        for found in (like(columns, **options), read(tmp_path / "out.csv")):
            assert (list(found), found[columns[0]].tolist()) == (columns, ids[::-1])
            np.testing.assert_allclose(found[columns[1]], expected, atol=1e-6)
        assert capsys.readouterr().err == "Rows that are not in the sample, and so left out: 1.\n"
    both = like(["id", "0", "1"])
    np.testing.assert_allclose(both[["0", "1"]].T, [1 - expected, expected], atol=1e-6)
    files = table.assign(id="test/" + table.id + ".txt")
    assert like(["id", "toxic"], files).id.tolist() == ids[::-1]
    for message, columns, options in (
        ("--columns p=OLD", ["id", "p"], {"rows": table.assign(p=0)}),
        ("--columns id=OLD", ["id"], {}),
        ("without a name", ["", "id", "toxic"], {}),
        ("input has no 'id'", ["id", "toxic"], {"rows": table[["text"]]}),
        ("has no column 'q'", ["id", "toxic"], {"columns": "q=toxic"}),
        ("lacks 1 of the 2 ids .* '7'", ["id", "toxic"], {"sample_ids": ["007", "7"]}),
        ("'007' more than once", ["id", "toxic"], {"rows": table.replace("spare", "007")}),
        ("is the sample", ["id", "toxic"], {"name": "sample.csv"}),
    ):
        with pytest.raises(UserError, match=message):
            like(columns, **options)
    renamed = tfpipe.predict(trained, table, columns=["Id=id", "p=toxic", "toxic"])
    assert (list(renamed), renamed.p.tolist()) == (["Id", "p", "toxic"], renamed.toxic.tolist())


def example(name):
    path = support.ROOT / "examples" / f"{name}.py"
    assert len(path.read_text().splitlines()) < 200
    assert {*re.findall(r"tfpipe\.(\w+)", path.read_text())} <= {*tfpipe.__all__}
    return runpy.run_path(path)


def small_network(inputs, outputs):
    from keras import layers

    x = layers.Conv2D(8, 3, activation="relu")(layers.Rescaling(1 / 64, -2)(inputs["slice"]))
    return layers.Dense(outputs)(layers.GlobalMaxPooling2D()(x))


def test_the_rsna_example_finds_the_studies_with_a_bright_spot(tmp_path, monkeypatch):
    program, rng, data = example("rsna_pe"), np.random.default_rng(0), tmp_path / "data"
    labels, names = (
        program["STUDY_LABELS"],
        ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"],
    )
    for split, studies in (("train", 100), ("test", 4)):
        numbers = np.arange(2 * studies)
        table = pd.DataFrame([(f"{n // 2}e5", "01", f"00{n}") for n in numbers], columns=names)
        for n, (study, series, image) in enumerate(table.values):
            pixels = rng.integers(0, 30, (8, 8), np.int16)
            pixels[2:6, 2:6] += 400 * (n % 4 == 0)
            support.write_dicom(data / split / study / series / f"{image}.dcm", pixels)
        is_ill = (numbers % 4 < 2).astype(int)
        truth = dict.fromkeys(labels, is_ill) | {
            labels[0]: 1 - is_ill,
            "pe_present_on_image": (numbers % 4 == 0) * 1,
        }
        table.assign(**truth if split == "train" else {}).to_csv(data / f"{split}.csv", index=False)
    ids = [*table[names[2]], *(f"{n}e5_{label}" for n in range(4) for label in labels)]
    trees.write_sample(data, "id", ids, ["label"])
    spec = smaller("rsna_pe", tmp_path, {"size: 256": "size: 8"})
    monkeypatch.setattr(support, "small_network", small_network, raising=False)
    flags = ["--spec", spec, "--model=support:small_network", "--epochs=12"]
    program["main"](list(map(str, [data, tmp_path / "work", *flags])))
    found = (
        assert_is_like(tmp_path / "work" / "submission.csv", data / "sample_submission.csv")
        .set_index("id")
        .label
    )
    assert found.between(0, 1).all()
    assert sorted(found[ids[:8]].nlargest(2).index) == ["000", "004"]
    assert [found[f"{n}e5_central_pe"] > 0.5 for n in range(4)] == [True, False] * 2
    assert [found[f"{n}e5_{labels[0]}"] > 0.5 for n in range(4)] == [False, True] * 2


def test_the_bms_example_reads_strings_that_it_has_not_seen(tmp_path, monkeypatch, capsys):
    rng, data, font = np.random.default_rng(0), tmp_path / "data", ImageFont.load_default()
    lengths = rng.choice([5, 6, 8, 12], 1200, p=[0.4, 0.3, 0.2, 0.1])
    strings = list(dict.fromkeys("".join(rng.choice(list("CHNO12-("), n)) for n in lengths))
    table = pd.DataFrame(
        {"image_id": [f"{n * 7919:012x}"[::-1] for n in range(len(strings))], "InChI": strings}
    )
    for number, (name, string) in enumerate(table.values):
        drawing = Image.new("L", (96, 16), 255)
        for place, letter in enumerate(string):
            ImageDraw.Draw(drawing).text((8 * place, rng.integers(3)), letter, 0, font)
        trees.save(
            drawing, data.joinpath("test" if number < 40 else "train", *name[:3], f"{name}.png")
        )
    table[40:].to_csv(data / "train_labels.csv", index=False)
    trees.write_sample(data, "image_id", table.image_id[:40], ["InChI"], "InChI=1S/H2O/h1H2")
    # Two strategies in one process would give their collectives the same keys.
    strategy = strategies.make("mirrored")
    monkeypatch.setattr(tf.distribute, "MirroredStrategy", lambda: strategy)
    spec = smaller("bms", tmp_path, {r"\[224, 384\]": "[16, 96]"})
    example("bms")["main"](
        list(map(str, [data, tmp_path / "work", "--spec", spec, "--steps=300", "--batch-size=32"]))
    )
    found = assert_is_like(tmp_path / "work" / "submission.csv", data / "sample_submission.csv")
    print(printed := capsys.readouterr().out)
    assert np.mean(found.InChI[::-1] == strings[:40]) >= 0.9
    saved = int(re.search(r"saves (\d+)% of the slots", printed)[1])
    widths = np.where(lengths <= 6, 8, 16)  # With the two special tokens, in steps of 8.
    assert saved == pytest.approx(100 * (1 - widths.mean() / 16), abs=8)


@pytest.mark.parametrize(
    "name",
    [
        "characters",
        "google-bert/bert-base-cased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_token_ids_go_back_to_text(tmp_path, name):
    texts = ["Hello world", "", "A rather longer naïve text"]
    support.convert(
        tmp_path,
        pd.DataFrame({"t": texts, "n": range(3)}),
        {"t": {"kind": "text", "tokenizer": name}, "n": "number"},
    )
    vocabulary = tfpipe.Vocabulary(tmp_path / "shards")
    (batch,) = tfpipe.load(tmp_path / "shards", batch_size=3, buckets=1)
    ids = batch["t"]["input_ids"]
    assert vocabulary.decode(ids) == [texts[row] for row in batch["row_id"]]
    row = ids.numpy()[batch["row_id"] == 0][0].tolist()
    assert (row[0], row[-1]) == (vocabulary.start_id, vocabulary.pad_id)
    assert vocabulary.decode(ids[:0]) == []
    assert vocabulary.decode(row + row) == texts[0]
    with pytest.raises(UserError, match="whole numbers from 0"):
        vocabulary.decode([vocabulary.size])
