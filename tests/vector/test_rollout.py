"""Steps as part of a larger graph, with the observers and faults drained afterwards."""

from functools import partial
from operator import methodcaller
from types import SimpleNamespace

import gymnasium as gym
import pytest
import torch
from safetensors.numpy import load_file

import simstate as ss
from helpers import MODES, Yard, assert_close, assert_same_bits, make, no_host_sync
from simstate.cli.main import main
from simstate.rl.batch import Batch
from simstate.vector.wrapping import NumpyOutput
from simstate.wrappers import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics

CARTPOLE = "simstate/Cartpole-v0"
cuda = pytest.mark.cuda


def closed_loop(env, steps):
    """A rollout in which each action follows from the observation before it."""
    width = env.single_action_space.shape[0]
    runs = []

    def rollout():
        runs.append(1)
        observation, results = env.task.observe(), []
        for _ in range(steps):
            state = observation["state"] if isinstance(observation, dict) else observation
            results.append(env.step(state[:, :width].mul(7).sin()))
            observation = results[-1][0]
        return results

    return rollout, runs


def settle(device):
    if device == "cuda":
        torch.cuda.synchronize()


@pytest.mark.parametrize("mode", MODES)
def test_a_captured_rollout_gives_the_bits_of_plain_steps(device, mode):
    def run(seed, capture):
        env = make(Yard, 5, device=device, autoreset_mode=mode)
        env.reset(seed=seed)
        function, runs = closed_loop(env, 3)
        rollout = env.capture(function) if capture else function
        results = [rollout() for _ in range(3)]
        results.append(env.step(torch.zeros(5, 4)))
        env.reset(options={"reset_mask": [True, False, False, True, False]})
        env.task.bonus.set(3.0)
        results += [rollout() for _ in range(2)]
        assert len(runs) == (2 if capture and device == "cuda" else 5)
        assert env.task.lifetime.value.min() > 5
        return results, env.snapshot().data.rows

    captured = run(0, capture=True)
    assert_same_bits(captured, run(0, capture=False))
    assert not torch.equal(captured[1], run(1, capture=True)[1])


@cuda
@pytest.mark.parametrize("task", ["simstate/Quadruped-v0", "simstate/PickCube-v0"])
def test_an_env_of_a_captured_batch_replays_alone_and_nothing_waits(task):
    batch, alone = make(task, 4096, device="cuda"), make(task, 1, device="cuda", env_offset=1234)
    for env in (batch, alone):
        env.reset(seed=3)
    rollout = batch.capture(closed_loop(batch, 24)[0])
    results = rollout() + rollout()
    with no_host_sync():
        results += rollout() + rollout()
    assert_same_bits(results, closed_loop(alone, 96)[0](), [1234], [0])
    assert not torch.equal(results[-1][0][0], results[-1][0][1234])


@pytest.mark.parametrize("grad_mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_a_policy_that_learns_between_calls_is_seen_by_the_graph(device, grad_mode):
    def run(capture):
        env = NormalizeReward(NormalizeObservation(make(CARTPOLE, 4, device=device)))
        observation, _ = env.reset(seed=0)
        policy = torch.nn.Linear(observation.shape[1], 1, bias=False, device=device)
        rewards = torch.zeros(6, 4, device=device)

        def function():
            for i in range(6):
                new, rewards[i], *_ = env.step(policy(observation).detach())
                observation.copy_(new)
            return rewards

        rollout, results = env.capture(function) if capture else lambda: function().clone(), []
        for weight in (0.1, -0.2, 0.3, 0.0, 0.2, -0.1, 0.4):
            if weight == 0:  # as for an evaluation
                env.env.update_running_mean = False
            torch.nn.init.constant_(policy.weight, weight)
            with grad_mode():
                results.append(rollout())
        return results, observation, env.obs_rms.mean, env.return_rms.var

    assert_same_bits(run(capture=True), run(capture=False))


def test_a_recorder_writes_the_chunks_of_plain_steps_and_they_replay(device, tmp_path, capsys):
    for name in ("captured", "plain"):
        env = make("tests/Yard-v0", 4, device=device, autoreset_mode="SameStep")
        env.reset(seed=0)
        function, _ = closed_loop(env, 7)
        rollout = env.capture(function) if name == "captured" else function
        for _ in range(2):  # the graph is older than the recorder
            rollout()
        recorder = ss.Recorder(env, tmp_path / name, [1, 3], states=True, chunk_steps=5)
        for _ in range(4):
            rollout()
        recorder.close()
    chunks = {
        name: [load_file(path) for path in sorted((tmp_path / name).glob("chunk-*"))]
        for name in ("captured", "plain")
    }
    assert len(chunks["captured"]) == 6
    assert sum(len(chunk["steps/reward"]) for chunk in chunks["captured"]) == 2 * 28
    assert_same_bits(chunks["captured"], chunks["plain"])
    episode = chunks["captured"][4]["runs/episode"][-1]
    assert main(["replay", str(tmp_path / "captured"), "--env=3", f"--episode={episode}"]) == 0
    assert "\nmatched" in capsys.readouterr().out


def test_a_returned_pose_is_a_copy_and_an_unknown_object_is_refused(device):
    env = make(Yard, 2, device=device, ending=0)
    env.reset(seed=0)
    actions, tip = torch.ones(2, 4, device=device), env.task.yard.crane.links_map["tip"]
    rollout = env.capture(lambda: (env.step(actions), tip.pose)[1])
    pairs = [(rollout(), tip.pose) for _ in range(4)]
    assert_same_bits([x.raw_pose for x, _ in pairs], [x.raw_pose for _, x in pairs])
    assert not torch.equal(pairs[2][0].p, pairs[3][0].p)
    with pytest.raises(TypeError, match="returned a SimpleNamespace, which cannot be copied"):
        env.capture(lambda: SimpleNamespace(reward=env.step(actions)[1]))()


def test_a_fault_in_a_replay_is_reported(device):
    env = make(CARTPOLE, 3, device=device, on_fault="raise")
    env.reset(seed=0)
    actions = torch.zeros(3, 1, device=device)
    rollout = env.capture(lambda: [env.step(actions)[4]["fault"] for _ in range(2)])
    assert not torch.stack(rollout() + rollout() + rollout()).any()
    actions[1] = torch.nan
    with pytest.raises(RuntimeError, match=r"action was not finite in env 1 \(episode 0\)"):
        rollout()
        settle(device)
        rollout()


class Drop(ss.Task):
    """A box rests on the ground in the envs whose action is positive, and floats in the others."""

    action_space = gym.spaces.Box(-1, 1, ())

    def build(self, builder):
        builder.add_ground()
        self.box = builder.add_box("box", 0.1)

    def act(self, action):
        state = torch.zeros(self.num_envs, 13, device=self.device)
        state[:, 2], state[:, 3] = torch.where(action > 0, 0.099, 5.0), 1
        self.box.set_state(state)

    def evaluate(self):
        return ss.Outcome()

    def observe(self):
        return self.box.pose.p


@cuda
def test_a_rollout_is_captured_again_after_a_capacity_has_grown():
    env = make(Drop, 2, device="cuda", njmax=1, on_fault="ignore", autoreset_mode="SameStep")
    env.reset(seed=0)
    actions = torch.zeros(2, device="cuda")
    rollout = env.capture(lambda: env.step(actions))
    assert not any(rollout()[4]["fault"].any() for _ in range(3))
    actions[1] = 1
    assert rollout()[4]["final_info"]["fault"].tolist() == [0, ss.Fault.NJMAX]
    rollout()  # by its end the report has arrived
    for _ in range(3):
        observation, _, terminated, *_ = rollout()
        assert not terminated.any()
        assert_close(observation[:, 2], [5, 0.099], atol=1e-3)


@cuda
def test_a_function_that_waits_is_named_and_the_env_goes_on():
    env, twin = (make(CARTPOLE, 2, device="cuda") for _ in range(2))
    actions = torch.ones(2, 1, device="cuda")
    for each in (env, twin):
        each.reset(seed=0)
    rollout = env.capture(lambda: env.step(actions)[1].sum().item())
    assert rollout() == twin.step(actions)[1].sum().item()
    with pytest.raises(RuntimeError, match=r"cannot be captured .*test_rollout.py:\d+, `rollout ="):
        rollout()
    assert_same_bits(env.step(actions), twin.step(actions))


@cuda
def test_a_step_in_a_graph_of_the_users_own_says_what_to_use():
    env = make(CARTPOLE, 2, device="cuda")
    env.reset(seed=0)
    actions = torch.zeros(2, 1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="env.capture"):
        env.step(actions + 1)
    env.step(actions)
    assert env.episode_step.tolist() == [1, 1]


def test_what_a_graph_cannot_hold_is_refused_on_every_device(device, tmp_path):
    env = make(CARTPOLE, 2, device=device, autoreset_mode="SameStep")
    with pytest.raises(gym.error.ResetNeeded):
        env.capture(lambda: None)()
    adapter, recorder = Batch(env, 0, "a test"), ss.Recorder(env, tmp_path / "run")
    snapshot, inner = env.snapshot(), env.capture(lambda: None)
    step = methodcaller("step", torch.zeros(2, 1))
    for function, what in (
        (env.reset, "reset"),
        (env.snapshot, "snapshot"),
        (partial(env.restore, snapshot), "restore"),
        (env.close, "close"),
        (inner, "rollout"),
        (recorder.flush, "flush"),
        (recorder.close, "close"),
        (partial(step, RecordEpisodeStatistics(env)), "RecordEpisodeStatistics"),
        (partial(step, NumpyOutput(env)), "an env with output='numpy'"),
        (partial(step, adapter), "an RL library's adapter"),
        (partial(step, make(CARTPOLE, 2, device=device)), "a step of another env"),
    ):
        with pytest.raises(RuntimeError, match=f"^{what}.* cannot be part of a function given"):
            env.capture(function)()
    with pytest.raises(TypeError, match="takes a function"):
        env.capture(3)
    assert env.episode_step.tolist() == [0, 0]
    recorder.close()
    with pytest.raises(gym.error.ClosedEnvironmentError):
        inner()
