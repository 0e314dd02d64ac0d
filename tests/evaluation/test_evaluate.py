"""`evaluate` gives each episode's own numbers, whatever the batch."""

import random
import warnings
from functools import partial

import av
import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import relay
import simstate as ss
from helpers import MODES, assert_same_bits, bits, play, random_actions, shrink_pictures
from simstate.wrappers import NormalizeObservation, RecordEpisodeStatistics
from simstate_envs import Cartpole

ANT, CARTPOLE, COUNTER = "simstate/Ant-v0", "simstate/Cartpole-v0", "tests/Counter-v0"
evaluate = partial(ss.evaluate, progress=False)
on_cpu = partial(evaluate, device="cpu")
pytestmark = pytest.mark.usefixtures("learner")


class Counter(Cartpole):
    """Each episode lasts 1 to 6 steps, and earns its actions and all that it might inherit."""

    episode_length = 5

    def build(self, builder):
        super().build(builder)
        self.action = builder.add_field("action")
        self.level = builder.add_field("level", dtype=int, persistent=True)
        self.clock = builder.add_parameter("clock", 0.0)

    def act(self, action):
        self.action.set(action[:, 0])
        self.clock.set(self.clock.value + 1)

    def evaluate(self):
        ended = self.episode_step >= self.rng.integers("end", 1, 7, per="episode")
        reward = self.action.value + 10 * self.level.value + self.clock.value
        info = {"success": ended, "arm": {"time": self.episode_step.float()}}
        return ss.Outcome(reward, ended, info=info)

    def end_episode(self):
        self.level.set(self.level.value + 1)

    def observe(self):
        return {"luck": self.rng.uniform("luck", shape=1), "inner": {"step": self.episode_step}}


class Endless(Counter):
    episode_length = None


ss.register(COUNTER, Counter, stagger=True)
ss.register("tests/Endless-v0", Endless)


def luck(observation):
    return observation["luck"]


def mlp(inputs, outputs, device="cpu"):
    torch.manual_seed(0)
    layers = [nn.Linear(inputs, 250), nn.ELU(), nn.Linear(250, 67), nn.Sigmoid()]
    return nn.Sequential(*layers, nn.Linear(67, outputs)).to(device)


def ends(count, seed=0):
    """The step at which each of Counter's first episodes terminates."""
    return ss.Random(seed, count, device="cpu").integers("end", 1, 7, per="episode")


def plain_returns(task, policy, count, seed, **options):
    """What a user would write: the first episode of each env of one batch."""
    env = gym.make_vec(task, count, **options)
    observation, _ = env.reset(seed=seed)
    returns = torch.zeros(count, device=env.device)
    running = torch.ones(count, dtype=torch.bool, device=env.device)
    while running.any():
        with torch.no_grad():
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
        returns += reward * running
        running &= ~(terminated | truncated)
    env.close()
    return returns.cpu()


def assert_same_in_any_batch(task, policy, episodes, sizes, **options):
    first, *others = (evaluate(task, policy, episodes, num_envs=n, **options) for n in sizes)
    for other in others:
        assert_same_bits(other.episodes, first.episodes)
    assert len(first.episodes["return"].unique()) > episodes // 2
    return first.episodes


def test_returns_are_a_plain_loops_in_any_batch_and_follow_the_seed():
    policy, options = mlp(27, 8), {"device": "cpu", "episode_length": 5}
    returns = assert_same_in_any_batch(ANT, policy, 100, (1, 23, 64), **options)["return"]
    assert_same_bits(returns[:64], plain_returns(ANT, policy, 64, 0, **options))
    assert_same_bits(returns[64:], plain_returns(ANT, policy, 64, 0, env_offset=64, **options)[:36])
    other = evaluate(ANT, policy, 10, seed=1, **options).episodes["return"]
    assert (bits(other) != bits(returns[:10])).all()


@pytest.mark.cuda
def test_returns_are_the_same_in_1_64_and_4096_envs():
    policy, options = mlp(27, 8, "cuda"), {"device": "cuda", "episode_length": 40}
    episodes = assert_same_in_any_batch(ANT, policy, 4096, (4096, 64), **options)
    alone = evaluate(ANT, policy, 100, num_envs=1, env_offset=974, **options)  # in two blocks
    assert_same_bits(alone.episodes, episodes, ..., slice(974, 1074))
    assert_same_bits(episodes["return"][:1024], plain_returns(ANT, policy, 1024, 0, **options))


@pytest.mark.cuda
def test_few_steps_wait_for_the_gpu():
    env = gym.make_vec(CARTPOLE, 2048, device="cuda")
    gains = torch.tensor([0.1, 3.0, 0.2, 0.6], device="cuda")
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            report = evaluate(env, lambda x: (x * gains).sum(dim=1, keepdim=True), 2048)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert report.episodes["length"].max() == 500 and 0 < len(waits) < 100


def test_an_action_that_depends_on_its_row_and_its_batch_size_is_the_same_in_any_batch():
    def policy(observation):
        rows = torch.arange(len(observation["luck"]))[:, None]
        return observation["luck"] + rows + len(rows) / 7

    options = {"device": "cpu", "policy_batch": 8}
    episodes = assert_same_in_any_batch(COUNTER, policy, 21, (1, 5, 8, 13, 21), **options)
    for i in (0, 7, 8, 20):
        alone = evaluate(COUNTER, policy, 1, env_offset=i, **options)
        assert_same_bits(alone.episodes, episodes, 0, i)


@pytest.mark.parametrize("mode", MODES)
def test_each_episode_counts_once_to_its_end_and_inherits_nothing(device, mode):
    ones = np.ones((4, 1))
    options = {"device": device, "autoreset_mode": mode, "policy_batch": 4}
    report = evaluate(COUNTER, lambda _: ones, 23, seed=2, num_envs=6, **options)
    length = ends(23, seed=2).clamp(max=5)
    expected = {
        "return": (length + length * (length + 1) / 2).float(),
        "length": length,
        "terminated": ends(23, seed=2) <= 5,
        "fault": torch.zeros(23, dtype=torch.bool),
        "success": ends(23, seed=2) <= 5,
        "arm/time": (length + 1) / 2,
    }
    assert list(report.episodes) == list(expected) and 0 < report.means["success"] < 1
    assert_same_bits(report.episodes, expected)


def test_a_policys_draws_follow_the_seed_and_leave_the_callers_alone(device):
    def policy(observation):
        x = observation["luck"]
        return torch.randn_like(x) + x.new_tensor(np.random.rand(len(x), 1)) + random.random()

    def draws():
        return torch.rand(1, device=device).item(), np.random.rand(), random.random()

    ss.seed_everything(1, deterministic=False)
    expected = draws()
    ss.seed_everything(1, deterministic=False)
    options = {"device": device, "policy_batch": 4, "episode_length": 1}
    returns = assert_same_in_any_batch(COUNTER, policy, 12, (1, 5, 12), **options)["return"]
    assert draws() == expected and len(returns.unique()) == 12
    assert (evaluate(COUNTER, policy, 12, seed=1, **options).episodes["return"] != returns).all()


def test_each_step_has_new_draws():
    drawn = {}

    def policy(observation):
        drawn[int(observation["inner"]["step"][0])] = torch.rand(()).item()
        return observation["luck"]

    on_cpu(COUNTER, policy, 1, env_offset=int(ends(20).argmax()))
    assert len(set(drawn.values())) >= 4


class Remembering:
    def __init__(self):
        self.reset()

    def reset(self):
        self.total = 0

    def __call__(self, observation):
        self.total = self.total + observation["luck"]
        return self.total


def test_a_policy_with_memory_starts_each_episode_anew():
    options = {"device": "cpu", "policy_batch": 4}
    returns = assert_same_in_any_batch(COUNTER, Remembering(), 11, (1, 3, 11), **options)["return"]
    plain = plain_returns(COUNTER, Remembering(), 11, 0, device="cpu", stagger=False)
    assert_same_bits(returns, plain)
    wide = gym.make_vec(COUNTER, 9, device="cpu", stagger=False)
    assert_same_bits(evaluate(wide, Remembering(), 11, policy_batch=4).episodes["return"], plain)


def test_a_recurrent_model_of_rsl_rl_gets_its_groups_and_its_reset():
    from rsl_rl.models import RNNModel
    from tensordict import TensorDict

    def groups(x):
        return TensorDict({"policy": x}, batch_size=[len(x)])

    torch.manual_seed(0)
    sizes = {"hidden_dims": [8], "rnn_hidden_dim": 8}
    model = RNNModel(groups(torch.zeros(1, 27)), {"actor": ["policy"]}, "actor", 8, **sizes)
    options = {"device": "cpu", "episode_length": 4}
    plain = plain_returns(ANT, lambda x: model(groups(x)), 6, 0, **options)
    episodes = assert_same_in_any_batch(ANT, model, 8, (1, 8), policy_batch=6, **options)
    assert_same_bits(episodes["return"][:6], plain)


class Watched(Cartpole):
    episode_length = 4

    def build(self, builder):
        super().build(builder)
        self.eye = builder.add_camera("eye", size=(16, 16), position=(0, -2, 1), target=(0, 0, 1))

    def reset(self):
        self.cartpole.set_qpos(self.rng.uniform("qpos", [-1, -0.1], [1, 0.1]))

    def evaluate(self):
        return ss.Outcome(self.cartpole.qvel[:, 0])

    def observe(self):
        return {"rgb": self.eye.rgb}


ss.register("tests/WatchedCartpole-v0", Watched)


def test_a_policy_from_pixels(device):
    torch.manual_seed(0)
    cnn = nn.Sequential(nn.Conv2d(3, 5, 3), nn.ELU(), nn.Flatten(), nn.Linear(980, 1)).to(device)

    def policy(observation):
        return cnn(observation["rgb"].permute(0, 3, 1, 2) / 255)

    task = "tests/WatchedCartpole-v0"
    episodes = assert_same_in_any_batch(task, policy, 7, (1, 7), policy_batch=5, device=device)
    assert_same_bits(episodes["return"][:5], plain_returns(task, policy, 5, 0, device=device))


def test_a_module_is_evaluated_in_eval_mode_and_left_as_it_was():
    policy = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout().eval(), nn.Linear(4, 1))
    on_cpu(CARTPOLE, policy, 2, episode_length=2)
    assert [x.training for x in policy] == [True, False, True]
    assert policy[0].num_batches_tracked == 0


def test_a_policy_may_change_its_input_and_use_one_buffer():
    buffer = torch.zeros(2, 1)

    def policy(observation):
        buffer.copy_(observation["luck"])
        observation["luck"].zero_()
        return buffer

    expected = on_cpu(COUNTER, luck, 7).episodes
    assert_same_bits(on_cpu(COUNTER, policy, 7, policy_batch=2).episodes, expected)


def test_several_agents_with_nested_actions():
    def policy(observation):
        ann, bob, cyd = (observation[name] for name in relay.RUNNERS)
        last = {"quit": (cyd[:, 0] > 0.7).long(), "stride": 0.3 + cyd / 7}
        return {"cyd": last, "ann": 0.1 + ann / 3, "bob": 0.2 + bob.sigmoid() / 9}

    task, options = "stored/Relay-v0", {"device": "cpu", "policy_batch": 9}
    returns = assert_same_in_any_batch(task, policy, 12, (1, 5, 12), **options)["return"]
    assert_same_bits(returns[:9], plain_returns(task, policy, 9, 0, device="cpu"))
    with pytest.raises(TypeError, match=r"action\['cyd'\] must be a dict with the keys \['quit"):
        on_cpu(task, lambda x: dict.fromkeys(relay.RUNNERS, x["ann"]))


def test_options_have_a_row_for_each_episode_or_one_for_all():
    def returns(episode, count=7, **more):
        return on_cpu(COUNTER, luck, count, options={"episode": episode}, **more).episodes["return"]

    numbers = [3, 0, 3, 5, 0, 5, 3]
    each = {number: returns(number) for number in set(numbers)}
    assert (each[0] != each[3]).all()
    expected = torch.stack([each[number][i] for i, number in enumerate(numbers)])
    assert_same_bits(returns(numbers, num_envs=3), expected)
    assert_same_bits(returns(numbers[3:4], 1, env_offset=3), expected[3:4])
    with pytest.raises(ValueError, match=r"'episode' must be one number or have shape \(7,\)"):
        returns(numbers[:3], num_envs=3)  # which reset itself would take


def test_each_episode_starts_with_its_own_goal(device):
    def returns(goal, **more):
        options = {"goal": goal, "cube_pose": ss.Pose([0, 0, 0.025])}
        more |= {"options": options, "episode_length": 2, "device": device, "progress": False}
        report = ss.evaluate("simstate/PushCube-v0", lambda x: 0 * x[:, :7], 3, **more)
        return report.episodes["return"]

    goals = torch.tensor([[x, 0, 0.025] for x in (0.3, 0.1, 0.2)])
    each = returns(goals, num_envs=2)
    assert each.argsort().tolist() == [0, 2, 1]
    assert_same_bits(each, torch.stack([returns(goal)[i] for i, goal in enumerate(goals)]))
    goals[2, 0] = torch.nan
    with pytest.raises(ValueError, match="'goal' must be finite.* episode 2 has"):
        returns(goals, num_envs=1)


def failing_in_step_2(observation):
    fails = (observation["inner"]["step"][:, None] == 1) & (observation["luck"] < 0.5)
    return torch.where(fails, torch.nan, observation["luck"])


def test_a_faulted_episode_counts_and_is_named(device):
    with pytest.warns(RuntimeWarning, match="Fault.ACTION at env_offset") as said:
        options = {"device": device, "policy_batch": 4}
        episodes = assert_same_in_any_batch(COUNTER, failing_in_step_2, 12, (1, 12), **options)
    faulted = episodes["fault"].nonzero()[:, 0].tolist()
    assert 0 < len(faulted) < 12 and (episodes["length"][faulted] == 2).all()
    assert not episodes["success"][faulted].any() and episodes["return"].isfinite().all()
    named = f"{len(faulted)} of 12 episodes, .* env_offset {faulted[0]}"
    said = [each for each in said if each.category is RuntimeWarning]
    assert len(said) == 2 and said[0].filename == __file__
    with pytest.raises(RuntimeError, match=named):
        evaluate(COUNTER, failing_in_step_2, 12, on_fault="raise", **options)
    with warnings.catch_warnings(action="error"):
        report = evaluate(COUNTER, failing_in_step_2, 12, on_fault="ignore", **options)
    assert str(said[0].message) in str(report)


def test_a_fault_after_an_episodes_end_is_not_reported():
    env = gym.make_vec(COUNTER, 12, device="cpu", stagger=False, on_fault="raise")

    def policy(_):
        return torch.where(env.episode > 0, torch.nan, 0.0)[:, None]

    report = evaluate(env, policy, 12, policy_batch=12)
    assert report.means["fault"] == 0 and env.episode.max() > 1
    with pytest.raises(RuntimeError, match="the action was not finite"):
        env.reset()
        env.step(torch.full((12, 1), torch.nan))
        env.close()


@pytest.mark.parametrize("engine", ["mujoco_warp"])
def test_episodes_that_overflowed_are_played_again(device, engine):
    options = {"device": device, "engine": engine, "episode_length": 12}
    env = gym.make_vec(ANT, 2, njmax=4, **options)
    report = evaluate(env, mlp(27, 8, device), 2)
    assert env.scene.overflows()["njmax"] and not report.notes
    assert_same_bits(report.episodes, evaluate(ANT, mlp(27, 8, device), 2, **options).episodes)


def test_episodes_without_a_time_limit_play_to_their_end_or_are_refused(monkeypatch):
    assert_same_bits(on_cpu("tests/Endless-v0", luck, 20).episodes["length"], ends(20))
    monkeypatch.setattr("simstate.evaluation.player.MOST_STEPS", 5)
    first = int((ends(20) == 6).nonzero()[0])
    with pytest.raises(RuntimeError, match=f"not ended after 5 steps: {first}.*episode_length"):
        on_cpu("tests/Endless-v0", luck, 20)


def test_an_episode_is_filmed_alone(tmp_path, monkeypatch):
    shrink_pictures(monkeypatch)
    i = int((ends(20) == 3).nonzero()[0])
    on_cpu(COUNTER, luck, 1, env_offset=i, video=tmp_path / "a.mp4")
    with av.open(tmp_path / "a.mp4") as video:
        assert len(list(video.decode(video=0))) == 3


def test_a_recorder_keeps_the_episode_that_was_scored(tmp_path):
    policy, options = mlp(27, 8), {"device": "cpu", "episode_length": 4}
    env = ss.Recorder(gym.make_vec(ANT, 1, env_offset=5, **options), tmp_path / "run")
    evaluate(env, policy, 1)
    env.close()
    (episode,) = ss.Recording(tmp_path / "run").episodes
    expected = evaluate(ANT, policy, 6, **options).episodes["return"][5]
    assert_same_bits(np.cumsum(episode.rewards, dtype=np.float32)[-1], expected)


def test_a_normaliser_that_still_learns_gets_a_warning():
    env = NormalizeObservation(gym.make_vec(CARTPOLE, 2, device="cpu", episode_length=2))
    with pytest.warns(RuntimeWarning, match="NormalizeObservation learns from the batch"):
        assert evaluate(env, mlp(4, 1), 2).notes
    env.update_running_mean = False
    assert not evaluate(env, mlp(4, 1), 2).notes


def test_a_weaker_guarantee_gets_a_warning():
    env = gym.make_vec(COUNTER, 1, device="cpu", stagger=False)
    env.scene.guarantee = ss.Guarantee.REPEATABLE  # a scene that has it would need compiling
    with pytest.warns(RuntimeWarning, match="the scene's guarantee is REPEATABLE"):
        evaluate(env, luck, 1)


def test_the_bar_counts_the_episodes(capsys):
    ss.evaluate(COUNTER, luck, 7, num_envs=3, device="cpu")
    assert "7/7" in capsys.readouterr().err.split("\r")[-1]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_error_or_ctrl_c_in_the_policy_leaves_all_in_order(error, monkeypatch):
    def policy(observation):
        if observation["inner"]["step"].max() == 2:
            raise error
        return observation["luck"]

    env, twin = (gym.make_vec(COUNTER, 4, device="cpu", stagger=False) for _ in range(2))
    state = torch.get_rng_state()
    with pytest.raises(error) as raised:
        evaluate(env, policy, 20)
    assert error is KeyboardInterrupt or "at step 2" in raised.value.__notes__[0]
    assert torch.equal(torch.get_rng_state(), state) and torch.is_grad_enabled()
    assert_same_bits(evaluate(env, luck, 9).episodes, evaluate(twin, luck, 9).episodes)
    assert_same_bits(
        env.reset(seed=0)[0]["luck"],
        gym.make_vec(COUNTER, 4, device="cpu").reset(seed=0)[0]["luck"],
    )

    made, make = [], gym.make_vec
    monkeypatch.setattr(gym, "make_vec", lambda *a, **k: made.append(make(*a, **k)) or made[0])
    with pytest.raises(error):
        on_cpu(COUNTER, policy, 20)
    assert made[0].closed


OWN = torch.Generator()


@pytest.mark.parametrize("num_envs", [1, 5])
@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Remembering().__call__, r"give it a method reset\(\)"),
        (lambda x: torch.rand(64, 1, generator=OWN), "global generator"),
        (lambda x: x["luck"] - x["luck"].mean(), "depends on the observations of the others"),
        (lambda x: torch.distributions.Beta(x["luck"] + 1, 2).sample(), "draws by rejection"),
        (lambda x: torch.distributions.Gamma(x["luck"] + 1, 2).sample(), "draws by rejection"),
        (lambda x: x["luck"][:, 0], r"must have shape \(64, 1\), got \(64,\)"),
        (lambda x: torch.zeros(5, 1), "policy_batch=64 whatever num_envs is"),
        (lambda x: None, "the policy returned None, and the action must be a tensor"),
        (lambda x: (x["luck"], None), "the policy returned a tuple, .* must return only actions"),
    ],
)
def test_a_policy_that_cannot_be_evaluated_is_refused(policy, message, num_envs):
    with pytest.raises((ValueError, TypeError), match=message):
        on_cpu(COUNTER, policy, 5, num_envs=num_envs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"episodes": 0}, "episodes must be at least 1"),
        ({"episodes": 2, "env_offset": 2**32 - 1, "num_envs": 1}, "episodes must be below 2"),
        ({"num_envs": 0}, "num_envs must be at least 1"),
        ({"policy_batch": 2.0}, "policy_batch must be an int"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"policy": "runs/ant"}, "policy must be a function"),
        ({"task": "simstate/Ants-v0"}, "Did you mean simstate/Ant-v0"),
        ({"task": Counter}, "the id that a task is registered under"),
        ({"stagger": True}, "stagger=True cuts episodes short"),
        ({"output": "numpy"}, "leave out output='numpy'"),
        ({"options": {"reset_mask": [True]}}, "cannot have a reset_mask"),
        ({"options": {"gaol": 1}}, "no option 'gaol'"),
        ({"video": "a.avi"}, "must end in .mp4 or .gif"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        on_cpu(**{"task": COUNTER, "policy": luck, "episodes": 2} | arguments)


def test_an_env_that_is_given_keeps_its_options():
    env = gym.make_vec(COUNTER, 2, device="cpu")
    with pytest.raises(TypeError, match="cannot change episode_length, num_envs of an env"):
        evaluate(env, luck, num_envs=3, episode_length=2)
    with pytest.raises(ValueError, match="stagger=True"):
        evaluate(env, luck)


def test_a_given_env_goes_on_afterwards_as_if_nothing_had_happened(device):
    env, twin = (gym.make_vec("tests/Yard-v0", 3, device=device) for _ in range(2))
    env = RecordEpisodeStatistics(env)
    actions = random_actions(twin, 12)
    for each in (env, twin):
        each.reset(seed=123)
        play(each, actions[:3])
    report = ss.evaluate(env, lambda x: 0 * x["state"][:, :4], 7, policy_batch=4, progress=False)
    assert not [name for name in report.episodes if name.startswith("episode")]
    assert_same_bits([x[:4] for x in play(env, actions)], [x[:4] for x in play(twin, actions)])


def test_rows_that_would_not_be_the_envs_own_are_refused():
    env = gym.make_vec(COUNTER, 4, device="cpu", env_offset=2)
    with pytest.raises(ValueError, match="env_offset=2 is no multiple of policy_batch=4"):
        ss.evaluate(env, luck, 4, policy_batch=4)
