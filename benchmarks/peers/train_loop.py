"""A hand-written PyTorch loop over batches sorted by length. Prints its rate as JSON."""

import json
import sys
import time

import numpy as np
import pandas as pd
import torch
import transformers

ROWS, MAX_LENGTH = 32, 256


def main(name, path, epochs, precision):
    table = pd.read_csv(path, keep_default_na=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = tokenizer(table.comment_text.tolist(), truncation=True, max_length=MAX_LENGTH).input_ids
    order = np.argsort(list(map(len, rows)))
    batches = [
        {
            **tokenizer.pad({"input_ids": [rows[n] for n in own]}, return_tensors="pt"),
            "labels": torch.tensor(table.toxic.to_numpy()[own]),
        }
        for own in np.split(order, range(ROWS, len(order), ROWS))
    ]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).train()
    optimizer, rng = (
        torch.optim.AdamW(model.parameters(), 1e-4, fused=True),
        np.random.default_rng(0),
    )
    started = time.perf_counter()
    for _ in range(int(epochs)):
        for number in rng.permutation(len(batches)):
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
                loss = model(**batches[number]).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    print(
        json.dumps({"rows_per_second": int(epochs) * len(rows) / (time.perf_counter() - started)})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
