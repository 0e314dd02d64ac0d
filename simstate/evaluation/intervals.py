"""Confidence intervals of 95% for a mean and for a rate."""

import math
from functools import cache
from statistics import NormalDist

import numpy as np

CONFIDENCE = 0.95


def mean_interval(values: np.ndarray) -> tuple[float, float]:
    """Return Student's interval for the mean of `values`. That of one value has no bounds."""
    if not np.isfinite(values).all():
        return math.nan, math.nan
    if (count := len(values)) == 1:
        return -math.inf, math.inf
    values = values.astype(np.float64)
    mean = float(values.mean())
    margin = t_quantile(count - 1) * float(values.std(ddof=1)) / math.sqrt(count)
    return mean - margin, mean + margin


def rate_interval(hits: int, count: int) -> tuple[float, float]:
    """Return Wilson's score interval for a rate, which keeps a width at 0% and at 100%."""
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    centre = (hits + z**2 / 2) / (count + z**2)
    margin = z * math.sqrt(hits * (count - hits) / count + z**2 / 4) / (count + z**2)
    return 0.0 if hits == 0 else centre - margin, 1.0 if hits == count else centre + margin


@cache
def t_quantile(dof: int) -> float:
    """Return the `t` for which Student's distribution has `CONFIDENCE` between `-t` and `t`.

    With `t = sqrt(dof) * tan(angle)`, that probability is a finite series in the angle's cosine,
    and the angle is found by bisection.
    """
    powers = np.arange(dof % 2, dof - 1, 2)
    weights = np.cumprod(np.where(powers > 1, (powers - 1) / np.maximum(powers, 1), 1.0))
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        series = math.sin(angle) * float((weights * math.cos(angle) ** powers).sum())
        probability = 2 / math.pi * (angle + series) if dof % 2 else series
        low, high = (angle, high) if probability < CONFIDENCE else (low, angle)
    return math.sqrt(dof) * math.tan(angle)
