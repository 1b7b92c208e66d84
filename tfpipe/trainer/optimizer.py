"""AdamW for one replica of many: reduce, then clip, then update with one fused op a variable.

Keras's optimizers clip before the reduction, so their update grows with the replica count.
"""

import functools
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8
_FIRST_LOSS_SCALE = 2.0**15
_UPDATES_TO_DOUBLE_SCALE = 2000
# A new output layer has everything to learn, while the layers below it have little.
_NEW_HEAD_RATE = 10.0


@dataclass(frozen=True, kw_only=True)
class Schedule:
    peak_rate: float
    warmup: float
    updates: int

    def rate(self, update: Any) -> tf.Tensor:
        done = tf.cast(update, tf.float32)
        rising = max(1, round(self.warmup * self.updates))
        falling = (self.updates - done) / (self.updates - rising + 1)
        return self.peak_rate * tf.minimum((done + 1) / rising, falling)


def assign_here(variable: Any, value: Any) -> None:
    """Sets this replica's copy. Every replica computes the same value, so the copies stay equal."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


class AdamW:
    def __init__(
        self,
        weights: list[Any],
        new_head: list[Any],
        schedule: Schedule,
        weight_decay: float,
        clip_norm: float,
        scales_loss: bool,
    ) -> None:
        """Call it in the strategy's scope. `weights` are Keras variables."""
        self.variables = [weight.value for weight in weights]
        self._constraints = [weight.constraint for weight in weights]
        self._rates = [_NEW_HEAD_RATE if any(w is h for h in new_head) else 1.0 for w in weights]
        self._decays = [
            weight_decay * (len(weight.shape) > 1 and "embedding" not in weight.path)
            for weight in weights
        ]
        self._schedule, self._clip_norm, self._scales_loss = schedule, clip_norm, scales_loss
        self._moments = [
            [tf.Variable(tf.zeros(v.shape, v.dtype)) for _ in range(2)] for v in self.variables
        ]
        self._updates = tf.Variable(0)
        self._applied = tf.Variable(0.0)
        self.loss_scale = tf.Variable(_FIRST_LOSS_SCALE if scales_loss else 1.0)

    @property
    def state(self) -> list[tf.Variable]:
        moments = [moment for pair in self._moments for moment in pair]
        return [*moments, self._updates, self._applied, self.loss_scale]

    def apply(self, gradients: list[tf.Tensor]) -> tf.Tensor:
        """In a replica. Returns 1 if the gradients were not finite and no lower scale can help."""
        gradients = tf.distribute.get_replica_context().all_reduce("SUM", gradients)
        scale = tf.identity(self.loss_scale)
        norm = tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(gradient) for gradient in gradients])) / scale
        is_finite = tf.math.is_finite(norm)
        factor = (tf.minimum(1.0, self._clip_norm / norm) if self._clip_norm else 1.0) / scale
        # With a rate of 0 and betas of 1 an update changes nothing, so skipping needs no branch.
        go = tf.cast(is_finite, tf.float32)
        factor = tf.where(is_finite, factor, 0.0)
        rate, applied = go * self._schedule.rate(self._updates), self._applied + go
        betas = [1 - go * (1 - beta) for beta in (_BETA_1, _BETA_2)]
        powers = [beta ** tf.maximum(applied, 1) for beta in (_BETA_1, _BETA_2)]
        for number, (variable, gradient) in enumerate(zip(self.variables, gradients, strict=True)):
            multiplier, (first, second) = self._rates[number], self._moments[number]
            cast = functools.partial(tf.cast, dtype=variable.dtype)
            own_rate = cast(rate if multiplier == 1 else rate * multiplier)
            if decay := self._decays[number]:
                assign_here(variable, variable * (1 - own_rate * decay))
            tf.raw_ops.ResourceApplyAdam(
                var=variable.handle,
                m=first.handle,
                v=second.handle,
                beta1_power=cast(powers[0]),
                beta2_power=cast(powers[1]),
                lr=own_rate,
                beta1=cast(betas[0]),
                beta2=cast(betas[1]),
                epsilon=_EPSILON,
                grad=cast(tf.math.multiply_no_nan(gradient, factor)),
            )
            if constrain := self._constraints[number]:
                assign_here(variable, constrain(tf.identity(variable)))
        assign_here(self._updates, self._updates + 1)
        assign_here(self._applied, applied)
        if not self._scales_loss:
            return 1 - go
        growth = 2 ** (1 / _UPDATES_TO_DOUBLE_SCALE)
        assign_here(self.loss_scale, tf.where(is_finite, scale * growth, scale / 2))
        return (1 - go) * tf.cast(scale < 1, tf.float32)
