"""`tfpipe shard` beside its peers, as whole processes."""

from harness import (
    BERT,
    DATA,
    HERE,
    XLMR,
    against,
    command,
    corpus,
    fresh,
    heading,
    peer,
    row,
    shard,
    text_spec,
)

TIMES_DATASETS = 3


def run():
    small = DATA / "jigsaw_2018_sample" / "train_sample.csv"
    heading("real file", "seconds")
    for name, path, tokenizer in [
        ("1,000 English rows, BERT (target: under 4)", small, BERT),
        ("8,000 multilingual rows, XLM-R", DATA / "jigsaw_multilingual" / "validation.csv", XLMR),
    ]:
        shard(text_spec(path, tokenizer))  # Downloads the tokenizer, for the peers too.
        row(name, shard(text_spec(path, tokenizer)).seconds)
    spec = HERE.parent / "data_specs" / "goemotions.yaml"
    emotions = command("shard", spec, "--data-dir", DATA / "goemotions", "-o", fresh("shards"))
    row("48,836 GoEmotions rows, BERT", emotions.seconds)

    heading(
        "400,000 rows, seconds", "tfpipe", "datasets.map", "script", "TFDS", "datasets.map / tfpipe"
    )
    for language, tokenizer in (("english", BERT), ("multilingual", XLMR)):
        table = corpus(400_000, language)
        ours = shard(text_spec(table, tokenizer)).seconds
        peers = [
            peer("convert_text", name, table, tokenizer, fresh("peer")).seconds
            for name in ("datasets", "script", "tfds")
        ]
        row(f"{language}, {tokenizer}", ours, *peers, against(peers[0] / ours, TIMES_DATASETS))

    heading(
        "English rows", "seconds (target: 11 times)", "largest process, MB (target: under 1,500)"
    )
    for rows in (400_000, 4_000_000):
        done = shard(text_spec(corpus(rows)))
        row(rows, done.seconds, done.megabytes)
