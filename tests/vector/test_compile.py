"""compile=True gives a task's own results in fewer kernels, and keeps the promise."""

import cProfile
import warnings

import gymnasium as gym
import pytest
import torch
import warp as wp

import simstate as ss
from helpers import TASKS, Yard, assert_same_bits, leaves, make, random_actions
from promise import assert_no_env_differs, trajectory
from simstate.cli.main import main
from simstate.vector.fusion import program
from simstate.verification.audit import Audit
from simstate.verification.trial import Trial
from simstate_envs import Cartpole

cuda = pytest.mark.cuda


@pytest.fixture
def uncompiled_kernels(monkeypatch):
    """Runs each fused graph op by op, which tests all but torch's compiler and saves minutes."""
    graphs = []
    monkeypatch.setattr(program, "compile_graph", lambda graph, *_: graphs.append(graph) or graph)
    return graphs


class Awkward(Yard):
    """Reads what it wrote, changes tensors in place, and uses ops that cannot be fused."""

    def build(self, builder):
        super().build(builder)
        builder.enable("mass", self.yard.box)
        self.site = builder.add_site(
            "site",
            self.yard.crane.links_map["tip"],
            pose=ss.Pose.from_euler([0.1, 0, 0.2], [1, 2, 3]),
        )
        self.weights = torch.linspace(-1, 1, 12, device=self.device).view(4, 3)
        self.columns = torch.tensor([2, 0], device=self.device)
        self.own = ss.Random(0, self.num_envs, device=self.device)

    def act(self, action):
        yard, action = self.yard, action * 1
        action[:, 0] *= 0.5
        super().act(action)
        action.clamp_(-0.1, 0.1)  # after a write of it
        with self.scene.only(action[:, 0] > 0):
            yard.goal.set(yard.goal.value + action @ self.weights)
            self.steps.set(self.steps.value + 10, mask=action[:, 1] > 0)
        yard.crane.set_qpos(yard.crane.qpos + 0.01 * action[:, :1])
        yard.paddle.set_pose(yard.crane.links_map["tip"].pose * ss.Pose([0, 0, 1]))
        yard.box.set_mass(self.rng.uniform("mass", 0.5, 1 + action[:, 2:3].abs(), shape=1)[:, 0])
        self.scene.ctrl[:, 1] += 0.1

    def evaluate(self):
        outcome, goal = super().evaluate(), self.yard.goal.value
        reward = outcome.reward.clone()
        reward += goal[:, self.columns].mean(dim=1) + goal.sort(dim=1).values[:, 0]
        reward -= goal.repeat(1, 30).sum(dim=1) + goal.norm(dim=1) + goal.norm(p=1, dim=1)
        reward += (10 * goal).sum(dim=1, dtype=torch.int64) + (self.episode_step * 0.1) // 0.1
        for step in (0, 1):
            self.own.seek(step=self.episode_step + step)
            reward += (1 - 2 * step) * self.own.normal("own")
        self.yard.goal.set(0.5 * goal)
        info = {"goal": self.yard.goal.value, "time": self.scene.time, "low": goal.amin(dim=1)}
        return ss.Outcome(reward, outcome.terminated, info=info | {"count": (goal > 0).sum(dim=1)})

    def observe(self):
        box, site = self.yard.box, self.site
        frames = [site.state, site.local_angular_velocity, box.projected_gravity]
        jacobian = site.jacobian.transpose(1, 2).reshape(self.num_envs, -1)
        return super().observe() | {
            "frames": torch.cat(frames, dim=1).sin(),
            "jacobian": jacobian,
            "inertia": self.yard.crane.mass_matrix.sum(dim=(1, 2), keepdim=True),
            "choice": self.rng.choice("choice", [1.0, 2.0, 4.0]),
        }


def assert_like_uncompiled(task, steps=12, **options):
    """Each step starts from the same state, so that roundings cannot grow."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "compile=True|the step cannot be captured")
        plain, fused = (make(task, 5, compile=x, **options) for x in (False, True))
    torch.testing.assert_close(fused.reset(seed=0), plain.reset(seed=0))
    for action in random_actions(plain, steps):
        fused.restore(plain.snapshot())
        actual, expected = (list(leaves(env.step(action))) for env in (fused, plain))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(fused.scene.qpos, plain.scene.qpos, rtol=1e-4, atol=1e-4)
    return fused


@pytest.mark.parametrize("task", [*TASKS, Awkward])
def test_the_reordered_calls_give_the_tasks_own_results(task, backend, uncompiled_kernels):
    assert_like_uncompiled(task, device="cpu", backend=backend, autoreset_mode="SameStep")
    assert len(uncompiled_kernels) <= 3 or task is Awkward  # one for each hook


@pytest.mark.parametrize(
    "task",
    ["simstate/Quadruped-v0", pytest.param(Awkward, marks=cuda)],
    ids=["Quadruped", "Awkward"],
)
def test_the_compiled_kernels_give_the_tasks_own_results(task, device):
    assert_like_uncompiled(task, device=device)


def test_any_env_of_a_small_compiled_batch_replays_alone():
    options = {"device": "cpu", "compile": True, "episode_length": 8}
    batch = trajectory("simstate/Quadruped-v0", 5, 12, **options)
    assert_no_env_differs(
        trajectory("simstate/Quadruped-v0", 1, 12, env_offset=4, **options), batch[4:]
    )
    assert (trajectory("simstate/Quadruped-v0", 5, 12, seed=8, **options) != batch).any()


@cuda
@pytest.mark.parametrize("task", TASKS)
def test_any_env_of_4096_compiled_ones_replays_alone(task):
    options = {"device": "cuda", "compile": True, "episode_length": 100, "steps": 150}
    batch = trajectory(task, 4096, **options)
    for count, first in ((1, 1234), (37, 4059)):
        part = trajectory(task, count, env_offset=first, **options)
        assert_no_env_differs(part, batch[first : first + count])
    assert_no_env_differs(trajectory(task, 4096, backend="torch", graph=False, **options), batch)
    assert (trajectory(task, 4096, seed=8, **options) != batch).any(dim=2).any(dim=1).all()


class Sums(Cartpole):
    """Has the reductions and the functions whose bits a compiler could tie to the batch."""

    def observe(self):
        x = self.rng.normal("x", shape=64) * self.cartpole.qvel[:, :1]
        sums = [x[:, :n].sum(dim=1) for n in (2, 7, 8, 9, 33, 64)]
        sums += [x.view(-1, 8, 8).mean(dim=(1, 2)), x.norm(dim=1), (x * x.flip(1) + x).amax(dim=1)]
        curves = [x.sin(), x.exp(), x.tanh() / 3, x.atan2(x.flip(1)), x.abs() ** 1.7, x * x - x]
        return torch.cat([torch.stack(sums, dim=1), *curves], dim=1)


@cuda
def test_fused_sums_do_not_depend_on_the_batch():
    assert_like_uncompiled(Sums, device="cuda")
    options = {"device": "cuda", "compile": True, "steps": 12, "episode_length": 8}
    batch = trajectory(Sums, 4096, **options)
    for count in (1, 2, 100):
        assert_no_env_differs(trajectory(Sums, count, **options), batch[:count])


def test_a_compiled_run_replays_from_its_recording(tmp_path, capsys, uncompiled_kernels):
    env = ss.Recorder(make("simstate/Quadruped-v0", 3, device="cpu", compile=True), tmp_path)
    env.reset(seed=0)
    for action in random_actions(env, 5):
        env.step(action)
    env.close()
    uncompiled_kernels.clear()
    assert main(["replay", str(tmp_path), "--env=2", "--episode=0"]) == 0
    assert "\nmatched" in capsys.readouterr().out and uncompiled_kernels


def through_warp(x):
    copy = torch.empty_like(x)
    wp.copy(wp.from_torch(copy), wp.from_torch(x))
    return copy


def unseen(x, is_allocation_seen):
    """As a fused TorchScript function does it, on a CPU and on a GPU."""
    out = torch.empty_like(x) if is_allocation_seen else None
    with torch._C._DisableTorchDispatch():
        return torch.mul(x, 2, out=out)


def add_to_a_constant(x):
    return torch.tensor([[0.0], [0.0]]).add_(x)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda x: x if x.sum() > 0 else -x, "reads a tensor's value into Python"),
        (lambda x: torch.tensor(x.tolist()), "hands a tensor to code outside torch"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "hands a tensor to code outside torch"),
        (lambda x: x + x[x > 0].sum(), "shape of its result depends on a tensor's values"),
        (lambda x: x[:, 0].unsqueeze_(1), "changes a tensor's shape in place"),
        (through_warp, "it calls warp"),
        (lambda x: 1 * unseen(x, True), "a tensor that no op of torch's has filled"),
        (lambda x: 1 * unseen(x, False), "a tensor that no op of torch's has filled"),
        (add_to_a_constant, "changes a tensor made by torch.tensor in place"),
    ],
)
def test_a_hook_that_cannot_be_fused_is_named_and_runs_as_it_is(
    change, problem, uncompiled_kernels
):
    class Odd(Cartpole):
        def act(self, action):
            super().act(change(action.clone()))

    said = rf"compile=True leaves act\(\) as it is: .*test_compile.py:\d+, `.*`: .*{problem}"
    with pytest.warns(UserWarning, match=said):
        envs = [make(Odd, 2, device="cpu", compile=x) for x in (True, False)]
    results = []
    for env in envs:
        env.reset(seed=0)
        results.append([env.step(action) for action in random_actions(env, 5)])
    assert_same_bits(*results)


@cuda
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_torchscript_helper_gives_its_own_results():
    @torch.jit.script
    def bend(x):
        return (x * 2 + 1).sin() * x + x

    class Scripted(Cartpole):
        def evaluate(self):
            return ss.Outcome(bend(self.cartpole.qpos)[:, 0])

    with warnings.catch_warnings(action="ignore"):
        env = make(Scripted, 8, device="cuda", compile=True)
    env.reset(seed=0)
    for action in random_actions(env, 5):
        observation, reward, *_ = env.step(action)
        x = observation[:, 0]
        torch.testing.assert_close(reward, (x * 2 + 1).sin() * x + x)


def test_verify_names_the_line_in_a_compiled_hook(uncompiled_kernels):
    class Noisy(Cartpole):
        def observe(self):
            return super().observe() + torch.randn(self.num_envs, 4)

    ss.register("tests/CompiledNoisy-v0", Noisy, compile=True)
    trial = Trial(
        gym.spec("tests/CompiledNoisy-v0").entry_point, 2, 2, 0, {"compile": True, "device": "cpu"}
    )
    audit = Audit(trial, deep=False)
    audit.run()
    assert "torch.randn(self.num_envs, 4)" in str(audit.draws_in_hooks[0].line)


def test_a_compiled_hook_still_faults_and_refuses(uncompiled_kernels):
    class Rooted(Yard):
        def act(self, action):
            self.yard.goal.set(action[:, :3].sqrt())

    env = make(Rooted, 2, device="cpu", compile=True, on_fault="raise")
    env.reset(seed=0)
    with pytest.raises(RuntimeError, match=r"act\(\) wrote NaN to the field 'goal' in env 1"):
        env.step([[1, 1, 1, 1], [1, -1, 1, 1]])


def test_a_task_keeps_an_option_of_its_own_by_that_name(uncompiled_kernels):
    class Own(Cartpole):
        def __init__(self, compile="never"):
            self.compile = compile

    assert make(Own, 1, device="cpu", compile="always").task.compile == "always"
    assert make(Own, 1, device="cpu").task.compile == "never" and not uncompiled_kernels
    with pytest.raises(TypeError, match="compile must be True or False, got 'yes'"):
        make(Cartpole, 1, device="cpu", compile="yes")


def test_a_missing_compiler_is_named(monkeypatch):
    def fail(*_):
        raise RuntimeError("No working C++ compiler found\nand much more")

    monkeypatch.setattr(program, "compile_graph", fail)
    with pytest.raises(
        RuntimeError, match=r"cannot compile evaluate\(\).*: No working C\+\+ [\w ]*$"
    ):
        make(Cartpole, 1, device="cpu", compile=True)


def test_a_profiler_goes_on_after_the_trace(uncompiled_kernels):
    with cProfile.Profile() as profile:
        make(Cartpole, 1, device="cpu", compile=True).close()
    assert any(getattr(x.code, "co_name", "") == "close_extras" for x in profile.getstats())
