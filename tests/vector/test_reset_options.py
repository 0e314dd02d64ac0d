"""A task's own options of `reset` choose the start of each env."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import assert_close, assert_same_bits, make, play, random_actions
from simstate.cli.main import main

PUSH = "simstate/PushCube-v0"


class Shelves(ss.Task):
    episode_length = 3
    action_space = gym.spaces.Box(-1, 1, (1,))
    reset_options = {
        "pose": ss.Pose,
        "goal": gym.spaces.Box(-1, 1, (3,)),
        "shelf": gym.spaces.Discrete(3),
        "unread": gym.spaces.Discrete(2),
    }

    def build(self, builder):
        self.ball = builder.add_sphere("ball", 0.1)
        self.goal = builder.add_field("goal", shape=3)
        self.height = builder.add_field("height")
        self.heights = torch.tensor([0.5, 1.0, 1.5], device=self.device)

    def reset(self):
        self.ball.set_pose(self.reset_option("pose", ss.Pose(self.rng.uniform("p", shape=3))))
        goal = self.reset_option("goal", self.rng.uniform("goal", shape=3))
        goal *= 2  # in place
        self.goal.set(goal)
        self.height.set(self.heights[self.reset_option("shelf", self.rng.integers("shelf", 0, 3))])

    def act(self, action):
        pass

    def evaluate(self):
        return ss.Outcome(self.goal.value[:, 0])

    def observe(self):
        return {"pose": self.ball.pose.raw_pose, "goal": self.goal.value, "z": self.height.value}


def test_each_env_gets_its_own_and_the_rest_is_drawn_as_ever(device, backend):
    env, plain = (make(Shelves, 3, device=device, backend=backend) for _ in range(2))
    goals = torch.linspace(-1, 1, 9, device=device).view(3, 3)
    obs, _ = env.reset(seed=0, options={"goal": goals, "shelf": [2, 0, 1], "pose": None})
    assert_same_bits(obs["goal"], 2 * torch.linspace(-1, 1, 9, device=device).view(3, 3))
    assert goals.max() == 1 and obs["z"].tolist() == [1.5, 0.5, 1.0]
    assert_same_bits(obs["pose"], plain.reset(seed=0)[0]["pose"])
    actions = random_actions(env, 4)
    assert_same_bits(play(env, actions)[-1], play(plain, actions)[-1])  # after an autoreset
    assert_same_bits(env.reset(), plain.reset())


@pytest.mark.parametrize(
    "pose", [ss.Pose([1, 2, 3], [0, 2, 0, 0]), np.array([1, 2, 3, 0, 1, 0, 0])]
)
def test_one_value_serves_all_envs(pose, device):
    options = {"pose": pose, "goal": [0.1, 0.2, 0.3], "shelf": 1}
    obs, _ = make(Shelves, 3, device=device).reset(seed=0, options=options)
    assert_close(obs["pose"], [1, 2, 3, 0, 1, 0, 0])
    assert_close(obs["goal"], [0.2, 0.4, 0.6])
    assert_close(obs["z"], 1)


def test_the_rows_outside_a_reset_mask_may_hold_anything(device):
    env = make(Shelves, 2, device=device)
    before, _ = env.reset(seed=0)
    options = {"goal": [[np.nan] * 3, [0.5] * 3], "shelf": [99, 2], "reset_mask": [False, True]}
    obs, _ = env.reset(options=options)
    assert_same_bits(obs, before, 0)
    assert obs["goal"][1].tolist() == [1, 1, 1] and obs["z"][1] == 1.5


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"gaol": 0}, ValueError, "no option 'gaol'; its options are .*'goal'"),
        ({"unread": 0}, ValueError, "never reads"),
        ({"goal": [0, 0]}, ValueError, r"'goal' must have shape \(3,\), or \(2, 3\).* got \(2,\)"),
        ({"goal": [[0, 0, 0], [0, 2, 0]]}, ValueError, "within Box.*env 1 has"),
        ({"goal": [0, np.nan, 0]}, ValueError, "must be finite"),
        ({"goal": "left"}, TypeError, "the reset option 'goal'"),
        ({"shelf": 3}, ValueError, r"within Discrete\(3\)"),
        ({"shelf": 1.5}, TypeError, "must be integers"),
        ({"pose": [1, 2, 3]}, ValueError, "must be a Pose or have shape"),
        ({"pose": torch.zeros(7)}, ValueError, "a quaternion that is not zero"),
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(options, error, words, device):
    env = make(Shelves, 2, device=device)
    env.reset(seed=0)
    before = env.snapshot()
    with pytest.raises(error, match=words):
        env.reset(seed=1, options=options)
    assert_same_bits(env.snapshot().data.rows, before.data.rows)


@pytest.mark.parametrize(
    ("members", "error", "words"),
    [
        ({"reset_options": ["goal"]}, TypeError, "a dict of spaces"),
        ({"reset_options": {"goal": 3}}, TypeError, r"reset_options\['goal'\] must be the Box"),
        ({"reset_options": {"episode": ss.Pose}}, ValueError, "cannot have the key 'episode'"),
        ({"reset": lambda self: self.reset_option("gaol", 0)}, ValueError, "has no 'gaol'"),
        ({"act": lambda self, _: self.reset_option("goal", 0)}, RuntimeError, "only within reset"),
    ],
)
def test_a_tasks_mistakes_show_when_it_is_made(members, error, words):
    with pytest.raises(error, match=words):
        make(type("Flawed", (Shelves,), members), 1, device="cpu")


@pytest.mark.parametrize(
    ("task", "poses"),
    [("PushCube", ["cube"]), ("PickCube", ["cube"]), ("StackCube", ["cube", "base"])],
)
def test_a_shipped_task_starts_where_it_is_told(task, poses):
    env = gym.make(f"simstate/{task}-v0", device="cpu")
    options = {f"{name}_pose": ss.Pose([0, 0.1 * i, 0.03]) for i, name in enumerate(poses)}
    goals = dict.fromkeys(env.unwrapped.scene.fields.keys() & {"goal"}, (0.125, 0, 0.25))
    env.reset(seed=0, options=options | goals)
    scene = env.unwrapped.scene
    for name in poses:
        assert_same_bits(scene.actors[name].pose.raw_pose[0], options[f"{name}_pose"].raw_pose)
    assert all(scene.fields[name].value.tolist() == [[0.125, 0, 0.25]] for name in goals)
    assert set(options | goals) == set(env.unwrapped.task.reset_options)


@pytest.mark.parametrize("name", ["cube_pose", "base_pose"])
def test_the_other_cube_is_drawn_beside_a_chosen_one(name):
    env = make("simstate/StackCube-v0", 50, device="cpu")
    env.reset(seed=0, options={name: ss.Pose([0.02, 0.05, 0.02])})
    apart = (env.task.cube.pose.p - env.task.base.pose.p).norm(dim=1)
    assert 0.08 <= apart.min() < 0.1 < apart.max() <= 0.2


def test_a_chosen_start_repeats_alone_and_from_a_recording(tmp_path, device):
    env = ss.Recorder(make(PUSH, 3, device=device, episode_length=4), tmp_path / "run")
    actions = random_actions(env, 4)
    goals = torch.tensor([[0.1, y, 0.025] for y in (-0.1, 0, 0.1)])
    for sign in (1, -1):  # two takes of the same seed and episode
        env.reset(seed=0, options={"goal": sign * goals, "cube_pose": ss.Pose([0, 0.05, 0.025])})
        last = play(env, actions)[-1]
    env.close()

    alone = make(PUSH, 1, device=device, episode_length=4, env_offset=2)
    alone.reset(seed=0, options={"goal": -goals[2], "cube_pose": ss.Pose([0, 0.05, 0.025])})
    assert_same_bits(play(alone, actions[:, 2:])[-1], last, slice(1), slice(2, 3))
    takes = [x for x in ss.Recording(tmp_path / "run").episodes if x.env_id == 2]
    for sign, take in zip((1, -1), takes, strict=True):
        assert_close(take.observations()[:, -3:], sign * goals[2], atol=0)
    assert main(["replay", str(tmp_path / "run"), "--env=2", "--episode=0"]) == 0
