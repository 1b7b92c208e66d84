"""ONNX Runtime or OpenVINO on batches sorted by length. Prints the model's seconds as JSON.

`prepare FOLDER` first turns the transformers checkpoint there into their ONNX files.
"""

import json
import sys
import time

import numpy as np
import pandas as pd
import tokenizers

ROWS, MAX_LENGTH = 16, 256


def prepare(folder):
    import torch
    import transformers
    from onnxruntime.transformers import optimizer

    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, attn_implementation="eager"
    )
    names, ids = ["input_ids", "attention_mask"], torch.ones((2, 9), dtype=torch.long)
    torch.onnx.export(
        model,
        (ids, ids.tril(5)),
        f"{folder}/plain.onnx",
        input_names=names,
        dynamic_axes={name: {0: "rows", 1: "width"} for name in names},
        dynamo=False,
    )
    optimizer.optimize_model(f"{folder}/plain.onnx").save_model_to_file(f"{folder}/fused.onnx")


def onnx_runtime(folder, precision):
    import onnxruntime

    session = onnxruntime.InferenceSession(f"{folder}/fused.onnx")
    return lambda batches: [session.run(None, batch)[0] for batch in batches]


def open_vino(folder, precision):
    import openvino

    hints = {
        "PERFORMANCE_HINT": "THROUGHPUT",
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[precision],
    }
    queue = openvino.AsyncInferQueue(openvino.compile_model(f"{folder}/plain.onnx", "CPU", hints))

    def run(batches):
        found = [None] * len(batches)
        queue.set_callback(
            lambda request, n: found.__setitem__(n, request.get_output_tensor().data.copy())
        )
        for number, batch in enumerate(batches):
            queue.start_async(batch, number)
        queue.wait_all()
        return found

    return run


def predict(folder, engine, precision, table, output):
    run = {"onnxruntime": onnx_runtime, "openvino": open_vino}[engine](folder, precision)
    table = pd.read_csv(table, keep_default_na=False)
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_LENGTH)
    rows = [each.ids for each in tokenizer.encode_batch_fast(table.comment_text.tolist())]
    order, batches = np.argsort(list(map(len, rows))), []
    for start in range(0, len(rows), ROWS):
        own = [rows[number] for number in order[start : start + ROWS]]
        ids = np.array([row + [0] * (len(own[-1]) - len(row)) for row in own])
        batches.append({"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)})
    started = time.perf_counter()
    logits = np.concatenate(run(batches))[np.argsort(order)]
    seconds = time.perf_counter() - started
    toxic = 1 / (1 + np.exp(logits[:, 0] - logits[:, 1]))
    table[["id"]].assign(toxic=toxic).to_csv(output, index=False)
    print(json.dumps({"seconds": seconds, "tokens": sum(map(len, rows))}))


if __name__ == "__main__":
    {"prepare": prepare, "predict": predict}[sys.argv[1]](*sys.argv[2:])
