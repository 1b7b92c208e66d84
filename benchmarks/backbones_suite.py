"""Training beside a hand-written PyTorch loop, and the larger families beside `Trainer`."""

import json

from harness import (
    DATA,
    MINILM,
    WORK,
    against,
    heading,
    peer,
    precision_like,
    row,
    shard,
    text_spec,
    timed,
    train,
)

TRAIN = DATA / "jigsaw_2018_sample" / "train_sample.csv"
UNBALANCED = ["--target=toxic", "--balance=none", "--batch-size=32"]
MODERNBERT, ROWS = "answerdotai/ModernBERT-base", 256
DEBERTA_V3_SMALL = {
    "hidden_size": 768,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "relative_attention": True,
    "position_buckets": 256,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "pos_att_type": "p2c|c2p",
    "position_biased_input": False,
}


def random_deberta():
    """Of deberta-v3-small's shape, with MiniLM's tokenizer. Speed depends on no weight."""
    program = (
        "import json, sys, transformers as t; name, folder, config = sys.argv[1:];"
        "t.DebertaV2Model(t.DebertaV2Config(**json.loads(config))).save_pretrained(folder);"
        "t.AutoTokenizer.from_pretrained(name).save_pretrained(folder)"
    )
    timed("-c", program, MINILM, WORK / "deberta", json.dumps(DEBERTA_V3_SMALL))
    return str(WORK / "deberta")


def run():
    import pandas as pd

    shard(text_spec(TRAIN, MINILM))
    ours = train(WORK / "shards", "--epochs=2", *UNBALANCED)["train"]
    precision = ours["hardware"].split()[-1]
    theirs = peer("train_loop", MINILM, TRAIN, 2, precision).result["rows_per_second"]
    heading(f"Rows/s in {precision}", "tfpipe", "Peer", "Ratio")
    ratio = against(ours["rows_per_second"] / theirs, 2.5)
    row("MiniLM, beside the loop", ours["rows_per_second"], theirs, ratio)

    pd.read_csv(TRAIN)[:ROWS].to_csv(few := WORK / "few.csv", index=False)
    for name, model in (("ModernBERT-base", MODERNBERT), ("DeBERTa-v3-small", random_deberta())):
        shard(text_spec(few, model))
        metrics = train(WORK / "shards", "--epochs=1", *UNBALANCED)
        flags = [f"--steps={ROWS // 32}", *precision_like(metrics)]
        rate, theirs = (
            metrics["train"]["rows_per_second"],
            peer("train_text", model, few, few, *flags).result["rows_per_second"],
        )
        row(f"{name}, beside Trainer", rate, theirs, against(rate / theirs, 1.5))
