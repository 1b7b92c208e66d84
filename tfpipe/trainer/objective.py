"""The training loss, corrected so that balancing does not shift the predicted probabilities.

Drawing class k at w_k times its natural rate multiplies its odds by w_k. Adding log w_k to the
logits in the loss leaves the model itself to learn the natural odds.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe.features.classes import Categorical
from tfpipe.features.label import Label
from tfpipe.features.multilabel import Multilabel, rarity_order
from tfpipe.loader.balance import Mix, stratum_names

_NEVER_DRAWN = 1e-9


@dataclass(frozen=True)
class Objective:
    target: Categorical
    mix: Mix
    class_counts: list[int]
    """In the whole split: they decide which label of a multilabel row is its rarest."""
    smoothing: float
    is_soft: bool

    @property
    def keys(self) -> list[str]:
        """What it needs of a batch."""
        scores = [self.target.score] if self.is_soft and isinstance(self.target, Label) else []
        others = self._others if self._is_shifted else []
        return [self.target.name, *scores, *others]

    @property
    def _is_shifted(self) -> bool:
        return self.target.name in self.mix.features

    @property
    def _others(self) -> list[str]:
        return [name for name in self.mix.features if name != self.target.name]

    def prepare(self, batch: dict[str, Any]) -> dict[str, Any]:
        """On the host: `targets` `[rows, classes]`, and each row's group of other labels."""
        if isinstance(self.target, Multilabel):
            targets = batch[self.target.name]
        else:
            targets = tf.one_hot(batch[self.target.name], len(self.target.names))
        prepared = {"targets": targets}
        if self.is_soft and isinstance(self.target, Label):
            score = tf.clip_by_value(batch[self.target.score], 0, 1)
            prepared["soft_targets"] = tf.stack([1 - score, score], axis=1)
        if self._is_shifted:
            groups, _ = self._groups()
            matches = [batch[name][:, None] == groups[:, n] for n, name in enumerate(self._others)]
            found = tf.reduce_all(matches, 0) if matches else tf.zeros_like(targets[:, :1], tf.bool)
            prepared["group"] = tf.argmax(found, axis=1, output_type=tf.int32)
        return prepared

    def _groups(self) -> tuple[np.ndarray, np.ndarray]:
        column = self.mix.features.index(self.target.name)
        others = np.delete(self.mix.strata, column, axis=1).astype(np.int32)
        return np.unique(others, axis=0, return_inverse=True)

    def _log_rates(self) -> np.ndarray:
        """`[stage of the ramp, group, stratum]`: log of the drawn rate over the natural one."""
        groups, group_of = self._groups()
        stratum = self.mix.strata[:, self.mix.features.index(self.target.name)]
        rates = np.ones((self.mix.ramp_epochs + 1, len(groups), len(stratum_names(self.target))))
        for stage, table in enumerate(rates):
            drawn = self.mix.mean_quotas(stage)
            # A class that the group lacks counts at the group's mean rate.
            table *= (np.bincount(group_of, drawn) / np.bincount(group_of, self.mix.counts))[
                :, None
            ]
            table[group_of, stratum] = drawn / self.mix.counts
        return np.log(np.maximum(rates, _NEVER_DRAWN)).astype(np.float32)

    def losses(self, logits: tf.Tensor, batch: dict[str, Any], epoch: tf.Tensor) -> tf.Tensor:
        """One for each row."""
        targets = batch["targets"]
        log_rates = tf.zeros_like(logits)
        if self._is_shifted:
            stage = tf.gather(self._log_rates(), tf.minimum(epoch, self.mix.ramp_epochs))
            log_rates = tf.gather(stage, batch["group"])
        if isinstance(self.target, Multilabel):
            if self._is_shifted:
                logits += self._multilabel_shifts(targets, log_rates)
            targets = targets * (1 - self.smoothing) + self.smoothing / 2
            return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(targets, logits), axis=1)
        if self.is_soft:
            # The row was drawn at its own class's rate, but stands for a share of both.
            own = tf.reduce_sum(targets * log_rates, axis=1, keepdims=True)
            targets = batch["soft_targets"] * tf.exp(log_rates - own)
        spread = tf.reduce_mean(targets, axis=1, keepdims=True)
        targets = targets * (1 - self.smoothing) + self.smoothing * spread
        return -tf.reduce_sum(targets * tf.nn.log_softmax(logits + log_rates), axis=1)

    def _multilabel_shifts(self, targets: tf.Tensor, log_rates: tf.Tensor) -> tf.Tensor:
        """For each label, the row's log rate with it, less that without it."""
        order = rarity_order(np.array(self.class_counts))
        none = len(order)
        rank = np.argsort(order).astype(np.int32)
        held = tf.where(targets > 0, rank, none)
        rarest = tf.reduce_min(held, axis=1, keepdims=True)
        second = tf.reduce_min(tf.where(held == rarest, none, held), axis=1, keepdims=True)
        without = tf.where(rank == rarest, second, rarest)
        by_rank = tf.gather(log_rates, [*order, none], axis=1)
        with_it = tf.gather(by_rank, tf.minimum(without, rank), batch_dims=1)
        return with_it - tf.gather(by_rank, without, batch_dims=1)


def prior_logits(target: Categorical, class_counts: list[int], rows: int) -> np.ndarray:
    """The bias with which a new head starts out predicting the natural rates."""
    rates = (np.array(class_counts) + 0.5) / (rows + 1)
    logits = np.log(rates / (1 - rates)) if isinstance(target, Multilabel) else np.log(rates)
    return logits.astype(np.float32)
