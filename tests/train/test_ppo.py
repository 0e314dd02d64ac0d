"""simstate's PPO against rsl-rl's own and against arithmetic, with and without its graphs."""

import copy
import warnings
from contextlib import redirect_stdout

import gymnasium as gym
import numpy as np
import pytest
import rsl_rl.algorithms
import torch
from rsl_rl.runners import OnPolicyRunner
from safetensors.numpy import load_file

import clock
import simstate as ss
from helpers import assert_same_bits, no_host_sync
from learning import CARTPOLE, clocks, flat, same_step
from simstate.cli.main import main
from simstate.rl import RslRlEnv
from simstate.train import PPO
from simstate.wrappers import NormalizeObservation
from simstate_envs import Cartpole

pytestmark = pytest.mark.usefixtures("learner")
STEPS = 6


def mirror(env, obs=None, actions=None):
    return (None if x is None else torch.cat([x, -x]) for x in (obs, actions))


def configuration(env, actor=(), critic=(), noise=(), **algorithm):
    network = {"class_name": "MLPModel", "hidden_dims": [8], "obs_normalization": True}
    noise = {"class_name": "GaussianDistribution", **dict(noise)}
    return {
        "num_steps_per_env": STEPS,
        "obs_groups": copy.deepcopy(env.obs_groups) | {"rnd_state": env.obs_groups["actor"]},
        "actor": {**network, "distribution_cfg": noise, **dict(actor)},
        "critic": {**network, **dict(critic)},
        "multi_gpu": None,
        "algorithm": {"class_name": "PPO", "num_learning_epochs": 2, **copy.deepcopy(algorithm)},
    }


def construct(env, kind=PPO, seed=0, **settings):
    ss.seed_everything(seed)
    with redirect_stdout(None):
        config = configuration(env, **settings)
        return kind.construct_algorithm(env.get_observations(), env, config, str(env.device))


def cartpoles(device, num_envs=16, task=CARTPOLE, **options):
    return RslRlEnv(same_step(task, num_envs, device, **options), seed=0)


def roll_out(ppo, env):
    obs = env.get_observations()
    with torch.inference_mode():
        for _ in range(STEPS):
            obs, reward, done, extras = env.step(ppo.act(obs))
            ppo.process_env_step(obs, reward, done, extras)
        ppo.compute_returns(obs)


def gradients(ppo):
    return torch.cat([x.grad.flatten() for x in ppo.optimizer.param_groups[0]["params"]])


RNN = {"class_name": "RNNModel", "rnn_hidden_dim": 4}
SYMMETRY = {"data_augmentation_func": mirror, "mirror_loss_coeff": 0.5, "use_mirror_loss": True}
RND = {"weight": 0.1, "num_outputs": 2, "predictor_hidden_dims": [4], "target_hidden_dims": [4]}
SETTINGS = {
    "defaults": {},
    "clipped": {"learning_rate": 0.01, "clip_param": 0.02, "max_grad_norm": 0.1},
    "rate falls": {"desired_kl": 1e-6, "value_loss_coef": 0.3, "entropy_coef": 0.1},
    "fixed": {"schedule": "fixed", "use_clipped_value_loss": False, "noise": {"std_type": "log"}},
    "per minibatch": {"normalize_advantage_per_mini_batch": True, "num_mini_batches": 5},
    **{name: {"optimizer": name} for name in ("adamw", "sgd", "rmsprop")},
    "heteroscedastic": {"noise": {"class_name": "HeteroscedasticGaussianDistribution"}},
    "beta": {"noise": {"class_name": "BetaDistribution"}},
    "mirror loss": {"symmetry_cfg": SYMMETRY},
    "mirrored data": {"symmetry_cfg": SYMMETRY | {"use_data_augmentation": True}},
    "curiosity": {"rnd_cfg": RND},
    "recurrent": {"actor": RNN | {"rnn_type": "gru"}, "critic": RNN},
}


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_one_batch_gives_the_losses_gradients_and_weights_of_rsl_rl(device, settings):
    """Three times over, so that on a GPU the update runs, is captured, and is replayed."""
    envs = [cartpoles(device) for _ in range(2)]
    theirs = construct(envs[0], rsl_rl.algorithms.PPO, **settings)
    ours = construct(envs[1], **settings)
    assert type(ours) is PPO and type(theirs) is rsl_rl.algorithms.PPO
    close = {"rtol": 2e-3, "atol": 2e-5}
    for seed in range(3):
        before, results = flat(ours.actor), []
        for ppo, env in ((theirs, envs[0]), (ours, envs[1])):
            torch.manual_seed(seed)
            ppo.collect(env) if ppo is ours else roll_out(ppo, env)
        for name in ("actions", "returns", "advantages"):
            mine, other = (getattr(ppo.storage, name) for ppo in (ours, theirs))
            torch.testing.assert_close(mine, other, rtol=2e-3, atol=1e-3)
            mine.copy_(other)
        for ppo in (theirs, ours):
            torch.manual_seed(seed)
            losses, statistics = ppo.update()
            saved = ppo.save()
            weights = [
                x
                for name, x in saved.items()
                if name.endswith(("or_state_dict", "c_state_dict", "rnd_state_dict"))
            ]
            results.append((losses, statistics, gradients(ppo), weights))
        torch.testing.assert_close(results[1], results[0], **close)
        assert (flat(ours.actor) - before).abs().max() > 1e-6
    assert ours.learning_rate == pytest.approx(theirs.learning_rate)
    options = [ppo.optimizer.state_dict()["param_groups"][0] for ppo in (ours, theirs)]
    assert options[0] | {"lr": 0} == options[1] | {"lr": 0}


class Failing(clock.Clock):
    """Env 1 fails at the second step of its second episode."""

    def evaluate(self):
        outcome = super().evaluate()
        fails = (self.ends > 50) & (self.episode == 1) & (self.episode_step == 2)
        return ss.Outcome(torch.where(fails, torch.nan, outcome.reward), outcome.terminated)


ss.register("tests/Failing-v0", Failing)


def count_steps(ppo):
    """Makes the critic's value 100, plus 10 for each step of the episode so far."""
    with torch.no_grad():
        first, last = (x for x in ppo.critic.modules() if isinstance(x, torch.nn.Linear))
        for x in ppo.critic.parameters():
            x.zero_()
        first.weight[0, 1], last.weight[0, 0], last.bias[0] = 1, 10, 100


def test_a_time_out_is_valued_by_its_final_observation(device):
    env = RslRlEnv(clocks(device), seed=0)
    ppo = construct(env, gamma=0.5, lam=0.75, critic={"obs_normalization": False})
    count_steps(ppo)
    known = clock.transitions(STEPS)
    values, following = (100 + 10 * known[name][..., 1] for name in ("before", "after"))
    errors = 2 * known["reward"] + 0.5 * following * ~known["terminated"] - values
    advantages = np.zeros((STEPS + 1, clock.NUM_ENVS))
    for t in reversed(range(STEPS)):
        goes_on = ~(known["terminated"] | known["timed_out"])[t]
        advantages[t] = errors[t] + 0.5 * 0.75 * goes_on * advantages[t + 1]
    for _ in range(3):  # every six steps are alike
        ppo.collect(env, reward_scale=2)
        np.testing.assert_allclose(ppo.storage.returns[..., 0].cpu(), advantages[:-1] + values)
    scaled = (advantages[:-1] - advantages[:-1].mean()) / advantages[:-1].std(ddof=1)
    np.testing.assert_allclose(ppo.storage.advantages[..., 0].cpu(), scaled, atol=1e-5)


def test_a_fixed_schedule_follows_the_rate_of_the_algorithm_or_of_its_optimiser(device):
    env = cartpoles(device)
    ppo = construct(env, schedule="fixed")
    for i, rate in enumerate([0.01, 0.0, 0.01, 0.0, 0.02, 0.0]):
        if i < 4:
            ppo.learning_rate = rate
        else:
            ppo.optimizer.param_groups[0]["lr"] = rate
        before = flat(ppo.actor)
        ppo.collect(env)
        assert ppo.update()[1]["Optimizer/learning_rate"] == rate
        assert torch.equal(flat(ppo.actor), before) == (rate == 0)


def test_the_rounding_of_tf32_does_not_pass_for_a_move_of_the_policy(device):
    env = cartpoles(device)
    ppo = construct(env, use_tf32=True, num_learning_epochs=1, num_mini_batches=1)
    for _ in range(3):
        ppo.collect(env)
        ppo.storage.distribution_params[0].add_(1e-3)  # as another batch size's kernel rounds
        assert ppo.update()[1]["Optimizer/learning_rate"] == 0.001


def test_a_fault_is_a_cut_off_and_is_reported(device):
    env = cartpoles(device, clock.NUM_ENVS, "tests/Failing-v0")
    ppo = construct(env, gamma=0.5, critic={"obs_normalization": False})
    count_steps(ppo)
    for _ in range(3):
        env.batch.restart(0)
        with warnings.catch_warnings(action="ignore"):
            ppo.collect(env)
        # It earns nothing, and then the value of its last good observation, after one step.
        assert ppo.storage.returns[4, 1].item() == 0.5 * 110
        assert ppo.storage.dones[:, 1, 0].tolist() == [0, 0, 1, 0, 1, 0]
    assert np.isfinite(list(ppo.update()[0].values())).all()
    env.batch.core.runner.reporter.forget()
    env.batch.core.runner.reporter.on_fault = "raise"
    env.batch.core.runner.reporter._muted.clear()
    env.batch.restart(0)
    with pytest.raises(RuntimeError, match=r"reward that is not finite in env 1 \(episode 1\)"):
        ppo.collect(env)
        ppo.update()
        env.close()


def train_with_changes(device, **settings):
    """Changes all that a user may between iterations, and returns all that it saw."""
    env = RslRlEnv(NormalizeObservation(same_step(CARTPOLE, 16, device, episode_length=9)), seed=0)
    ppo, seen = construct(env, **settings), []
    env.batch.listener = lambda done, episode: seen.extend(
        [done.flatten(), episode["return"].flatten()]
    )
    results, saved = [], None
    for i in range(16):
        ppo.entropy_coef, ppo.clip_param, ppo.value_loss_coef = 0.01 * i, 0.3 - 0.01 * i, 1 + i
        if i == 3:
            ppo.learning_rate = 0.004
            saved = copy.deepcopy(ppo.save())
            env.step(torch.ones(16, 1, device=device))
        elif i == 4:
            env.batch.restart(5)
        elif i == 6:
            ppo.gamma, ppo.max_grad_norm = 0.9, 0.5
        elif i in (0, 15):
            ppo.lam = np.float32(0.5 + 0.01 * i)
        elif i == 9:
            ppo.load(saved, None, strict=True)
        elif i == 12:
            ppo.schedule = "fixed"
        ppo.optimizer.param_groups[0]["lr"] *= 0.9
        ppo.collect(env, reward_scale=1.0 if i < 12 else 0.5)
        results.append((ppo.update(), flat(ppo.actor), flat(ppo.critic)))
    numbers = [x for (losses, more), *_ in results for x in (*losses.values(), *more.values())]
    weights = [x for _, *networks in results for x in networks]
    return (
        torch.tensor(numbers, dtype=torch.float64),
        weights,
        torch.cat(seen[::2]),
        torch.cat(seen[1::2]),
    )


@pytest.mark.parametrize("more", [{}, {"use_tf32": True}, {"use_mixed_precision": True}], ids=str)
def test_graphs_give_the_bits_of_plain_calls_whatever_changes_between_iterations(device, more):
    precision = torch.backends.cuda.matmul.fp32_precision
    captured = train_with_changes(device, **more)
    assert_same_bits(captured, train_with_changes(device, graph=False, **more))
    assert captured[0].isfinite().all() and captured[2].any()
    assert not torch.equal(captured[1][-1], train_with_changes(device, seed=1, **more)[1][-1])
    assert torch.backends.cuda.matmul.fp32_precision == precision


@pytest.mark.cuda
def test_an_iteration_replays_no_python_and_waits_once():
    env = cartpoles("cuda")
    ppo, calls = construct(env), []
    ppo.actor.register_forward_hook(lambda *_: calls.append(None))
    for _ in range(2):
        ppo.collect(env)
        ppo.update()
    calls.clear()
    ppo.entropy_coef = 0.5
    with no_host_sync():
        ppo.collect(env)
    with warnings.catch_warnings(record=True, action="always") as waits:
        torch.cuda.set_sync_debug_mode("warn")
        ppo.update()
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing CUDA operation" in str(x.message) for x in waits) == 1
    assert not calls


@pytest.mark.cuda
def test_code_that_waits_in_the_update_is_named():
    env = cartpoles("cuda")
    ppo = construct(env)
    ppo.critic.register_forward_hook(
        lambda _, __, x: x + 0 * x.sum().item() if x.requires_grad else x
    )
    with pytest.raises(RuntimeError, match=r"(?s)test_ppo.py:\d+, `.*'graph': False"):
        for _ in range(2):
            ppo.collect(env)
            ppo.update()


def test_a_recorder_keeps_the_rollouts_and_they_replay(device, tmp_path, capsys):
    recorder = ss.Recorder(same_step(CARTPOLE, 16, device, episode_length=9), tmp_path, [3])
    env = RslRlEnv(recorder, seed=0)
    ppo, actions = construct(env), []
    for _ in range(5):
        ppo.collect(env)
        actions.append(ppo.storage.actions[:, 3].clone())
        ppo.update()
    env.close()
    (chunk,) = map(load_file, tmp_path.glob("chunk-*"))
    assert_same_bits(chunk["steps/action"], torch.cat(actions))
    assert main(["replay", str(tmp_path), "--env=3", "--episode=2"]) == 0
    assert "\nmatched" in capsys.readouterr().out


def test_a_wrapper_that_counts_in_python_sees_every_step(device):
    class Counting(gym.vector.VectorWrapper):
        count = 0

        def step(self, actions):
            self.count += 1
            return super().step(actions)

    env = RslRlEnv(Counting(same_step(CARTPOLE, 4, device)), seed=0)
    ppo = construct(env)
    with warnings.catch_warnings(record=True, action="always") as said:
        for _ in range(4):
            ppo.collect(env)
    assert env.env.count == 4 * STEPS
    assert sum("the wrapper Counting may keep" in str(x.message) for x in said) == (
        device == "cuda"
    )


class Projected(Cartpole):
    """Its observation passes through a matrix product, which TF32 would round."""

    def build(self, builder):
        super().build(builder)
        self.matrix = torch.linspace(-1, 1, 64 * 64, device=self.device).view(64, 64)

    def observe(self):
        return super().observe().repeat(1, 16) @ self.matrix


ss.register("tests/Projected-v0", Projected)


@pytest.mark.cuda
def test_tf32_does_not_reach_the_task():
    env = cartpoles("cuda", 256, "tests/Projected-v0")
    ppo = construct(env, use_tf32=True)
    for _ in range(3):
        ppo.collect(env)
        assert_same_bits(env.get_observations()["policy"], env.env.task.observe())


def test_it_stands_in_rsl_rls_own_runner(device):
    def train(seed):
        env = cartpoles(device)
        ss.seed_everything(seed)
        config = configuration(env, class_name="simstate.train:PPO") | {"save_interval": 9}
        runner = OnPolicyRunner(env, config, device=device)
        assert type(runner.alg) is PPO
        runner.learn(4)
        return flat(runner.alg.actor)

    assert_same_bits(train(0), train(0))
    assert not torch.equal(train(0), train(1))
