"""`env.rollout` scores action sequences as `env.step` would, and leaves no trace."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import (
    MODES,
    Yard,
    assert_close,
    assert_same_bits,
    deterministic,
    leaves,
    make,
    no_host_sync,
    play,
    random_actions,
)
from relay import draw_actions
from simstate.vector.results import map_tensors, without_masks
from simstate_envs import Humanoid

PUSH = "simstate/PushCube-v0"
CALLS = 3  # on a GPU: one that runs, one that captures and one that replays


class Slider(ss.Task):
    """A ball in no gravity, whose speed is the action. Every step costs, and x > 1 ends it."""

    timestep, episode_length = 0.1, 100
    action_space = gym.spaces.Box(-np.inf, np.inf, (3,))

    def build(self, builder):
        builder.option.gravity = (0, 0, 0)
        self.ball = builder.add_sphere("ball", 0.1)
        builder.enable("mass", self.ball)
        self.ends = builder.add_field("ends", dtype=int, persistent=True)

    def act(self, action):
        self.ball.set_linear_velocity(action)

    def evaluate(self):
        x = self.ball.pose.p[:, 0]
        return ss.Outcome(x - self.ball.mass - 5, terminated=x > 1)

    def end_episode(self):
        self.ends.set(self.ends.value + 1)

    def observe(self):
        return self.ball.pose.p


def speeds(horizon, *each):
    return torch.tensor([[x, 0.0, 0.0] for x in each]).repeat(horizon, 1, 1)


def rows_of(snapshot):
    return snapshot.data.rows


def assert_is_as_stepping(result, env, actions):
    """`env` is at the rollout's start, and resets in the next step."""
    counts = torch.ones(env.num_envs, dtype=torch.bool, device=env.device)
    total = np.zeros(env.num_envs, np.float32)
    for t in range(len(result.rewards)):
        obs, reward, terminated, truncated, info = env.step(
            map_tensors(lambda x, t=t: x[t], actions)
        )
        got = (result.observations, result.rewards, result.info)
        got = map_tensors(lambda x, t=t: x[t], got)
        assert torch.equal(result.valid[t], counts)
        assert_same_bits(got, (obs, reward, without_masks(info)), counts.cpu().numpy())
        assert not any(x[~counts].any() for x in leaves(got))
        total += np.where(counts.cpu(), reward.cpu(), 0)
        is_last = counts & (terminated | truncated | (t == len(result.rewards) - 1))
        last = (rows_of(result.snapshot), result.terminated)
        assert_same_bits(last, (rows_of(env.snapshot()), terminated), is_last.cpu().numpy())
        counts &= ~(terminated | truncated)
    assert_same_bits(result.returns, total)


@pytest.mark.parametrize("mode", MODES)
def test_a_rollout_has_the_bits_of_stepping_until_each_episode_ends(mode, physics):
    plant = make(Yard, 16, **physics)
    planner = make(Yard, 16, autoreset_mode=mode, **physics)
    for seed in range(CALLS):
        plant.reset(seed=seed)
        actions = random_actions(plant, 9).roll(seed, 0)
        result = planner.rollout(plant.snapshot(), actions, observe=True)
        assert_is_as_stepping(result, plant, actions)
        lengths = result.valid.sum(dim=0)
        assert lengths.min() < lengths.max() == 7 and 0 < result.terminated.sum() < 16


def test_several_agents_and_their_dict_of_actions(device):
    env = make("stored/Relay-v0", 4, device=device)
    for seed in range(CALLS):
        env.reset(seed=seed)
        steps = draw_actions(env, env.episode_length + 2)
        actions = torch.utils._pytree.tree_map(lambda *x: torch.stack(x), *steps)
        result = env.rollout(env.snapshot(), actions, observe=True)
        assert_is_as_stepping(result, env, actions)
        assert not result.valid[-1].any()


def test_the_chosen_sequence_is_what_the_plant_then_does(physics):
    count = 4096 if physics["device"] == "cuda" else 3
    plant, planner = make(PUSH, 1, **physics), make(PUSH, count, **physics)
    plant.reset(seed=3)
    actions = random_actions(planner, 5)
    for _ in range(CALLS):
        result = planner.rollout(plant.snapshot(), actions)
        best = int(result.returns.argmax())
        rewards = [step[1] for step in play(plant, actions[:, best, None])]
        assert_same_bits(torch.cat(rewards), result.rewards[:, best])
        assert_same_bits(rows_of(plant.snapshot()), rows_of(result.snapshot[best]))
        assert result.observations is None and len(result.returns.unique()) > count / 2


def test_steps_beyond_the_time_limit_do_not_count(device):
    plant, planner = make(Slider, 1, device=device), make(Slider, 2, device=device)
    plant.reset(seed=0)
    play(plant, speeds(97, 0))
    mass = float(plant.task.ball.mass)
    result = planner.rollout(plant.snapshot(), speeds(10, 0, 1))
    assert result.valid.sum(dim=0).tolist() == [3, 3] and not result.terminated.any()
    assert result.returns.tolist() == pytest.approx([-3 * (5 + mass), 0.6 - 3 * (5 + mass)])
    after = planner.rollout(result.snapshot, speeds(10, 0, 1))
    assert not after.valid.any() and not after.returns.any()
    assert_same_bits(rows_of(after.snapshot), rows_of(result.snapshot))


def test_two_rollouts_in_a_row_are_one_longer(device):
    env = make(Yard, 16, device=device)
    env.reset(seed=0)
    actions = random_actions(env, 6)
    whole = env.rollout(env.snapshot(), actions)
    first = env.rollout(env.snapshot(), actions[:2])
    second = env.rollout(first.snapshot, actions[2:])
    assert_same_bits(torch.cat([first.rewards, second.rewards]), whole.rewards)
    assert_same_bits(rows_of(second.snapshot), rows_of(whole.snapshot))
    assert not second.valid[0].all()


@pytest.mark.parametrize(("bad", "fault"), [(np.nan, ss.Fault.ACTION), (-1e20, ss.Fault.STATE)])
def test_a_faulted_sequence_is_the_worst_however_it_is_scored(bad, fault, device):
    env = make(Slider, 3, device=device)
    env.reset(seed=0)
    actions = speeds(6, 0, 1, 6)
    actions[2:, 1:, 0] = bad  # by then the last has ended, so it goes unnoticed
    with pytest.warns(RuntimeWarning, match=r"in env 1 \(episode 0\), which"):
        results = [env.rollout(env.snapshot(), actions) for _ in range(CALLS)]
        later = env.rollout(results[0].snapshot, speeds(2, 0, 0, 0))
        env.close()
    assert later.returns.isneginf().tolist() == later.terminated.tolist() == [False, True, False]
    for result in results:
        assert result.valid.sum(dim=0).tolist() == [6, 3, 2]
        assert result.info["fault"].sum(dim=0).tolist() == [0, fault, 0]
        discounted = (result.rewards * result.valid).cpu().T @ 0.9 ** torch.arange(6.0)
        for scores in (result.returns, result.rewards.sum(dim=0), discounted):
            assert scores[1] == -np.inf and scores[::2].isfinite().all() and (scores < 0).all()


def test_the_env_is_as_it_was_and_a_recorder_sees_nothing(tmp_path, device):
    twin = make("tests/Yard-v0", 4, device=device, stagger=True)
    env = ss.Recorder(make("tests/Yard-v0", 4, device=device, stagger=True), tmp_path / "run")
    other = make("tests/Yard-v0", 4, device=device, on_fault="ignore")
    other.reset(seed=9)
    other.task.bonus.set(100.0)
    for each in (env, twin):
        each.reset(seed=0)
    actions = random_actions(twin, 10)
    for action in actions:
        result = env.rollout(other.snapshot(), actions[:3])
        assert_same_bits(env.step(action), twin.step(action))
        assert_same_bits(rows_of(env.snapshot()), rows_of(twin.snapshot()))
    assert (result.rewards[0] > 90).all()
    env.close()
    episodes = ss.Recording(tmp_path / "run").episodes
    assert all(len(x.observations()["state"]) == x.length + 1 for x in episodes)
    assert max(x.rewards.max() for x in episodes) < 10


def test_the_motion_alone_meets_each_envs_own_physics_at_every_call(device):
    class Finer(Slider):
        timestep, substeps = 0.05, 2

    plant = make(Slider, 1, device=device)
    planner = make(Finer, 3, device=device, episode_length=5, on_fault="ignore")
    plant.reset(seed=0)
    play(plant, speeds(50, 0.1))
    with pytest.raises(gym.error.ResetNeeded, match=r"before rollout\(only='motion'\)"):
        planner.rollout(plant.snapshot(), speeds(4, 0, 0, 0), only="motion")
    planner.reset(seed=0)
    planner.task.ball.set_mass([1, 2, 3])
    with pytest.raises(ValueError, match="Slider"):
        planner.rollout(plant.snapshot(), speeds(4, 0, 0, 0))
    planner.rollout(plant.snapshot(), speeds(4, np.nan, np.nan, 20), only="motion")
    for _ in range(CALLS):
        result = planner.rollout(plant.snapshot(), speeds(4, 0, 0, 0), only="motion")
        assert result.returns.tolist() == pytest.approx([-22, -26, -30], abs=1e-4)
    assert not planner.task.ends.value.any()
    obs = planner.restore(plant.snapshot(), only="motion", env_ids=[1])
    assert obs[:, 0].tolist() == pytest.approx([0, 0.5, 0], abs=1e-5)


def test_an_agents_own_reward_shows_a_fault_too():
    env = make("stored/Relay-v0", 2, device="cpu", on_fault="ignore")
    env.reset(seed=0)
    actions = torch.utils._pytree.tree_map(lambda *x: torch.stack(x), *draw_actions(env, 2))
    next(x for x in leaves(actions) if x.is_floating_point())[0, 1] = np.nan
    for results in env.rollout(env.snapshot(), actions).info["agents"].values():
        assert results["reward"].sum(dim=0).isneginf().tolist() == [False, True]


@pytest.mark.parametrize("mode", ["pd_ee_target_delta_pose", "pd_joint_target_delta_pos"])
def test_the_motion_holds_a_controllers_last_target(mode, device):
    plant, planner = (make(PUSH, n, device=device, control_mode=mode) for n in (1, 2))
    for seed, each in enumerate((plant, planner)):
        each.reset(seed=seed)
    actions = random_actions(plant, 10)
    play(plant, actions[:5])
    planner.restore(plant.snapshot(), only="motion")
    for action in actions[5:]:
        plant.step(action)
        planner.step(action.expand(2, -1))
    assert_same_bits(planner.scene.qpos, plant.scene.qpos.expand(2, -1))


def test_the_episode_holds_all_but_the_physics(device):
    class Other(Humanoid):
        def reset(self):
            super().reset()
            self.scene.set_gravity(self.gravities)

        def build(self, builder):
            super().build(builder)
            builder.enable("gravity")
            self.gravities = torch.tensor([[0, 0, -9.81], [0, 0, -5]], device=self.device)

    options = {"device": device, "episode_length": 16}
    plant, planner = make(Humanoid, 1, **options), make(Other, 2, **options)
    plant.reset(seed=3)
    planner.reset(seed=[3, 3])  # for the plant's masses
    actions = 0.2 * random_actions(plant, 20)
    play(plant, actions[:10])
    planner.task.command.set(0 * planner.task.command.value)
    both = actions[10:].expand(-1, 2, -1)
    result = planner.rollout(plant.snapshot(), both, only="episode", observe=True)
    expected = plant.rollout(plant.snapshot(), actions[10:], observe=True)
    assert result.valid.sum(dim=0).tolist() == [6, 6]
    assert_close(result.rewards[:, :1], expected.rewards, atol=0.02)  # but for the delays' memory
    assert (result.rewards[:6, 1] - expected.rewards[:6, 0]).abs().max() > 0.02
    first = planner.restore(plant.snapshot(), only="episode")
    assert_same_bits(first["proprioception"][1], plant.task.observe()["proprioception"][0])


def test_a_field_of_another_shape_is_named():
    class Wider(Slider):
        def build(self, builder):
            self.ball = builder.add_sphere("ball", 0.1)
            self.ends = builder.add_field("ends", 2, dtype=int)

    plant, planner = make(Slider, 1, device="cpu"), make(Wider, 1, device="cpu")
    for each in (plant, planner):
        each.reset(seed=0)
    with pytest.raises(ValueError, match=r"field 'ends' is int64 of shape \(\), and this"):
        planner.restore(plant.snapshot(), only="episode")


def test_clones_share_the_snapshots_draws_or_have_their_own(device):
    env = make(Yard, 4, device=device, ending=0)
    env.reset(seed=0)
    actions = torch.zeros(3, 4, 4)
    for rng, count in (("snapshot", 1), ("own", 4)):
        result = env.rollout(env.snapshot()[2], actions, observe=True, rng=rng)
        assert len(result.observations["state"][-1].unique(dim=0)) == count


def test_only_an_observing_rollout_observes(monkeypatch):
    calls = []
    monkeypatch.setattr(Slider, "observe", lambda self: calls.append(1) or self.ball.pose.p)
    env = make(Slider, 1, device="cpu")
    env.reset(seed=0)
    for observe, count in ((False, 0), (True, 4)):
        calls.clear()
        env.rollout(env.snapshot(), speeds(4, 1), observe=observe)
        assert len(calls) == count


def test_results_outlive_later_calls_in_any_mode_and_horizon(device):
    env = make(Yard, 8, device=device)
    env.reset(seed=0)
    start, actions = env.snapshot(), random_actions(env, 7)
    with torch.inference_mode():
        results = [env.rollout(start, actions[:3]) for _ in range(CALLS)]
    with deterministic():
        results += [env.rollout(start, actions[:3].clone().requires_grad_()) for _ in range(CALLS)]
    results += [env.rollout(start, actions[:n]) for n in (4, 5, 6, 7, 3)]
    env.rollout(start, -actions[:3])
    for result in results:
        assert_same_bits(result.rewards[:3], results[0].rewards)
        assert not result.returns.requires_grad


def test_numpy_goes_in_and_comes_out():
    env = make("tests/Yard-v0", 2, device="cpu", output="numpy")
    env.reset(seed=0)
    result = env.rollout(env.snapshot(), np.zeros((3, 2, 4)), observe=True)
    arrays = (result.rewards, result.valid, result.returns, result.info, result.observations)
    assert all(isinstance(x, np.ndarray) for x in leaves(arrays)) and len(result.snapshot) == 2


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"actions": torch.zeros(3, 3)}, ValueError, r"shape \(horizon, 3, 3\).* got \(3, 3\)"),
        ({"actions": torch.zeros(3, 5, 3)}, ValueError, r"\(horizon, 3, 3\).* got \(3, 5, 3\)"),
        ({"actions": torch.zeros(0, 3, 3)}, ValueError, "at least one step"),
        ({"actions": 1.0}, ValueError, r"got \(\)"),
        ({"actions": {"a": torch.zeros(2, 3, 3)}}, TypeError, "action"),
        ({"snapshot": slice(2)}, ValueError, "A snapshot has a row per env"),
        ({"snapshot": "start.safetensors"}, TypeError, "rollout takes a simstate.Snapshot"),
        ({"only": "poses"}, ValueError, "only must be"),
        ({"rng": "new"}, ValueError, "rng must be"),
        ({"observe": "no"}, TypeError, "observe"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(change, error, words):
    env = make(Slider, 3, device="cpu")
    env.reset(seed=0)
    start = env.snapshot()
    env.step(speeds(1, 1, 2, 3)[0])
    before = env.snapshot()
    arguments = {"snapshot": start, "actions": speeds(2, 0, 0, 0)} | change
    if isinstance(arguments["snapshot"], slice):
        arguments["snapshot"] = start[arguments["snapshot"]]
    with pytest.raises(error, match=words):
        env.rollout(**arguments)
    assert_same_bits(rows_of(env.snapshot()), rows_of(before))


def test_a_dicts_horizons_must_agree():
    env = make("stored/Relay-v0", 2, device="cpu")
    env.reset(seed=0)
    actions = torch.utils._pytree.tree_map(lambda *x: torch.stack(x), *draw_actions(env, 3))
    last = list(actions)[-1]
    actions[last] = map_tensors(lambda x: x[:2], actions[last])
    with pytest.raises(ValueError, match=rf"\['{last}'\].* must have shape \(3, 2"):
        env.rollout(env.snapshot(), actions)


@pytest.mark.cuda
@pytest.mark.parametrize("compiles", [False, True])
def test_it_is_one_graph_that_never_waits_and_ignores_its_batch(compiles):
    env, alone = (make(PUSH, n, device="cuda", compile=compiles) for n in (4096, 1))
    env.reset(seed=0)
    start, actions = env.snapshot(), random_actions(env, 25).contiguous()
    results = [env.rollout(start, actions) for _ in range(2)]
    with no_host_sync(), torch.profiler.profile() as profile:
        results.append(env.rollout(start, actions))
    assert [x.name for x in profile.events()].count("cudaGraphLaunch") == 1
    single = alone.rollout(start[1234], actions[:, 1234:1235])
    for result in results:
        assert_same_bits(result.returns, results[0].returns)
        assert_same_bits(result.rewards[:, 1234], single.rewards[:, 0])
        assert_same_bits(result.returns[1234], single.returns[0])
