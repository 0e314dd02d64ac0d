"""A history keeps what a deque would, in each env, and is part of the state."""

from collections import deque

import numpy as np
import pytest
import torch

import simstate as ss
from helpers import assert_same_bits, rows


def with_history(device, shape=(2, 35), length=3, **options):
    builder = ss.SceneBuilder()
    builder.add_sphere("ball", 0.1)
    past = builder.add_history("past", shape, length)
    return builder.build(5, device=device, **options), past


def test_pushes_and_resets_of_any_selection_follow_a_deque(device, backend):
    scene, past = with_history(device, backend=backend)
    random = np.random.default_rng(0)
    kept = [deque(maxlen=3) for _ in range(5)]
    for turn in range(30):
        values = random.normal(size=(5, 2, 35)).astype(np.float32)
        mask = random.random(5) < 0.6
        ids = np.flatnonzero(mask)[::-1].copy()
        if turn % 7 == 6:
            scene.reset(mask=mask)
        elif turn % 3 == 0:
            past.push(values, mask=mask)
        elif turn % 3 == 1:
            past.push(values[ids], env_ids=ids)
        else:
            with scene.only(mask):
                past.push(values)
        for env in ids:
            if turn % 7 == 6:
                kept[env].clear()
            else:
                kept[env].extend([values[env]] * (1 if kept[env] else 3))
        empty = np.zeros((3, 2, 35), np.float32)
        assert_same_bits(past.value, np.array([np.array(x) if x else empty for x in kept]))


def test_a_snapshot_holds_it_and_whether_it_has_started(device):
    scene, past = with_history(device, shape=())
    past.push(1.0, env_ids=0)
    snapshot = scene.snapshot()
    past.push(rows(5, 1, device)[:, 0])
    scene.restore(snapshot)
    past.push(7.0)
    assert past.value[:2].tolist() == [[1, 1, 7], [7, 7, 7]]


def test_bad_arguments_name_their_cause():
    with pytest.raises(ValueError, match="length must be at least 1"):
        ss.SceneBuilder().add_history("past", 3, 0)
    _, past = with_history("cpu")
    with pytest.raises(ValueError, match=r"past takes one row of shape \(2, 35\)"):
        past.push(torch.zeros(5, 3, 2, 35))
    assert not past.value.any()
