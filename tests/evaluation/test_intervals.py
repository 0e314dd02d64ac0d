"""The confidence intervals, against published values, and how a report prints them."""

import math

import numpy as np
import pytest
import torch

from simstate.evaluation.intervals import mean_interval, rate_interval, t_quantile
from simstate.evaluation.report import Evaluation

T_TABLE = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 9: 2.262, 30: 2.042, 99: 1.984, 10**5: 1.960}


def report_of(**columns):
    episodes = {name: torch.tensor(values) for name, values in columns.items()}
    return Evaluation("my/Task-v0", 3, 10, 64, episodes, [])


@pytest.mark.parametrize("dof", T_TABLE)
def test_students_quantile_is_the_tables_and_holds_95_percent_of_the_density(dof):
    t = t_quantile(dof)
    assert t == pytest.approx(T_TABLE[dof], abs=5e-4)
    x = np.linspace(-t, t, 200_001)
    scale = math.exp(math.lgamma((dof + 1) / 2) - math.lgamma(dof / 2)) / math.sqrt(dof * math.pi)
    density = scale * (1 + x**2 / dof) ** (-(dof + 1) / 2)
    assert np.trapezoid(density, x) == pytest.approx(0.95, abs=1e-8)


@pytest.mark.parametrize(("hits", "count"), [(81, 263), (1, 29), (0, 20), (20, 20), (0, 1)])
def test_a_rates_bounds_are_where_the_score_test_begins_to_reject(hits, count):
    low, high = rate_interval(hits, count)
    assert 0 <= low <= hits / count <= high <= 1 and low < high
    assert (low == 0, high == 1) == (hits == 0, hits == count)
    for p in {low, high} - {0, 1}:
        score = abs(hits / count - p) / math.sqrt(p * (1 - p) / count)
        assert score == pytest.approx(1.959964)


def test_the_interval_of_a_small_sample_holds_the_true_mean_95_times_in_100():
    samples = np.random.default_rng(0).normal(7, 3, (10_000, 4))
    held = [low <= 7 <= high for low, high in map(mean_interval, samples)]
    assert np.mean(held) == pytest.approx(0.95, abs=0.007)


@pytest.mark.filterwarnings("error")
def test_one_episode_or_an_infinite_value_has_no_interval():
    one = report_of(**{"return": [2.0]})
    assert one.intervals["return"] == (-math.inf, math.inf) and str(one).endswith("return  2")
    far = report_of(**{"return": [1.0, 2.0], "far": [1.0, math.inf]})
    assert far.cells()["far"] == ("inf", "")


def test_a_report_prints_as_a_table():
    report = report_of(**{"return": [2.0, 1.0, 3.0], "success": [True] * 3, "fault": [False] * 3})
    assert str(report).splitlines() == [
        "my/Task-v0: 3 episodes of seed 3, from env_offset=10",
        "",
        "         mean  95% interval",
        "return   2     -0.48414 to 4.4841",
        "success  100%  43.9% to 100%",
        "fault    0%    0% to 56.1%",
        "",
        "The lowest return is 1. To play that episode alone, pass episodes=1, seed=3, "
        "env_offset=11.",
    ]


def test_one_failure_in_many_does_not_print_as_none():
    cells = report_of(success=[False] + [True] * 4095, fault=[True] + [False] * 4095).cells()
    assert (cells["success"][0], cells["fault"][0]) == ("99.98%", "0.02%")
