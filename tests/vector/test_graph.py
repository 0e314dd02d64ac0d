"""A whole step as one CUDA graph, and the fallback."""

import warnings
from contextlib import suppress

import numpy as np
import pytest
import torch

import simstate as ss
from helpers import (
    CRANE_WEIGHT,
    MODES,
    TASKS,
    Yard,
    assert_close,
    assert_same_bits,
    make,
    no_host_sync,
    random_actions,
)

cuda = pytest.mark.cuda


def run(env):
    return [env.reset(seed=0), *(env.step(action) for action in random_actions(env, 20))]


@pytest.mark.parametrize("graph", [None, False])
def test_the_first_step_is_exactly_one_step(setup, graph):
    class Hovers(Yard):
        def build(self, builder):
            super().build(builder)
            builder.enable("force", self.yard.box)

        def act(self, action):
            pass

        def before_substep(self, i):
            pass

    env = make(Hovers, 2, graph=graph, ending=0, **setup)
    crane = env.task.yard.crane
    assert env.episode.tolist() == [-1, -1] and not env.task.lifetime.value.any()
    env.reset(seed=0)
    crane.set_ctrl([CRANE_WEIGHT], actuators="hoist", env_ids=0)
    box = env.task.yard.box
    box.set_pose(ss.Pose([0, 0, 5]))
    box.set_force([0, 0, 0.5 * 9.81], env_ids=0)
    env.step(torch.zeros(2, 4))
    assert_close(crane.qvel[:, 0], [0, -9.81 * 0.01])
    assert_close(box.linear_velocity[:, 2], [0, -9.81 * 0.01])
    assert_close(env.scene.time, 0.01, atol=1e-9)
    assert env.episode_step.tolist() == [1, 1]


@cuda
@pytest.mark.parametrize("mode", MODES)
def test_graph_and_eager_agree(backend, mode):
    options = {"device": "cuda", "backend": backend, "autoreset_mode": mode, "stagger": True}
    graphed, eager = make(Yard, 33, **options), make(Yard, 33, graph=False, **options)
    assert graphed.graph and not eager.graph
    assert_same_bits(run(graphed), run(eager))


@cuda
@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize("task", [Yard, *TASKS])
def test_a_step_never_waits_for_the_device(task, graph):
    env = make(task, 8, device="cuda", graph=graph, episode_length=2)
    env.reset(seed=0)
    actions = random_actions(env, 4)
    with no_host_sync():
        for action in actions:
            *_, truncated, _ = env.step(action)
        env.reset(options={"reset_mask": truncated})
    assert env.episode.min() > 0


@cuda
@pytest.mark.parametrize("task", [Yard, *TASKS])
def test_restores_get_a_graph_once_they_recur(task, backend):
    env = make(task, 8, device="cuda", backend=backend, episode_length=3)
    env.reset(seed=0)
    actions = random_actions(env, 6)
    history = [(env.step(action), env.snapshot()) for action in actions]
    for count, step in enumerate([3, 0, 4, 2, 1]):
        assert (env.runner._resume is not None) == (count >= 2)
        (observation, *_), snapshot = history[step]
        with torch.inference_mode(count % 2 == 1):
            assert_same_bits(env.restore(snapshot), observation)
        assert_same_bits(env.step(actions[step + 1]), history[step + 1][0])


@cuda
def test_the_throwaway_episode_leaves_no_error():
    class Cramped(Yard):
        nconmax = 1

        def reset(self):
            self.yard.box.set_pose(ss.Pose(), env_ids=self.episode + 99)

    env = make(Cramped, 16, device="cuda", on_fault="ignore")
    env.scene.check()
    assert env.scene.overflows() == {}
    with pytest.raises(IndexError, match="out of range"):
        env.reset(seed=0)
        env.scene.check()
    for action in random_actions(env, 20):
        with suppress(IndexError):  # every reset has it
            env.step(action)
    assert "nconmax" in env.scene.overflows()


class Waits(Yard):
    def act(self, action):
        if action.abs().max().item() <= 1:
            super().act(action)


class Synchronizes(Yard):
    def act(self, action):
        torch.cuda.synchronize()
        super().act(action)


class UploadsFreshValues(Yard):
    def act(self, action):
        self.yard.goal.set(np.random.rand(3), mask=action[:, 0] > 1)
        super().act(action)


@cuda
@pytest.mark.parametrize(
    ("task", "line"),
    [(Waits, r"\.item\(\)"), (UploadsFreshValues, "np.random"), (Synchronizes, "synchronize")],
)
def test_a_task_that_cannot_be_captured_falls_back(task, line):
    with warnings.catch_warnings(record=True, action="always") as caught:
        env = make(task, 5, device="cuda")
        results = run(env)
    (warning,) = caught
    assert "test_graph.py:" in str(warning.message) and not env.graph
    with pytest.raises(RuntimeError, match=f"test_graph.py:.*{line}"):
        make(task, 5, device="cuda", graph=True)
    assert_same_bits(results, run(make(Yard, 5, device="cuda", graph=True)))
    assert torch.rand(1, device="cuda") < 1  # torch's generator is not left in its capture mode


@cuda
@pytest.mark.parametrize("graph", [True, False])
def test_an_env_follows_the_current_stream(graph):
    expected = run(make(Yard, 5, device="cuda"))
    env = make(Yard, 5, device="cuda", graph=graph)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        results = [env.reset(seed=0)]
        for action in random_actions(env, 20):
            torch.cuda._sleep(10_000_000)
            results.append(env.step(action * 1))
        assert_same_bits(results, expected)
