import pytest

from tfpipe import UserError
from tfpipe.spec.parsing import parse_spec, read_description

SPEC = """
splits:
  train: [{files: a.csv, constants: {lang: no, code: 007}}, b-*.csv]
holdout: {validation: 0.1, stratify: toxic, group_by: id}
features:
  text: {kind: text, tokenizer: characters, max_length: 20}
  toxic: {kind: label, classes: [no, yes]}
"""


def parse(folder, content):
    (folder / "spec.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse_spec(*read_description(folder / "spec.yaml")[:2])


def test_values_stay_as_typed_and_survive_storing(tmp_path):
    spec = parse(tmp_path, SPEC)
    assert spec.splits["train"][0].constants == {"lang": "no", "code": "007"}
    assert spec.features["toxic"].classes == ("no", "yes")
    assert parse_spec(spec.to_dict(), "") == spec


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + SPEC.replace("\n", "\r\n"),
        SPEC.encode("utf-16"),
        SPEC.replace("kind: text", "Kind: Text").replace("max_length", "Max-Length"),
    ],
)
def test_a_spec_as_people_save_it(tmp_path, content):
    assert parse(tmp_path, content) == parse(tmp_path, SPEC)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_length", "max_lenght", "unknown key 'max_lenght'. Did you mean 'max_length'"),
        ("features", "feature", "Did you mean 'features'"),
        ("stratify", "stratfy", "Did you mean 'stratify'"),
        ("kind: label", "kind: lable", "Did you mean 'label'"),
        ("20", "long", "`max_length` should be a whole number"),
        ("0.1", "10", "sum to less than 1"),
        ("  text:", "  row_id:", "reserved"),
        ("  text:", "  toxic:", "'toxic' is repeated"),
        ("validation", "../up", "may hold only"),
        ("stratify: toxic", "stratify: text", "takes labels and numbers"),
        ("{kind: label,", "{kind: label", "not valid YAML"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    with pytest.raises(UserError, match=f"spec.yaml.*{message}"):
        parse(tmp_path, SPEC.replace(old, new))


def test_a_spec_cannot_run_code(tmp_path):
    call = f"!!python/object/apply:os.mkdir [{tmp_path / 'ran'}]"
    with pytest.raises(UserError):
        parse(tmp_path, SPEC.replace("characters", call))
    assert not (tmp_path / "ran").exists()
