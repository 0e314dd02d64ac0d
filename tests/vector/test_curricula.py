"""What a task knows of its episodes' ends, and random pushes."""

import gymnasium as gym
import pytest
import torch

import simstate as ss
from helpers import MODES, assert_same_bits, make


class Ladder(ss.Task):
    """An action of 1 ends the episode. It notes each end, and how far its ball had fallen."""

    episode_length = 50
    action_space = gym.spaces.Box(0, 1, (1,))

    def build(self, builder):
        self.built_for = self.episode_length
        self.ball = builder.add_sphere("ball", 0.1)
        self.quits = builder.add_field("quits", dtype=bool)
        self.ends = builder.add_field("ends", 2, dtype=int, persistent=True)
        self.speed = builder.add_field("speed", persistent=True)

    def act(self, action):
        self.quits.set(action[:, 0] > 0.5)

    def evaluate(self):
        info = {"late": self.timed_out, "speed": self.ball.linear_velocity[:, 2]}
        return ss.Outcome(self.episode_length, self.quits.value, info=info)

    def end_episode(self):
        self.ends.set(self.ends.value + torch.stack([self.timed_out, self.quits.value], dim=1))
        self.speed.set(self.ball.linear_velocity[:, 2])

    def observe(self):
        return self.ends.value.float()


@pytest.mark.parametrize("mode", MODES)
def test_end_episode_runs_once_for_each_end_and_sees_its_last_state(mode, device):
    env = make(Ladder, 16, episode_length=5, stagger=True, autoreset_mode=mode, device=device)
    env.reset(seed=0)
    assert env.task.built_for == 5 and not env.task.ends.value.any()
    quits = ss.Random(0, 16, device=device).bernoulli("quits", 0.1, shape=(20, 1)).float()
    ends = torch.zeros(16, 2, dtype=torch.int64, device=device)
    speed = torch.zeros(16, device=device)
    for i, action in enumerate(quits.unbind(dim=1)):
        _, reward, terminated, truncated, info = env.step(action)
        done = terminated | truncated
        info = info.get("final_info", info)
        assert_same_bits(info["late"], truncated)
        assert set(reward.tolist()) <= {0, 5} and (i or truncated.any())
        ends += torch.stack([truncated, terminated], dim=1)
        speed = torch.where(done, info["speed"], speed)
        assert_same_bits((env.task.ends.value, env.task.speed.value), (ends, speed))
        if mode is gym.vector.AutoresetMode.DISABLED:
            env.reset(options={"reset_mask": done})
    assert ends.sum(dim=0).min() > 10 and (speed < 0).all()


def test_an_end_by_a_fault_or_by_a_reset_from_outside_is_left_out(device):
    env = make(Ladder, 2, on_fault="ignore", device=device)
    env.reset(seed=0)
    assert env.step(torch.tensor([[torch.nan], [1]]))[2].all()
    env.step(torch.zeros(2, 1))
    env.reset()
    assert env.task.ends.value.tolist() == [[0, 0], [0, 1]]


def test_end_episode_cannot_set_a_parameter():
    class Greedy(Ladder):
        def build(self, builder):
            super().build(builder)
            self.level = builder.add_parameter("level", 0.0)

        def end_episode(self):
            self.level.set(1.0)

    with pytest.raises(RuntimeError, match=r"end_episode\(\) set the parameter 'level'"):
        make(Greedy, 2, device="cpu")


class Pushed(Ladder):
    timestep = 0.01

    def __init__(self, **options):
        self.options = {"interval": (0.05, 0.15), "linear": 2, "angular": (0, 0, 1)} | options

    def build(self, builder):
        super().build(builder)
        builder.option.gravity = (0, 0, 0)
        self.pushes = ss.RandomPushes(builder, self.ball, **self.options)

    def act(self, action):
        self.pushes.apply(self)

    def observe(self):
        return self.ball.state[:, 7:]


def changes_under_pushes(num_envs, seed, **options):
    env = make(Pushed, num_envs, **options)
    rows = [env.reset(seed=seed)[0], *(env.step(torch.zeros(num_envs, 1))[0] for _ in range(49))]
    return torch.stack(rows, dim=1).diff(dim=1).cpu()


def test_pushes_come_at_each_envs_own_times_and_within_their_bounds(device):
    changes = changes_under_pushes(64, 0, device=device)
    most = changes.abs().amax(dim=(0, 1))
    assert (most <= torch.tensor([2, 2, 0, 0, 0, 1]) + 1e-5).all() and most[[0, 1, 5]].min() > 0.9
    start = torch.zeros(1, dtype=torch.int64)
    gaps = [(row.abs().amax(dim=1) > 1e-4).nonzero()[:, 0].diff(prepend=start) for row in changes]
    assert set(torch.cat(gaps).tolist()) == set(range(6, 16))
    assert_same_bits(changes_under_pushes(1, 0, device=device, env_offset=40)[0], changes[40])
    assert (changes_under_pushes(1, 1, device=device)[0] != changes[0]).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"interval": (3, 1)}, "least first"), ({"linear": (1, 1)}, "one or three numbers")],
)
def test_bad_pushes_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        make(Pushed, 1, **options)
    builder = ss.SceneBuilder()
    with pytest.raises(ValueError, match="only a free actor or a floating robot"):
        ss.RandomPushes(builder, builder.add_sphere("post", 0.1, kinematic=True))
