import csv
import gzip
import io
import json
import math
import random
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import support

from tfpipe import UserError
from tfpipe.converter.readers import delimited
from tfpipe.features.cells import MAX_CELL_BYTES

FEATURES = {"id": "string", "text": "string", "label": "label", "score": "number"}
ROWS = [
    ["007", 'She said "hi",\nthen; left', "1", "0.5"],
    ["1e5", "NA", "0", "1234.25"],
    ["3", "null", "1", "-2"],
    ["4", "", "0", "0.125"],
]
EXPECTED = [
    {
        "id": [i.encode()],
        "text": [t.encode()],
        "label": [int(y)],
        "score": [float(s)],
        "row_id": [n],
    }
    for n, (i, t, y, s) in enumerate(ROWS)
]


def table(rows=ROWS, header=tuple(FEATURES), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def lines(**options):
    return "".join(
        json.dumps(dict(zip(FEATURES, row, strict=True)), **options) + "\n" for row in ROWS
    )


def zipped(text):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("inner.csv", text)
    return content.getvalue()


def read(folder, name, content, features=FEATURES, **source):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    support.convert(folder, {"files": name, **source}, features)
    return support.stored_rows(folder / "shards")


SAVED = {
    "plain.csv": table(),
    "mark.csv": "\ufeff" + table(quoting=csv.QUOTE_ALL),
    "windows.CSV": table(lineterminator="\r\n"),
    "unended.csv": table().rstrip(),
    "semicolons.csv": table([[*r[:3], r[3].replace(".", ",")] for r in ROWS], delimiter=";"),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.tsv": table(delimiter="\t"),
    "spaced.csv": table(delimiter="|").replace("|", ", "),
    "thousands.csv": table().replace("1234.25", '"1,234.25"'),
    "points.csv": table(delimiter=";").replace("1234.25", "1.234,25"),
    "case.csv": table(header=["ID", " Text", "LABEL ", "Score"]),
    "blanks.csv": "\n" + table([ROWS[0], [], [""] * 4, [" "], *ROWS[1:], [""] * 4]),
    "title.csv": "Comments, by label,,\nExported in May\n\n" + table(),
    "spellings.csv": table(
        [[*r[:2], y, r[3]] for r, y in zip(ROWS, ["True", "0.0", " 1.0", "FALSE"], strict=True)]
    ),
    "packed.csv.gz": gzip.compress(table().encode()),
    "packed.csv.zip": zipped(table()),
    "plain.jsonl": lines(),
    "windows.jsonl": "\ufeff" + lines().replace("\n", "\r\n\r\n").replace('"id"', '"ID"'),
    "numbers.jsonl": lines().replace('"1e5"', "1e5").replace('"1"', "true").replace('""', "null"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name):
    assert read(tmp_path, name, SAVED[name]) == EXPECTED


def test_header_words_match_a_column_with_underscores(tmp_path):
    features = {"comment_text": "string", "is_toxic": "label"}
    (row,) = read(tmp_path, "a.csv", "Comment Text,Is-Toxic\nhello,1\n", features)
    assert (row["comment_text"], row["is_toxic"]) == ([b"hello"], [0])


def test_a_stated_encoding_and_header_are_used(tmp_path):
    content = table(delimiter="\t").split("\n", 1)[1].encode("utf-16")
    assert read(tmp_path, "a.txt", content, encoding="utf-16", header=list(FEATURES)) == EXPECTED


def test_typed_columns_read_like_text(tmp_path):
    frame = pd.DataFrame(ROWS, columns=list(FEATURES)).astype({"label": float, "score": float})
    frame.astype({"id": "category"}).to_parquet(tmp_path / "a.parquet")
    for source in ("a.parquet", frame.set_index("id")):
        support.convert(tmp_path, source, FEATURES)
        assert support.stored_rows(tmp_path / "shards") == EXPECTED


@pytest.mark.parametrize("text", ['"Hi" she said', '"never closed', 'a 5" disk'])
def test_quotes_in_a_plain_tsv_are_characters(tmp_path, text):
    rows = read(tmp_path, "a.tsv", f'text\tn\n{text}\t1\nends"\t2\n', {"text": "string"})
    assert [row["text"] for row in rows] == [[text.encode()], [b'ends"']]


@pytest.mark.parametrize("seed", range(6))
def test_block_boundaries_fall_anywhere(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 40 + 7 * seed)
    rng = random.Random(seed)
    parts = [*'aé,;"', "\n", "\r\n"]
    rows = [
        ["x" + "".join(rng.choices(parts, k=rng.randrange(30))) for _ in "ab"] for _ in range(60)
    ]
    found = read(
        tmp_path, "a.csv", table(rows, "ab", lineterminator="\r\n"), dict.fromkeys("ab", "string")
    )
    assert [[row[name][0].decode() for name in "ab"] for row in found] == rows


HEAD = "id,text,label,score\n1,a,0,1\n"
BAD = {
    "ragged.csv": (HEAD + "2,b,c,1,1\n", "row 2: it has 5 cells"),
    "latin.csv": ((HEAD + "2,café,1,1\n").encode("cp1252"), "row 2: column 'text'.*not UTF-8"),
    "wide.csv": (HEAD.encode("utf-16"), "line 1 is not UTF-8"),
    "empty.csv": ("", "is empty"),
    "header.csv": ("id,text,label,score\n", "no rows"),
    "open.csv": (HEAD + '2,"b,1,1\n3,c,0,1\n', "line 3 .*quote"),
    "stray.csv": (HEAD + '2,"b,1,1\n3,"c",0,1\n', "line 3 .*quote"),
    "huge.csv": (lambda: HEAD + f"2,{'x' * (MAX_CELL_BYTES + 1)},1,1\n", "row 2: .*limit of 16 MB"),
    "twice.csv": (HEAD + HEAD, "row 2: it repeats the header"),
    "twins.csv": ("id,Text,TEXT,label,score\n1,a,a,0,1\n", "more than one column"),
    "unlabelled.csv": (HEAD + "2,b,,1\n", "row 2: column 'label' is empty"),
    "thousands.csv": (HEAD + '2,b,1,"1,234"\n', "row 2: .*'1,234'.*thousands"),
    "word.csv": (HEAD + "2,b,1,high\n", "row 2: .*'high', which is not a number"),
    "narrow.csv": ("id,txt,label,score\n1,a,0,1\n", "no column 'text'.*Did you mean 'txt'"),
    "cut.csv.gz": (gzip.compress(HEAD.encode())[:-12], "Truncated"),
    "broken.jsonl": (lines() + "{oops\n", "line 5: .*not a JSON object"),
    "nested.jsonl": (lines().replace('"NA"', '{"a": 1}'), "line 2: .*no feature kind"),
    "empty.jsonl": ("", "no rows"),
    "text.parquet": (HEAD, "Parquet"),
    "sheet.xlsx": (HEAD, "no workbook"),
    "sheet.doc": (HEAD, "does not tell its format"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_gives_its_name_and_the_place(tmp_path, name):
    content, message = BAD[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path, name, content() if callable(content) else content)
    assert not (tmp_path / "shards" / "manifest.json").exists()


def test_csv_spectrum(data, tmp_path):
    paths = sorted((data / "csv_spectrum" / "csvs").glob("*.csv"))
    assert len(paths) == 11
    for path in paths:
        expected = json.loads((path.parent.parent / "json" / f"{path.stem}.json").read_text())
        rows = read(tmp_path, path.name, path.read_bytes(), dict.fromkeys(expected[0], "string"))
        assert [{k: row[k][0].decode() for k in expected[0]} for row in rows] == expected


def test_parquet_testing_gives_its_values_or_a_refusal(data, tmp_path):
    refused = set()
    for path in sorted((data / "parquet_testing").glob("*.parquet")):
        source = pq.read_table(path)
        for name, cells in zip(source.column_names, source.columns, strict=True):
            feature, expected = parquet_case(cells)
            try:
                support.convert(tmp_path, str(path), {"x": {"column": name, **feature}})
            except UserError as error:
                assert path.name in str(error)  # noqa: PT017
                refused.add((path.stem, name))
                continue
            found = [row.get("x", []) for row in support.stored_rows(tmp_path / "shards")]
            assert found == expected, (path.name, name)
    # Structs, lists of text, and lists with gaps.
    assert refused == {
        ("list_columns", "int64_list"),
        ("list_columns", "utf8_list"),
        ("nested_lists.snappy", "a"),
        ("nulls.snappy", "b_struct"),
    }


def parquet_case(cells):
    values = cells.to_pylist()
    if pa.types.is_list(cells.type) and not pa.types.is_string(cells.type.value_type):
        return {"kind": "tokens"}, [value or [] for value in values]
    if pa.types.is_integer(cells.type) or pa.types.is_boolean(cells.type):
        expected = [[] if value is None else [int(value)] for value in values]
        return {"kind": "number", "dtype": "int64", "missing": 0}, expected
    if pa.types.is_floating(cells.type):
        expected = [[] if v is None or math.isnan(v) else [pytest.approx(v)] for v in values]
        return {"kind": "number", "missing": 0}, expected
    if pa.types.is_timestamp(cells.type):
        values = [f"{value:%Y-%m-%d %H:%M:%S.%f}000" for value in values]
    return {"kind": "string"}, [[v.encode() if isinstance(v, str) else v or b""] for v in values]


@pytest.mark.parametrize("name", ["delta_byte_array", "delta_encoding_optional_column"])
def test_parquet_equals_its_published_csv(data, tmp_path, name):
    path = data / "parquet_testing" / f"{name}.parquet"
    columns = pq.read_schema(path).names
    support.convert(tmp_path, str(path), dict.fromkeys(columns, "string"))
    found = [
        [row[c][0].decode() for c in columns] for row in support.stored_rows(tmp_path / "shards")
    ]
    with open(path.with_name(f"{name}_expect.csv"), newline="") as file:
        assert found == list(csv.reader(file))[1:]
