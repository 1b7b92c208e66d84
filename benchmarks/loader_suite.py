"""`tfpipe.load` beside the stock tf.data pipelines, Grain, and PyTorch's weighted sampler."""

from harness import WORK, against, corpus, heading, peer, row, shard, text_spec

METHODS = ("tfpipe", "stock", "hand-tuned", "grain", "datasets")
CASES = [
    ("5% positive, balanced", 0.05, "balanced", {"stock": 40, "hand-tuned": 3}),
    ("0.5% positive, balanced", 0.005, "balanced", {"hand-tuned": 2}),
    ("unbalanced", 0.05, "natural", {"stock": 10}),
]


def run():
    heading("200,000 rows, rows/s", *METHODS, "repeats in a tfpipe batch", "tfpipe / peer")
    for name, positive, mode, targets in CASES:
        shard(text_spec(corpus(200_000, positive=positive)))
        methods = [each for each in METHODS if mode == "balanced" or each != "hand-tuned"]
        results = {each: peer("load_text", each, mode, WORK / "shards").result for each in methods}
        rates = {each: result["rows_per_second"] for each, result in results.items()}
        ratios = [
            f"{each} {against(rates['tfpipe'] / rates[each], n)}" for each, n in targets.items()
        ]
        row(
            name,
            *(rates.get(each, "") for each in METHODS),
            f"{results['tfpipe']['repeats']:.2%}",
            "; ".join(ratios),
        )

    heading(
        "5% positive, balanced",
        "rows/s",
        "first batch, s (target: 2)",
        "at step 100,000, s (target: 5)",
        "memory added, MB (target: 500)",
    )
    for rows in (200_000, 2_000_000):
        shard(text_spec(corpus(rows)))
        first, resumed = (
            peer("load_text", "tfpipe", "balanced", WORK / "shards", step).result
            for step in (0, 100_000)
        )
        row(
            rows,
            first["rows_per_second"],
            first["first_batch"],
            resumed["first_batch"],
            first["megabytes"],
        )
