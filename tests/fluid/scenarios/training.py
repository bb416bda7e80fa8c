"""A few steps of each optimizer, on dense and on sparse gradients."""

from __future__ import annotations

from functools import partial
from typing import Callable

from paddle import fluid
from paddle.fluid import layers, optimizer, regularizer
from paddle.fluid.framework import Variable

from scenario import LENGTHS, Inputs, Results, add


def classifier(s: Inputs, sparse: bool) -> Results:
    """Two lookups share the table, so its gradient is a sum. Each step misses some rows."""
    tables = [
        layers.embedding(s.ids(24, LENGTHS), [24, 3], sparse, param_attr="table") for _ in range(2)
    ]
    pooled = layers.sequence_pool(layers.tanh(layers.concat(tables, 1)), "sum")
    return layers.mean(layers.softmax_with_cross_entropy(layers.fc(pooled, 3), s.ids(3)))


class LateAdam(optimizer.Adam):
    """Adam as it is after many steps, once the powers of the betas are 0. Before that, Fluid 1.8
    corrects a sparse gradient's step with the next step's powers."""

    def _add_accumulator(self, name: str, param: Variable, **options: object) -> Variable:
        return super()._add_accumulator(name, param, **{**options, "fill_value": 0.0})


def optimizers(sparse: bool) -> dict[str, Callable]:
    # lodflow places epsilon as Fluid 2.0 does, so it must be too small to matter.
    adam = partial(LateAdam if sparse else optimizer.Adam, 0.05, epsilon=1e-14)
    return {
        "sgd": partial(optimizer.SGD, 0.3),
        "momentum": partial(optimizer.Momentum, 0.3, 0.8),
        "nesterov": partial(optimizer.Momentum, 0.3, 0.8, use_nesterov=True),
        "adagrad": partial(optimizer.Adagrad, 0.1, epsilon=1e-3),
        "adam": adam,
        "lazy_adam": partial(adam, beta1=0.7, beta2=0.9, lazy_mode=True),
    }


EXTRAS = {
    "": {},
    "_l2": {"regularization": regularizer.L2Decay(0.1)},
    "_l1": {"regularization": regularizer.L1Decay(0.01)},
    "_global_norm": {"grad_clip": fluid.clip.GradientClipByGlobalNorm(0.2)},
    "_norm": {"grad_clip": fluid.clip.GradientClipByNorm(0.1)},
    "_value": {"grad_clip": fluid.clip.GradientClipByValue(0.02)},
}
for storage, sparse in {"dense": False, "sparse": True}.items():
    for name, make in optimizers(sparse).items():
        for extra, options in EXTRAS.items():
            add(
                f"train_{name}_{storage}{extra}",
                partial(classifier, sparse=sparse),
                optimizer=partial(make, **options),
                inference=False,
            )

SCHEDULES = {
    "piecewise": lambda: layers.piecewise_decay([1, 3], [0.5, 0.2, 0.05]),
    "exponential": lambda: layers.exponential_decay(0.5, 2, 0.5),
    "staircase": lambda: layers.exponential_decay(0.5, 2, 0.5, staircase=True),
    "natural_exp": lambda: layers.natural_exp_decay(0.5, 2, 0.5),
    "inverse_time": lambda: layers.inverse_time_decay(0.5, 2, 0.5),
    "polynomial": lambda: layers.polynomial_decay(0.5, 2, 0.1, power=2.0),
    "polynomial_cycle": lambda: layers.polynomial_decay(0.5, 2, 0.1, cycle=True),
    "cosine": lambda: layers.cosine_decay(0.5, 1, 5),
    "noam": lambda: layers.noam_decay(4, 2),
    "warmup": lambda: layers.linear_lr_warmup(0.5, 2, 0.1, 0.4),
}
for name, schedule in SCHEDULES.items():
    add(
        f"schedule_{name}",
        partial(classifier, sparse=False),
        optimizer=lambda schedule=schedule: optimizer.SGD(schedule()),
        inference=False,
    )
