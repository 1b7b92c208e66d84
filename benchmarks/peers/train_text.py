"""transformers' Trainer on a train and a validation CSV. Prints its figures as JSON."""

import argparse
import json
import tempfile
import time

import datasets
import numpy as np
import pandas as pd
import transformers
from sklearn.metrics import average_precision_score, roc_auc_score


class Scoring(transformers.TrainerCallback):
    """Validates at the end and every `steps` steps, and keeps that out of the training time."""

    def __init__(self, validation, steps):
        self.validation, self.steps, self.history, self.seconds = validation, steps, [], 0.0

    def on_train_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_step_end(self, args, state, control, **_):
        self.seconds += time.perf_counter() - self.started
        is_due = self.steps and state.global_step % self.steps == 0
        if self.validation and (is_due or state.global_step == state.max_steps):
            self.history.append(self.score())
        self.started = time.perf_counter()

    def score(self):
        result = self.trainer.predict(self.validation)
        margins = np.diff(result.predictions, axis=1)[:, 0]
        return {
            "seconds": self.seconds,
            "auc": roc_auc_score(result.label_ids, margins),
            "average_precision": average_precision_score(result.label_ids, margins),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "train", "validation"):
        parser.add_argument(name)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--fixed-padding", action="store_true")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--steps", type=int, default=-1, help="time only this many, unscored")
    parser.add_argument("--eval-steps", type=int)
    parser.add_argument("--text", default="comment_text", help="the column to read")
    parser.add_argument("--target", default="toxic")
    parser.add_argument("--max-length", type=int, default=256)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    transformers.set_seed(args.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)

    def read(path):
        table = pd.read_csv(path, keep_default_na=False)
        tokens = tokenizer(
            table[args.text].tolist(),
            truncation=True,
            max_length=args.max_length,
            padding="max_length" if args.fixed_padding else False,
        )
        lengths = list(map(len, tokens["input_ids"]))
        return datasets.Dataset.from_dict(
            {**tokens, "labels": table[args.target], "length": lengths}
        )

    train = read(args.train)
    validation = read(args.validation).sort("length") if args.steps < 0 else None
    scoring = Scoring(validation, args.eval_steps)
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            bf16=args.bf16,
            num_train_epochs=args.epochs,
            max_steps=args.steps,
            per_device_train_batch_size=32,
            per_device_eval_batch_size=32,
            learning_rate=args.learning_rate,
            warmup_steps=0.1,
            weight_decay=0.01,
            optim="adamw_torch_fused",
            train_sampling_strategy="random" if args.fixed_padding else "group_by_length",
            save_strategy="no",
            disable_tqdm=True,
            seed=args.seed,
        )
        model = transformers.AutoModelForSequenceClassification.from_pretrained(args.model)
        trainer = transformers.Trainer(
            model, settings, train_dataset=train, processing_class=tokenizer, callbacks=[scoring]
        )
        # Its sampler would group the sorted validation rows again, less well.
        trainer._get_eval_sampler = lambda _: None
        scoring.trainer = trainer
        trainer.train()
    rows = args.steps * 32 if args.steps > 0 else args.epochs * len(train)
    print(json.dumps({"history": scoring.history, "rows_per_second": rows / scoring.seconds}))


if __name__ == "__main__":
    main()
