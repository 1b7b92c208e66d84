"""Each format gives the rows of a plain CSV, and no cell's meaning depends on its neighbours."""

import io
import json

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import support
import tensorflow as tf
from pyarrow import feather

import tfpipe
from tfpipe import UserError
from tfpipe.converter.readers import delimited, objects

FRAME = pd.DataFrame(
    {"id": ["007", "b", "c"], "text": ['a "b",\nc', "é 😀", "x"], "n": [1.5, 2, -3], "y": [0, 1, 1]}
)
FEATURES = {"id": "string", "text": "string", "n": "number", "y": "label"}


def rows(folder, source, features=FEATURES, **options):
    support.convert(folder, source, features, **options)
    return support.stored_rows(folder / "shards")


def column(folder, name, content, feature, **source):
    (folder / name).write_text(content)
    return [row.get("x", []) for row in rows(folder, {"files": name, **source}, {"x": feature})]


def arrow_stream(path):
    table = pa.Table.from_pandas(FRAME)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=1)


def workbook(path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("data")
    for row in [["Survey"], [], list(FRAME), *FRAME.values.tolist()]:
        sheet.append(row)
    book.save(path)


def partitioned(path):
    FRAME.to_parquet(path, partition_cols=["y"])
    (path / "_SUCCESS").touch()
    FRAME[:0].drop(columns="y").to_parquet(path / "y=0" / "empty.parquet")


RECORDS = FRAME.to_dict("records")
WRITERS = {
    **{
        f"{orient}.json": lambda path, orient=orient: FRAME.to_json(path, orient=orient, indent=1)
        for orient in ("records", "columns", "index", "split", "table")
    },
    "one-line.json.gz": FRAME.to_json,
    "lines.json": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "array.jsonl": lambda path: FRAME.to_json(path, orient="records"),
    "lists.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"))),
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 1, "rows": RECORDS})),
    "indented.jsonl": lambda path: path.write_text(
        "\n".join(json.dumps(r, indent=1) for r in RECORDS)
    ),
    "a.feather": lambda path: feather.write_feather(FRAME, path),
    "a.arrow": arrow_stream,
    "a.xlsx": workbook,
    "pandas.xlsx": FRAME.to_excel,
    "parts.parquet": partitioned,
    "trailing.csv": lambda path: path.write_text(
        "id,text,n,y\n" + FRAME.assign(z="").to_csv(index=False, header=False)
    ),
    "r.tsv": lambda path: FRAME.rename(index=str).to_csv(
        path, sep="\t", index_label=False, quoting=2
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_reads_like_csv(tmp_path, name):
    FRAME.to_csv(tmp_path / "plain.csv", index=False)
    WRITERS[name](tmp_path / name)
    assert rows(tmp_path, name) == rows(tmp_path, "plain.csv")


def test_backslash_quotes_are_named_and_then_read(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv", index=False, doublequote=False, escapechar="\\", quoting=1)
    with pytest.raises(UserError, match="`escaped: true`"):
        rows(tmp_path, "a.csv")
    assert rows(tmp_path, {"files": "a.csv", "escaped": True}) == rows(tmp_path, FRAME)


def test_a_nested_key_is_a_column(tmp_path):
    nested = pd.DataFrame({"meta": [{"by": {"y": y}, "n": 1} for y in "aba"]})
    nested.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    nested.to_parquet(tmp_path / "a.parquet")
    for source in ("a.jsonl", "a.parquet", nested):
        found = rows(tmp_path, source, {"y": {"kind": "label", "column": "meta.by.y"}})
        assert [row["y"] for row in found] == [[0], [1], [0]]


@pytest.mark.parametrize(
    ("name", "content", "source", "message"),
    [
        ("a.csv", "id,z\n1,hello\n2,x\n3,last\n", {}, "no column 'x'"),
        ("a.csv", "z\nhello\nx\nlast\n", {}, "no column 'x'"),
        ("a.csv", "Review,Stars\ngood,5\nbad,1\n", {"header": ["x", "y"]}, "looks like a header"),
        ("a.csv", "a,b\n" + "t,pos\nu,neg\n" * 3, {"header": ["x", "y"]}, "looks like a header"),
        ("a.txt", "__label__a some text\n", {"header": ["y", "x"]}, "fastText"),
        ("a.jsonl", '{"x": "a"}\n{"body": "b"}\n', {}, "line 2: it has no key 'x'"),
        ("a.json", '[{"x": "a"}, {"x": "b"', {}, "not valid JSON.*line 1"),
        ("a.json", '{"train": [{"x": "a"}], "test": [{"x": "b"}]}', {}, "several tables"),
        ("a.csv", "x\na.csv\n", {}, "names files.*`from_file: true`"),
    ],
)
def test_what_would_lose_or_invent_rows_is_named(tmp_path, name, content, source, message):
    with pytest.raises(UserError, match=message):
        column(tmp_path, name, content, support.CHARACTERS, **source)


def test_lines_of_text_are_rows_whatever_their_quotes(tmp_path):
    lines = ["one", '"two', "three", 'four"', '"five"']
    found = column(tmp_path, "a.txt", "\n".join(lines), "string", header=["x"])
    assert found == [[line.encode()] for line in lines]
    found = column(tmp_path, "a.csv", "A,B\nu,1\nv,2\n", "string", header=["x", "y"], skip_lines=1)
    assert found == [[b"u"], [b"v"]]


def test_half_an_emoji_becomes_the_replacement_character(tmp_path):
    found = column(tmp_path, "a.jsonl", r'{"x": "cut \ud83d"}', "string")
    assert found == [["cut \ufffd".encode()]]


def test_files_side_by_side_and_empty_parts(tmp_path):
    for name, content in (("x.txt", "a\nb\n"), ("y.txt", "0\n1\n"), ("empty.txt", "")):
        (tmp_path / name).write_text(content)
    assert len(rows(tmp_path, {"files": "*.txt", "header": ["x"]}, {"x": "string"})) == 4
    sources = [{"files": f"{name}.txt", "header": [name]} for name in "xy"]
    with pytest.raises(UserError, match="not read side by side"):
        rows(tmp_path, sources, {"x": "string", "y": "label"})


@pytest.mark.parametrize("block_bytes", [30, 1 << 20])
@pytest.mark.parametrize(
    ("cells", "source", "expected"),
    [
        (["0,5", "2,25", *["7"] * 20, "1,234"], {}, 1.234),
        (["1,234", *["7"] * 20, "12,34", "5,678"], {}, "row 1: .*'1,234' beside '12,34'"),
        (["0,5", *["7"] * 20, "1.234"], {}, "row 22: .*'1.234' beside '0,5'"),
        (["1,234.5", *["7"] * 20, "12,34"], {}, "row 22: .*marks disagree"),
        (["1,234,567"], {}, 1234567),
        (["1,234"], {"decimal": "."}, 1234),
        (["1.234"], {"decimal": ","}, 1234),
        (["1,234", "12,34"], {"decimal": "."}, "row 2: .*not a number"),
    ],
)
def test_a_whole_column_says_what_a_comma_means(
    tmp_path, monkeypatch, block_bytes, cells, source, expected
):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block_bytes)
    content = "x,z\n" + "".join(f'"{cell}",0\n' for cell in cells)
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            column(tmp_path, "a.csv", content, "number", **source)
    else:
        assert column(tmp_path, "a.csv", content, "number", **source)[-1] == [
            pytest.approx(expected)
        ]


@pytest.mark.parametrize("seed", range(8))
def test_a_list_cell_reads_the_same_alone_and_among_any_others(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(objects, "BLOCK_BYTES", int(rng.integers(10, 300)))
    names = ["kid's books", "food, drink", 'say "hi"', "é😀", "[x]", "plain"]
    lists = [rng.choice(names, rng.integers(0, 3), False).tolist() for _ in range(40)] + [names]
    forms = [
        list,
        str,
        json.dumps,
        lambda items: str(tuple(items)),
        lambda items: str(np.array(items)),
    ]
    forms.append(lambda items: str(list(np.array(items))))
    cells = [forms[rng.integers(len(forms)) if seed else 0](each) for each in lists]
    content = "\n".join(json.dumps({"x": cell}) for cell in cells)
    found = column(tmp_path, "a.jsonl", content, "multilabel")
    assert [{sorted(names)[n] for n in numbers} for numbers in found] == list(map(set, lists))


def test_cells_name_texts_and_arrays(tmp_path):
    for number, name in enumerate(["neg/a.txt", "pos/deep/b.txt", "README.txt", "urls.txt"]):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(b"\xef\xbb\xbf" + b"AB"[number % 2 :][:1])
        np.save(tmp_path / f"{number}.npy", np.full((2, 3), number))
    expected = [[1, 68, 2], [1, 69, 2]]
    found = rows(tmp_path, {"folder": "in"}, {"path": support.CHARACTERS, "folder": "label"})
    assert ([row["path"] for row in found], [row["folder"] for row in found]) == (
        expected,
        [[0], [1]],
    )

    frame = pd.DataFrame({"t": ["in/neg/a.txt", "in/pos/deep/b.txt"], "x": ["0.npy", "1.npy"]})
    features = {
        "t": support.CHARACTERS | {"from_file": True},
        "x": {"kind": "array", "shape": [2, 3]},
    }
    found = rows(tmp_path, frame, features)
    assert ([row["t"] for row in found], found[1]["x"]) == (expected, [1] * 6)
    np.save(tmp_path / "1.npy", np.full((2, 3), 7.5))
    assert rows(tmp_path, frame, features)[1]["x"] == [7.5] * 6
    for wrong, message in (
        (np.zeros((3, 2)), "shape"),
        (np.array([{}]), "no .npy file of numbers"),
    ):
        np.save(tmp_path / "1.npy", wrong)
        with pytest.raises(UserError, match=f"row 2.*{message}"):
            rows(tmp_path, frame, features)


def test_split_folders_are_not_taken_for_classes(tmp_path):
    for name in ("train/cat", "val/dog"):
        (tmp_path / "in" / name).mkdir(parents=True)
        support.photo(0).save(tmp_path / "in" / name / "a.png")
    with pytest.raises(UserError, match="are splits, not classes"):
        rows(tmp_path, {"folder": "in"}, {"folder": "label"})
    assert rows(tmp_path, {"folder": "in"}, {"parent": "string"})[1]["parent"] == [b"dog"]


def test_zlib_sequence_examples_and_raw_bytes_are_adopted(tmp_path):
    pixels = np.random.default_rng(0).integers(48, 58, (5, 2, 3), np.uint8)
    with tf.io.TFRecordWriter(str(tmp_path / "a"), "ZLIB") as writer:
        for number, each in enumerate(pixels):
            example = tf.train.SequenceExample()
            example.context.feature["raw"].bytes_list.value.append(each.tobytes())
            for step in range(number + 1):
                example.feature_lists.feature_list["ids"].feature.add().int64_list.value.append(
                    step + 1
                )
            writer.write(example.SerializeToString())
    features = {"raw": {"kind": "array", "dtype": "uint8", "shape": [2, 3]}, "ids": "tokens"}
    tfpipe.adopt(tmp_path / "a", tmp_path / "shards", spec={"features": features})
    found = support.loaded_rows(tmp_path / "shards")
    np.testing.assert_array_equal([row["raw"] for row in found], pixels)
    assert found[3]["ids"]["input_ids"].tolist() == [1, 2, 3, 4]
    with pytest.raises(UserError, match="no file|for raw pixels"):
        tfpipe.adopt(tmp_path / "a", tmp_path / "other", spec={"features": {"raw": "image"}})


def test_class_names_come_from_a_hugging_face_file(tmp_path):
    def write(name, labels):
        names = {"_type": "ClassLabel", "names": ["zebra", "ant", "unused"]}
        described = {
            "info": {"features": {"y": names, "tags": {"_type": "List", "feature": names}}}
        }
        table = pa.table({"y": labels, "tags": [[0, 1]] * len(labels)})
        table = table.replace_schema_metadata({"huggingface": json.dumps(described)})
        pq.write_table(table, content := io.BytesIO())
        (tmp_path / name).write_bytes(content.getvalue())

    write("train.parquet", [1, 0])
    write("test.parquet", [-1, -1])
    spec = {"splits": {"train": "train.parquet", "test": "test.parquet"}}
    for given, classes, first in (
        (None, ("zebra", "ant", "unused"), 1),
        (["ant", "zebra"], ("ant", "zebra"), 0),
        ([0, 1], ("0", "1"), 1),
    ):
        features = {"y": {"kind": "label", "classes": given}, "tags": "multilabel"}
        manifest = support.convert(tmp_path, None, features, spec=spec)
        assert manifest.spec.features["y"].classes == classes
        assert support.stored_rows(tmp_path / "shards")[0] == {
            "y": [first],
            "tags": [0, 1],
            "row_id": [0],
        }
        assert manifest.splits["test"].unlabelled == ["y"]
