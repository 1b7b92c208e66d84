"""The settings of a training run. Each is a flag, a keyword of `tfpipe.train` and a config key."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tfpipe.plumbing import limits, options, storage
from tfpipe.plumbing.errors import UserError, check_choice, check_range, listing
from tfpipe.plumbing.importing import Functions
from tfpipe.plumbing.runtime import BackendName

Strategy = Literal["auto", "tpu", "mirrored", "multi-worker", "single"]
Precision = Literal["auto", "float32", "bfloat16", "float16"]

RUN = "run.json"
# What a run folder holds if the run was given no shards.
SPEC, SHARDS = "spec.yaml", "shards"
TABLE_MODEL = "tfpipe:table"
SAME_INPUTS = "A later stage reads what the earlier run did: {}. Leave `inputs` out."

# These may change when a run is resumed, since they leave its result alone.
MAY_CHANGE = ("backend", "strategy", "checkpoint_minutes", "checkpoint_steps", "profile_steps")
# Giving one as a flag cancels the config file's other.
_RIVALS = (
    ("epochs", "steps"),
    ("batch_size", "batch_tokens"),
    ("shares", "temperature"),
    ("ramp_epochs", "fade_epochs"),
)
_RANGES = {
    (1, limits.EPOCHS): "epochs patience",
    (1, limits.STEPS): "steps eval_steps max_repeats",
    (0, limits.STEPS): "checkpoint_steps freeze_layers",
    (1, limits.BATCH_ROWS): "batch_size buckets accumulate",
    (1, limits.BATCH_TOKENS): "batch_tokens",
    (0, limits.SEED): "seed",
    (0, math.inf): "clip_norm checkpoint_minutes",
    (0, 1000): "weight_decay",
    (1e-12, 1000): "learning_rate",
}


def _option(default: Any, meaning: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": meaning})


@dataclass(frozen=True, kw_only=True)
class Recipe:
    model: str = _option(
        dataclasses.MISSING,
        "Hugging Face name, folder, earlier run, or package.module:function (default: by the data)",
    )
    target: tuple[str, ...] = _option(
        dataclasses.MISSING, "the labels or numbers, or columns, to predict (default: the only one)"
    )
    target_weights: tuple[float, ...] = _option((), "of each target's loss (default: 1 each)")
    weight: str | None = _option(None, "a number feature, or column, with each row's weight")
    inputs: tuple[str, ...] = _option(
        (), "features, or columns, to read (default: the text or picture)"
    )
    train_split: str = _option("train", "the split to train on")
    eval_split: str | None = _option(
        None, "the split to validate on, or none (default: validation)"
    )
    fold: int | None = _option(None, "train on the other folds, and validate on this one")

    epochs: int | None = _option(None, "passes over the data (default: 3, or 6 for pictures)")
    steps: int | None = _option(None, "weight updates, in place of epochs")
    batch_size: int | None = _option(None, "rows over all replicas (default: by the devices)")
    batch_tokens: int | None = _option(None, "token slots over all replicas, in place of rows")
    buckets: int | None = _option(None, "most batch widths (default: up to 8)")
    accumulate: int = _option(1, "batches for each weight update")

    balance: tuple[str, ...] = _option(
        (), "labels or binned numbers, or none (default: the first target, if a label)"
    )
    shares: tuple[float, ...] = _option((), "a weight for each balanced class, in class order")
    temperature: float | None = _option(None, "shares follow count ** (1 / temperature)")
    # With more, a model soon knows the rare rows by heart. See docs/benchmarks.md.
    max_repeats: int = _option(3, "most times that a row comes in an epoch")
    ramp_epochs: int = _option(0, "epochs over which shares move from natural to balanced")
    fade_epochs: int = _option(0, "epochs over which they move from balanced to natural")
    augment: tuple[str, ...] = _option(
        (),
        "crop, resized_crop, flip, flip_vertical, rotate, color_jitter, a function, or none "
        "(default: crop, if there is one)",
    )

    learning_rate: float | None = _option(None, "at its peak (default: by the model and the batch)")
    warmup: float = _option(0.1, "share of the updates in which the rate rises; it then falls to 0")
    weight_decay: float = _option(0.01, "AdamW's; not on biases, norms or embeddings")
    clip_norm: float = _option(1.0, "largest global gradient norm; 0 for no clipping")
    loss: tuple[str, ...] = _option(
        (), "package.module:function or default, for all targets or for each"
    )
    label_smoothing: float = _option(0.0, "share of the target spread over all classes")
    soft_labels: bool = _option(False, "learn the scores of labels that have a threshold")
    dropout: float | None = _option(None, "every dropout rate (default: the checkpoint's)")
    pooling: Literal["first", "mean"] | None = _option(None, "of text (default: first token)")
    freeze_layers: int | None = _option(
        None, "keep the embeddings and this many layers as they are"
    )
    gradient_checkpointing: bool = _option(False, "recompute each text layer, to save memory")

    monitor: str | None = _option(None, "picks the best model (default: auc, macro_f1 or rmse)")
    eval_steps: int | None = _option(None, "also validate every this many updates")
    patience: int | None = _option(None, "stop after this many epochs without a better one")
    seed: int = _option(0, "of the data order, new weights and dropout")
    backend: BackendName = _option(
        "auto", "tensorflow, or jax; auto is the first to drive the devices"
    )
    strategy: Strategy = _option("auto", "where to run")
    precision: Precision = _option("auto", "auto is bfloat16 where the hardware has it")
    checkpoint_minutes: float = _option(10.0, "time between checkpoints")
    checkpoint_steps: int | None = _option(None, "updates between checkpoints")
    profile_steps: tuple[int, ...] = _option((), "FIRST,LAST update to profile for TensorBoard")

    def __post_init__(self) -> None:
        for first, second in _RIVALS:
            if getattr(self, first) and getattr(self, second):
                raise UserError(f"give `{first}` or `{second}`, not both.")
        for (least, most), names in _RANGES.items():
            check_range(least, most, **{name: getattr(self, name) for name in names.split()})
        for name in ("warmup", "label_smoothing", "dropout"):
            if not 0 <= (getattr(self, name) or 0) < 1:
                raise UserError(
                    f"`{name}` is a share from 0 to below 1, not {getattr(self, name)}."
                )
        if len(self.profile_steps) not in (0, 2):
            raise UserError("`profile_steps` is a first and a last update, as in 10,20.")
        if len({*self.target}) < len(self.target):
            raise UserError("`target` names a feature twice.")
        for name, counts in (("target_weights", (0,)), ("loss", (0, 1))):
            if self.target and len(getattr(self, name)) not in (*counts, len(self.target)):
                raise UserError(f"`{name}` needs one entry for each of {listing(self.target)}.")
        for weight in self.target_weights:
            check_range(0, 1e12, target_weights=weight)
        if self.target_weights[:1] == (0,):
            raise UserError("the first target picks the best model, so its weight cannot be 0.")
        if self.weight in self.target:
            raise UserError(f"{self.weight!r} cannot be both a target and the `weight`.")
        if self.monitor:
            object.__setattr__(self, "monitor", self.monitor.strip().lower())

    def completed(self, stored: "Recipe", names: Collection[str]) -> "Recipe":
        """With the values of `stored` for these, bar any whose rival it gives."""
        taken = {name for pair in _RIVALS if any(getattr(self, n) for n in pair) for name in pair}
        return dataclasses.replace(self, **{n: getattr(stored, n) for n in {*names} - taken})

    def to_dict(self) -> dict[str, Any]:
        """As JSON has it, with a single target as a string."""
        fields = {k: list(v) if isinstance(v, tuple) else v for k, v in vars(self).items()}
        return fields | {"target": self.target[0]} if len(self.target) == 1 else fields


def gather_options(
    config: storage.PathLike | None, overrides: dict[str, Any], functions: Functions
) -> tuple[dict, str]:
    """The unchecked fields of a recipe, and what messages call them."""
    where, given = "Training options", {}
    if config is not None:
        where = storage.as_path(config)
        given = options.normal_keys(options.read_yaml(where), where)
    for pair in _RIVALS:
        if any(overrides.get(name) for name in pair):
            given = {name: value for name, value in given.items() if name not in pair}
    given |= overrides
    if isinstance(target := given.get("target"), str):
        given["target"] = split_names(target)
    if isinstance(losses := given.get("loss"), Mapping):
        for name in losses:
            check_choice("target in `loss`:", name, given.get("target") or ())
        given["loss"] = [losses.get(name, "default") for name in given["target"]]
    for name in {"model", "augment", "loss"} & given.keys():
        is_list = isinstance(given[name], list | tuple)
        named = [
            functions.name(f) if callable(f) else f
            for f in (given[name] if is_list else [given[name]])
        ]
        given[name] = named if is_list else named[0]
    for name in ("balance", "eval_split", "augment"):
        if name in given and given[name] in (None, False):
            given[name] = "none"
    for field in dataclasses.fields(Recipe):
        if field.default == () and isinstance(text := given.get(field.name), str):
            given[field.name] = split_names(text)
    return {k: v for k, v in given.items() if v is not None or k not in ("model", "target")}, where


def split_names(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def rejoined(names: tuple[str, ...], known: Collection[str]) -> tuple[str, ...]:
    """A column's own name may hold commas."""
    return next(((each,) for each in known if tuple(split_names(each)) == names), names)


def is_none(value: str | tuple[str, ...] | None) -> bool:
    """Whether an option was switched off with the word `none`."""
    return "".join(value or ()).lower() == "none"
