"""MiniLM on 6,000 real comments beside ONNX Runtime and OpenVINO, and a warm `Predictor`."""

import json
import mmap
import sys
import time
from pathlib import Path

import pandas as pd
from harness import (
    DATA,
    MINILM,
    WORK,
    against,
    command,
    fresh,
    heading,
    peer,
    row,
    shard,
    text_spec,
    timed,
    train,
)

REPEATS, CALLS = 2, 1000


def comments():
    """2,000 each of Jigsaw's English ones, its multilingual ones, and GoEmotions'."""
    jigsaw = [
        *sorted(DATA.glob("jigsaw_2018_sample/*_sample.csv")),
        *DATA.glob("jigsaw_multi*/*.csv"),
    ]
    parts = [pd.read_csv(path, keep_default_na=False).comment_text for path in jigsaw]
    parts.append(pd.read_csv(DATA / "goemotions" / "dev.tsv", sep="\t", header=None)[0])
    texts = pd.concat([part[:2000] for part in parts], ignore_index=True)
    texts.to_frame("comment_text").to_csv(WORK / "comments.csv", index_label="id")
    return WORK / "comments.csv"


def run():
    shard(text_spec(DATA / "jigsaw_2018_sample" / "train_sample.csv", MINILM))
    hardware = train(WORK / "shards", "--epochs=1")["train"]["hardware"]
    command("export", WORK / "run", "--format=transformers", "-o", folder := fresh("exported"))
    peer("predict_text", "prepare", folder)
    table, output = comments(), WORK / "scores.csv"
    precisions = ["float32", *["bfloat16"] * ("bfloat16" in hardware)]
    contenders = [("onnxruntime", "float32")]
    contenders += [(engine, each) for each in precisions for engine in ("openvino", "tfpipe")]
    whole, model, expected = {}, {}, None
    heading("Best of two", "Whole process, s", "Model, s", "Largest difference", "Distinct scores")
    for repeat in range(REPEATS):
        for key in contenders:
            output.unlink(missing_ok=True)
            if key[0] == "tfpipe":
                done = timed(
                    __file__,
                    "command",
                    "predict",
                    WORK / "run",
                    table,
                    "-o",
                    output,
                    f"--precision={key[1]}",
                )
            else:
                done = peer("predict_text", "predict", folder, *key, table, output)
            whole[key] = min(done.seconds, whole.get(key, done.seconds))
            model[key] = min(done.result["seconds"], model.get(key, done.seconds))
            scores = pd.read_csv(output).toxic
            expected = scores if expected is None else expected
            if repeat == REPEATS - 1:
                row(
                    ", ".join(key),
                    whole[key],
                    model[key],
                    abs(scores - expected).max(),
                    scores.nunique(),
                )
    heading("", "Ratio")
    rival = min(model[engine, "float32"] for engine in ("onnxruntime", "openvino"))
    row(
        "float32 model time, over the faster peer", against(rival / model["tfpipe", "float32"], 1.1)
    )
    if (ours := ("tfpipe", "bfloat16")) in whole:
        row("whole process, over ONNX Runtime", against(whole[contenders[0]] / whole[ours], 2))
        row(
            "bfloat16 model time, over OpenVINO",
            against(model["openvino", "bfloat16"] / model[ours], 1.25),
        )
    heading("A Predictor", "")
    for name, value in timed(__file__, "predictor", WORK / "run", table).result.items():
        row(name, value)


def time_command(*arguments):
    """The model's time runs from the first batch that it is given to its last result."""
    from tfpipe import cli
    from tfpipe.plumbing import runtime

    runtime.own_the_process()
    runtime.one_core_a_batch()
    runtime.start_keras()
    from tfpipe.backends.tensorflow import forward

    run_ahead, times = forward.run_ahead, []

    def noting(items, count):
        times.append(time.perf_counter())
        yield from run_ahead(items, count)

    def results(self, batches, original=forward.ThreadedForward._results):
        yield from original(self, batches)
        times.append(time.perf_counter())

    forward.run_ahead, forward.ThreadedForward._results = noting, results
    cli.main(arguments)
    return {"seconds": times[-1] - times[0]}


def time_predictor(run, table):
    import tfpipe

    predictor, texts = tfpipe.Predictor(run), pd.read_csv(table, keep_default_na=False).comment_text
    times, megabytes = [], []
    for text in texts[-2 * CALLS :]:  # GoEmotions': 17 tokens on average, and each one new.
        started = time.perf_counter()
        predictor(text)
        times.append(1000 * (time.perf_counter() - started))
        megabytes.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6)
    started, warm = time.perf_counter(), pd.Series(times[CALLS:])
    predictor(texts)
    return {
        "first call, ms": times[0],
        "one short text, median ms (target 15)": warm.median(),
        "its 99th percentile": warm.quantile(0.99),
        "MB after 100 calls": megabytes[100],
        "MB after 1,000": megabytes[CALLS],
        "MB after 2,000": megabytes[-1],
        "all 6,000 in one call, s": time.perf_counter() - started,
    }


if __name__ == "__main__":
    print(
        json.dumps(
            {"command": time_command, "predictor": time_predictor}[sys.argv[1]](*sys.argv[2:])
        )
    )
