import functools
import itertools
import json
import shutil

import pyarrow as pa
import pytest
import support
from transformers import AutoTokenizer, ByT5Tokenizer

from tfpipe import UserError
from tfpipe.tokenizer import bundle, encoder, words

NAMES = [
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-cased",
    "FacebookAI/xlm-roberta-base",
    "FacebookAI/roberta-base",
]
reference = functools.cache(AutoTokenizer.from_pretrained)


@functools.cache
def ours(name):
    return encoder.Encoder(bundle.resolve(name))


def encode(name, *columns, max_length=512, keep="head"):
    return ours(name)([pa.array(each, pa.large_string()) for each in columns], max_length, keep)


@pytest.mark.parametrize("name", NAMES)
def test_ids_equal_transformers_on_odd_unicode(name):
    assert isinstance(ours(name).plain_ids, words.WordCache)
    for seed in range(3):  # The later ones meet cached words.
        texts = support.odd_texts(4000, seed)
        assert encode(name, texts).ids.to_pylist() == reference(name)(texts)["input_ids"]


@pytest.mark.parametrize("name", NAMES)
def test_ids_equal_transformers_on_all_shared_text(name, comments):
    expected = reference(name)(comments, truncation=True, max_length=512)["input_ids"]
    assert encode(name, comments).ids.to_pylist() == expected


@pytest.mark.parametrize("name", [NAMES[0], NAMES[3]])
@pytest.mark.parametrize("max_length", [11, 12])
def test_pairs_are_cut_as_transformers_cuts_them(name, max_length):
    lengths = [(a, b) for a in range(16) for b in range(16)]
    first, second = ([" ".join("abcdefghijklmnop"[: n[side]]) for n in lengths] for side in (0, 1))
    expected = reference(name)(
        first, second, truncation=True, max_length=max_length, return_token_type_ids=True
    )
    found = encode(name, first, second, max_length=max_length)
    assert found.ids.to_pylist() == expected["input_ids"]
    assert found.type_ids.to_pylist() == expected["token_type_ids"]


@pytest.mark.parametrize(
    ("keep", "kept"), [("head", "a b c d"), ("tail", "d e f g"), ("head_tail", "a b f g")]
)
def test_truncate_says_what_is_kept(keep, kept):
    found = encode(NAMES[0], ["a b c d e f g", "a b"], max_length=6, keep=keep)
    assert found.ids.to_pylist() == reference(NAMES[0])([kept, "a b"])["input_ids"]
    assert found.truncated.tolist() == [True, False]


def test_a_token_that_spans_a_space_leaves_the_fast_path(tmp_path, tiny_bert):
    tokenizer = AutoTokenizer.from_pretrained(tiny_bert)
    tokenizer.add_tokens(["good day"])
    tokenizer.save_pretrained(tmp_path)
    texts = ["a good day", "good cat", ""]
    assert encode(str(tmp_path), texts).ids.to_pylist() == tokenizer(texts)["input_ids"]


def test_a_tokenizer_written_in_python_works(tmp_path):
    (tokenizer := ByT5Tokenizer()).save_pretrained(tmp_path)
    texts = ["héllo  you", ""]
    assert encode(str(tmp_path), texts).ids.to_pylist() == tokenizer(texts)["input_ids"]


def test_a_changed_folder_is_not_served_from_the_cache(tmp_path):
    support.write_tiny_model(tmp_path)
    before = bundle.facts_of(bundle.resolve(str(tmp_path)))
    with open(tmp_path / "vocab.txt", "a") as file:
        file.write("novel\n")
    after = bundle.facts_of(bundle.resolve(str(tmp_path)))
    assert after["vocabulary_size"] == before["vocabulary_size"] + 1


def test_the_second_to_fill_a_cache_entry_leaves_nothing_behind(tmp_path, monkeypatch):
    entry, export = tmp_path / "cache" / "entry", bundle._export_in_child

    def overtaken(name, folder):
        export(name, folder)
        shutil.copytree(folder, entry)

    (model := tmp_path / "model").mkdir()
    support.write_tiny_model(model)
    monkeypatch.setattr(bundle, "_cache_entry", lambda name: entry)
    monkeypatch.setattr(bundle, "_export_in_child", overtaken)
    assert bundle.resolve(str(model)) == bundle.read_bundle(str(entry))
    assert list(entry.parent.iterdir()) == [entry]


def test_a_tokenizer_folder_cannot_run_code(tmp_path):
    config = {"auto_map": {"AutoTokenizer": ["own.Own", None]}, "tokenizer_class": "Own"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="Cannot load the tokenizer"):
        bundle.resolve(str(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("max_length", [8, 13, 14, 30])
def test_many_columns_share_the_length_fairly(max_length):
    lengths = list(itertools.product([0, 1, 3, 9], repeat=4))
    columns = [[f"{word} " * n[place] for n in lengths] for place, word in enumerate("abcd")]
    found = encode(NAMES[0], *columns, max_length=max_length)
    for wanted, ids, types in zip(
        lengths, found.ids.to_pylist(), found.type_ids.to_pylist(), strict=True
    ):
        # Dealt out a token at a time, to each text that has one left.
        turns = [place for turn in range(9) for place in range(4) if wanted[place] > turn]
        kept = [turns[: max_length - 5].count(place) for place in range(4)]
        parts = [f"{word} " * count for word, count in zip("abcd", kept, strict=True)]
        expected = reference(NAMES[0])(
            f"{parts[0]} ", " [SEP] ".join(parts[1:]), return_token_type_ids=True
        )
        assert (ids, types) == (expected["input_ids"], expected["token_type_ids"])


@pytest.mark.parametrize("name", NAMES)
def test_a_long_text_is_cut_early_without_a_change_to_its_ids(name):
    texts = [" ".join(support.odd_texts(12, seed)) for seed in range(1500)]
    for max_length in (5, 12):
        expected = reference(name)(texts, truncation=True, max_length=max_length)["input_ids"]
        found = encode(name, texts, max_length=max_length)
        assert found.ids.to_pylist() == expected
        assert found.truncated.tolist() == [
            len(ids) > max_length for ids in reference(name)(texts)["input_ids"]
        ]


def test_a_tokenizer_that_is_only_a_sentencepiece_file_as_debertas_is(tmp_path):
    import sentencepiece

    texts = support.review_table(50, 0).text.tolist()
    with open(tmp_path / "spm.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=file,
            vocab_size=30,
            hard_vocab_limit=False,
            minloglevel=2,
            **dict(zip(("pad_id", "bos_id", "eos_id", "unk_id"), range(4), strict=True)),
            **{
                f"{n}_piece": f"[{s}]"
                for n, s in (("pad", "PAD"), ("bos", "CLS"), ("eos", "SEP"), ("unk", "UNK"))
            },
        )
    (tmp_path / "config.json").write_text('{"model_type": "deberta-v2"}')
    files, odd = bundle.resolve(str(tmp_path)), support.odd_texts(200, 0)
    found = encoder.Encoder(files)([pa.array(texts + odd)], 512, "head").ids.to_pylist()
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / "spm.model"))
    assert found[: len(texts)] == own.encode(texts, add_bos=True, add_eos=True)
    # On an older protobuf, transformers by itself cannot read the file.
    (tmp_path / "tokenizer.json").write_bytes(files["tokenizer.json"])
    assert found[len(texts) :] == AutoTokenizer.from_pretrained(tmp_path)(odd).input_ids
