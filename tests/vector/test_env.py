"""Steps and resets of the vector env."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

import simstate as ss
from helpers import (
    MODES,
    Yard,
    assert_same_bits,
    leaves,
    make,
    random_actions,
    state_of,
)


class Counter(ss.Task):
    """No bodies: the observation is the episode, its step and the actions so far."""

    episode_length = 3
    action_space = gym.spaces.Box(-1, 1, (1,))

    def build(self, builder):
        self.total = builder.add_field("total")

    def act(self, action):
        self.total.set(self.total.value + action[:, 0])

    def evaluate(self):
        return ss.Outcome(reward=self.total.value, info={"step": self.episode_step})

    def observe(self):
        return torch.stack([self.episode, self.episode_step, self.total.value.long()], dim=1)


def only(env, *ids):
    return {"reset_mask": np.isin(np.arange(env.num_envs), ids)}


def play(env, steps):
    return [env.step(action) for action in random_actions(env, steps)]


def test_hooks_run_in_order():
    calls = []

    class Logged(Counter):
        substeps, episode_length = 2, 1

        def reset(self):
            calls.append("reset")

        def act(self, action):
            calls.append(f"act {int(self.episode_step)}")

        def before_substep(self, i):
            calls.append(f"before {i} {float(self.scene.time):.3f}")

        def after_substep(self, i):
            calls.append(f"after {i} {float(self.scene.time):.3f}")

        def evaluate(self):
            calls.append(f"evaluate {int(self.episode_step)}")
            return ss.Outcome()

        def observe(self):
            calls.append("observe")
            return super().observe()

    env = make(Logged, 1, device="cpu", autoreset_mode="SameStep")
    calls.clear()
    env.reset(seed=0)
    env.step([[0]])
    assert calls == [
        *("reset", "observe", "act 0", "before 0 0.000", "after 0 0.005"),
        *("before 1 0.005", "after 1 0.010", "evaluate 1", "observe", "reset", "observe"),
    ]


@pytest.mark.parametrize("mode", MODES)
def test_the_last_observation_return_and_length(setup, mode):
    env = make(Counter, 16, autoreset_mode=mode, stagger=True, **setup)
    env.reset(seed=0)
    returns, finished = np.zeros(16), [[] for _ in range(16)]
    for _ in range(11):
        observation, reward, terminated, truncated, info = env.step(torch.ones(16, 1))
        returns += reward.cpu().numpy()
        assert not terminated.any()
        if mode is AutoresetMode.SAME_STEP:
            assert_same_bits((info["_final_obs"], info["_final_info"]), (truncated, truncated))
            assert not observation[truncated, 1:].any()
            assert_same_bits(info["final_obs"][~truncated], observation[~truncated])
            assert_same_bits(info["final_info"]["step"], info["final_obs"][:, 1])
            observation = info["final_obs"]
        for i in truncated.nonzero()[:, 0].tolist():
            finished[i].append((*observation[i].tolist(), returns[i]))
            returns[i] = 0
        if mode is AutoresetMode.DISABLED:
            env.reset(options={"reset_mask": truncated})
    assert {episodes[0] for episodes in finished} == {(0, 1, 1, 1), (0, 2, 2, 3), (0, 3, 3, 6)}
    assert all(episodes[1:3] == [(1, 3, 3, 6), (2, 3, 3, 6)] for episodes in finished)


def test_an_env_that_awaits_its_reset_is_not_written_or_rewarded(setup):
    env = make(Yard, 2, episode_length=2, ending=0, **setup)
    env.reset(seed=0)
    observation, reward, terminated, truncated, info = play(env, 3)[-1]
    assert observation["counts"].tolist() == [[0, 2]] * 2  # the second count is persistent
    assert not any(leaf.any() for leaf in leaves((reward, terminated, truncated, info)))
    assert env.episode.tolist() == [1, 1] and not env.scene.time.any()


def test_a_finished_env_can_be_stepped_with_autoreset_disabled():
    env = make(Counter, 1, device="cpu", autoreset_mode="Disabled")
    env.reset()
    results = [env.step([[2.0]]) for _ in range(5)]  # beyond the action space, and not clipped
    assert [bool(result[3]) for result in results] == [False, False, True, True, True]
    assert results[-1][0].tolist() == [[0, 5, 10]]


def test_an_unlimited_episode():
    env = make(Counter, 1, device="cpu", episode_length=None)
    env.reset()
    assert not any(result[3] for result in play(env, 10))


@pytest.mark.grid
@pytest.mark.parametrize("mode", MODES)
def test_an_episode_after_others_equals_that_of_a_new_env(setup, mode):
    used, new = (make(Yard, 3, autoreset_mode=mode, **setup) for _ in range(2))
    used.reset(seed=1)
    play(used, 20)
    starts = [env.reset(seed=2) for env in (used, new)]
    assert_same_bits(*starts)
    assert_same_bits(play(used, 20), play(new, 20))
    assert_same_bits(state_of(used.scene), state_of(new.scene))


def test_a_neighbours_resets_change_nothing(setup):
    calm, busy = (make(Yard, 2, **setup) for _ in range(2))
    for env in (calm, busy):
        env.reset(seed=3)
    for step, action in enumerate(random_actions(calm, 25)):
        results = calm.step(action), busy.step(action)
        assert_same_bits(*results, rows=0)
        before = state_of(busy.scene)
        assert_same_bits(busy.reset(options=only(busy))[0], results[1][0])
        assert_same_bits(state_of(busy.scene), before)
        busy.reset(seed=step if step % 2 else None, options=only(busy, 1))
    assert not torch.equal(calm.scene.qpos[1], busy.scene.qpos[1])


def test_an_envs_kth_start_is_the_same_under_any_schedule(setup):
    starts = {}
    for num_envs in (1, 4, 64):
        env = make(Yard, num_envs, **setup)
        schedule = np.random.default_rng(num_envs)
        observation, _ = env.reset(seed=11)
        for action in random_actions(env, 12):
            for i in (env.episode_step == 0).nonzero()[:, 0].tolist():
                start = observation["state"][i]
                assert_same_bits(start, starts.setdefault((i, int(env.episode[i])), start))
            env.step(action)
            observation, _ = env.reset(options={"reset_mask": schedule.random(num_envs) < 0.5})
    assert len({start[0].item() for start in starts.values()}) == len(starts) > 200

    jumped, _ = env.reset(seed=11, options={"episode": [3] + [0] * 63})
    assert_same_bits(jumped["state"][:2], torch.stack([starts[0, 3], starts[1, 0]]))


def test_lists_of_seeds_and_masked_seeds(device):
    env = make(Yard, 3, device=device, env_offset=100)
    alone = make(Yard, 1, device=device).reset(seed=2**64 - 1)
    assert_same_bits(env.reset(seed=[1, 2, 2**64 - 1]), alone, rows=2, expected_rows=0)
    env.task.lifetime.set(5)
    env.reset(seed=[None, 7, 8], options=only(env, 0, 1))
    assert env.episode.tolist() == [1, 0, 0]
    assert env.task.rng.seed == (1, 7, 2**64 - 1)
    assert env.task.lifetime.value.tolist() == [5, 0, 5]


def test_an_unseeded_env_can_be_repeated():
    first, second = make(Yard, 2, device="cpu"), make(Yard, 2, device="cpu")
    start = first.reset()
    assert first.episode.tolist() == [0, 0] and first.task.rng.seed != second.task.rng.seed
    assert_same_bits(second.reset(seed=first.task.rng.seed), start)
    assert first.np_random_seed == first.task.rng.seed
    first.reset(seed=[5] * first.num_envs)
    assert first.task.rng.seed == (5,) * first.num_envs


def test_draws_are_keyed_by_hook_substep_and_per():
    drawn = {}

    class Draws(Counter):
        substeps = 2

        def note(self, hook):
            values = self.rng.uniform("a"), self.rng.uniform("b", per="episode")
            drawn[hook] = [float(value) for value in values]

        def reset(self):
            self.note("reset")

        def act(self, action):
            self.note("act")

        def before_substep(self, i):
            self.note(f"before {i}")

        def after_substep(self, i):
            self.note(f"after {i}")

        def evaluate(self):
            self.note("evaluate")
            return ss.Outcome()

        def observe(self):
            self.note("observe")
            return super().observe()

    env = make(Draws, 1, device="cpu", stagger=True, episode_length=1000)
    env.reset(seed=0)
    env.step([[0]])
    per_step, per_episode = zip(*drawn.values(), strict=True)
    assert len(set(per_episode)) == 1
    # A seed keeps its draws in every release. Never change these.
    pinned = [8366091, 5380922, 8221687, 9530091, 15383225, 7848448, 10769644, 14288353]
    assert [int(value * 2**24) for value in per_step] == pinned
    while not env.step([[0]])[3]:
        pass
    assert int(env.episode_step) == 174


@pytest.mark.parametrize("mode", MODES)
def test_nothing_returned_or_passed_is_changed_later(setup, mode):
    class Careless(Yard):
        def act(self, action):
            super().act(action.mul_(2))

        def observe(self):
            return self.scene.qpos  # the live buffer

    env = make(Careless, 3, autoreset_mode=mode, **setup)
    actions = random_actions(env, 10)
    options = {"reset_mask": torch.ones(3, dtype=torch.bool, device=env.device)}
    kept = [(leaf, leaf.clone()) for leaf in leaves((actions, options))]
    kept += [(leaf, leaf.clone()) for leaf in leaves(env.reset(seed=0, options=options))]
    for action in actions:
        kept += [(leaf, leaf.clone()) for leaf in leaves(env.step(action))]
    env.reset(seed=1)
    assert list(options) == ["reset_mask"]
    assert_same_bits(*zip(*kept, strict=True))


def test_a_link_read_in_a_hook_sees_the_hooks_writes(physics):
    class Probes(Yard):
        def evaluate(self):
            crane, heights = self.yard.crane, []
            for lift in (0.0, 0.5):
                crane.set_qpos([lift], joints="lift")
                heights.append(crane.links_map["carriage"].pose.p[:, 2])
            self.scene.qpos[:, 0].fill_(0.75)
            heights.append(crane.links_map["carriage"].pose.p[:, 2])
            return ss.Outcome(info={"heights": torch.stack(heights, dim=1)})

    env = make(Probes, 1, **physics)
    env.reset(seed=0)
    assert play(env, 1)[0][4]["heights"][0].tolist() == pytest.approx([0.8, 1.3, 1.55])


@pytest.mark.parametrize("mode", MODES)
def test_a_hooks_direct_writes_land_where_its_setters_would(physics, mode):
    class Setters(Yard):
        def reset(self):
            self.yard.crane.set_qvel([0.5], joints="lift")
            self.yard.box.set_linear_velocity([1, 1, 1])

        def act(self, action):
            self.yard.crane.set_ctrl(action[:, :2])

    class Direct(Setters):
        def reset(self):
            self.scene.qvel[:, 0].fill_(0.5)
            bodies = self.scene.rigid_body_state.view(self.num_envs, -1, 13)
            bodies[:, self.scene.body_names.index("box"), 7:10].fill_(1)

        def act(self, action):
            self.scene.ctrl[:, :2] = action[:, :2]

        def observe(self):
            self.scene.qpos.zero_()  # a copy
            return super().observe()

    results = []
    for task in (Setters, Direct):
        env = make(task, 4, autoreset_mode=mode, ending=0.3, **physics)
        results.append([env.reset(seed=0), play(env, 8), env.reset(options=only(env, 1))])
    assert_same_bits(*results)


def test_hooks_ignore_the_callers_autocast(device):
    class Multiplies(Counter):
        def observe(self):
            return self.total.value[:, None] @ self.total.value[None, :1]

    env = make(Multiplies, 1, device=device, graph=False)
    env.reset()
    with torch.autocast(device):
        assert env.step([[1 + 2**-11]])[0].item() == (1 + 2**-11) ** 2


def test_the_build_hook_can_set_the_timestep():
    class Fine(Counter):
        def build(self, builder):
            super().build(builder)
            self.timestep = 0.001

    assert make(Fine, 1, device="cpu").scene.timestep == 0.001


def test_a_parameter_and_an_outside_write_reach_the_next_step(setup):
    plain, changed = (make(Yard, 2, ending=0, **setup) for _ in range(2))
    for env in (plain, changed):
        env.reset(seed=0)
        play(env, 2)
    changed.task.bonus.set(100)
    changed.task.yard.crawler.set_pose(ss.Pose([0, 0, 9]), env_ids=1)
    (_, reward, *_), (observation, higher, *_) = play(plain, 1)[0], play(changed, 1)[0]
    assert_same_bits(higher, reward + 100)
    assert (observation["state"][:, 15] > 8).tolist() == [False, True]


def test_discrete_actions_and_constant_outcomes(device):
    class Switches(Counter):
        action_space = gym.spaces.MultiDiscrete([3, 2], start=[1, 0])

        def evaluate(self):
            return ss.Outcome(reward=1, truncated=self.total.value > 4)

    env = make(Switches, 2, device=device)
    env.reset()
    env.step([[3, 0], [1, 1]])
    observation, reward, _, truncated, _ = env.step(np.array([[2, 0], [1, 1]]))
    assert (observation[:, 2].tolist(), truncated.tolist()) == ([5, 2], [True, False])
    assert_same_bits(reward, torch.ones(2))
    with pytest.raises(TypeError, match="give integers"):
        env.step(torch.ones(2, 2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda env: env.step(torch.zeros(4)), ValueError, r"shape \(2, 4\), got \(4,\)"),
        (lambda env: env.step(torch.zeros(3, 4)), ValueError, r"got \(3, 4\)"),
        (lambda env: env.step(None), TypeError, "real numbers"),
        (lambda env: env.reset(seed=-1), ValueError, "seed must be at least 0"),
        (lambda env: env.reset(seed=[1, "2"]), TypeError, "seed must be an int"),
        (lambda env: env.reset(seed=[1]), ValueError, "one per env, 2, got 1"),
        (lambda env: env.reset(seed=1, options={"reset_mask": [1, 0]}), TypeError, "dtype bool"),
        (lambda env: env.reset(options={"reset_mask": [True]}), ValueError, r"shape \(2,\)"),
        (lambda env: env.reset(seed=1, options={"episode": -1}), ValueError, "at least 0"),
        (lambda env: env.reset(options={"env_idx": [0]}), ValueError, "no option 'env_idx'"),
        (lambda env: setattr(env.task, "ending", 1), AttributeError, "add_field.*add_parameter"),
        (lambda env: setattr(env, "episode_length", 1), AttributeError, "no setter"),
        (lambda env: env.task.rng.seek(step=1), RuntimeError, "moved by its env"),
    ],
)
def test_bad_input_leaves_the_env_as_it_was(device, call, error, message):
    env, twin = make(Yard, 2, device=device), make(Yard, 2, device=device)
    for each in (env, twin):
        each.reset(seed=0)
    with pytest.raises(error, match=message):
        call(env)
    assert_same_bits(play(env, 9), play(twin, 9))


def test_calls_out_of_order():
    env = make(Counter, 2, device="cpu")
    with pytest.raises(gym.error.ResetNeeded, match="before the first step"):
        play(env, 1)
    with pytest.raises(gym.error.ResetNeeded, match="every env"):
        env.reset(options=only(env, 0))
    env.reset()
    with pytest.raises(RuntimeError, match="inside scene.only"), env.scene.only([True, False]):
        play(env, 1)
    env.scene.close()
    with pytest.raises(gym.error.ClosedEnvironmentError):
        play(env, 1)
    env.close()
    with pytest.raises(gym.error.ClosedEnvironmentError):
        env.reset()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_envs": 0}, ValueError, "num_envs must be at least 1"),
        ({"autoreset_mode": "later"}, ValueError, "'NextStep', 'SameStep', 'Disabled'"),
        ({"episode_length": 0}, ValueError, "episode_length must be at least 1"),
        ({"episode_length": None, "stagger": True}, ValueError, "needs an episode_length"),
        ({"env_offset": -1}, ValueError, "env_offset"),
        ({"graph": True}, ValueError, "needs a CUDA device"),
        ({"max_episode_steps": 5}, ValueError, "pass episode_length"),
        ({"render_mode": "ansi"}, ValueError, "must be 'human', 'rgb_array', 'rgb_"),
        ({"speed": 2}, TypeError, "speed"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        gym.make("tests/Yard-v0", **{"num_envs": 2, "device": "cpu", **options})


def draw_twice(task):
    return task.rng.uniform("x") + task.rng.normal("x")


@pytest.mark.parametrize(
    ("override", "error", "message"),
    [
        ({"observe": lambda t: t.total.set(0)}, RuntimeError, r"observe\(\) wrote total"),
        ({"observe": lambda t: torch.zeros(3)}, ValueError, r"one row per env.*got \(3,\)"),
        ({"observe": lambda t: {"a": 1}}, TypeError, r"observation\['a'\] must be a tensor"),
        ({"reset": draw_twice}, ValueError, "'x' was drawn twice in one call of reset"),
        ({"reset": lambda t: t.rng.seek(step=1)}, RuntimeError, "moved by its env"),
        ({"act": lambda t, a: t.scene.step()}, RuntimeError, r"called scene.step\(\)"),
        ({"act": lambda t, a: setattr(t, "last", a)}, AttributeError, "add_field"),
        ({"act": ss.Task.act}, NotImplementedError, "must define act"),
        ({"build": lambda t, b: t.rng}, RuntimeError, "no rng until build"),
        ({"evaluate": lambda t: 1.0}, TypeError, "simstate.Outcome"),
        (
            {"evaluate": lambda t: ss.Outcome(torch.zeros(2, 1))},
            ValueError,
            r"\(2,\), got \(2, 1\)",
        ),
        ({"evaluate": lambda t: ss.Outcome(0, torch.zeros(2))}, TypeError, "dtype bool"),
        ({"evaluate": lambda t: ss.Outcome(info={"_x": t.episode})}, ValueError, "key '_x'"),
        ({"action_space": None}, TypeError, "action_space must be"),
        ({"substeps": 0}, ValueError, "substeps must be at least 1"),
    ],
)
def test_mistakes_in_a_task_are_named(device, override, error, message):
    with pytest.raises(error, match=message):
        env = make(type("Mistaken", (Counter,), override), 2, device=device)
        env.reset()
        play(env, 1)
