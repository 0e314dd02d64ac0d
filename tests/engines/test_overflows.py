"""A step that dropped a contact or a constraint is never handed over as a good one."""

import re
from functools import reduce
from operator import or_

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch
from mujoco_warp import OverflowType

import simstate as ss
from guarantee_scenes import plank_on_cells
from helpers import assert_close, assert_same_bits, make, no_host_sync
from learning import curve_of, run_script
from simstate.cli.main import main
from simstate.engines.mjwarp import overflow
from simstate.rl.batch import Batch

WARP = {"engine": "mujoco_warp"}


class Pile(ss.Task):
    """Boxes that land in a heap for the one substep in which the action is positive."""

    substeps = 3
    action_space = gym.spaces.Box(-1, 1, ())

    def build(self, builder):
        builder.add_ground()
        self.boxes = [builder.add_box(f"box{i}", 0.1) for i in range(4)]
        self.lands = builder.add_field("lands", dtype=bool)
        self.push = builder.add_field("push", shape=3)

    def act(self, action):
        self.lands.set(action > 0)

    def before_substep(self, i):
        for k, box in enumerate(self.boxes):
            box.set_state([k, 0, 5, 1, *[0] * 9])
            if i == 1:
                box.set_pose(ss.Pose([0.02 * k, 0, 0.09 + 0.19 * k]), mask=self.lands.value)

    def after_substep(self, i):
        if i == 1:
            self.push.set(self.boxes[0].linear_velocity)

    def evaluate(self):
        return ss.Outcome(reward=1.0)

    def observe(self):
        return self.push.value


ss.register("tests/Pile-v0", Pile)


def step(env, *action):
    """Waits for the step, so that the next call hears of its faults."""
    transition = env.step(torch.tensor(action, dtype=torch.float32))
    transition[1].cpu()
    return transition


def test_every_flag_of_mujoco_warp_is_classed():
    classes = [*overflow.OVERFLOWS.values(), overflow.DIVERGED, overflow.ROUTINE]
    assert reduce(or_, classes) == sum(classes) == reduce(or_, OverflowType)


@pytest.mark.parametrize("option", ["njmax", "nconmax"])
def test_mujoco_warp_ends_the_episodes_that_an_overflow_touched_and_grows(device, backend, option):
    env, roomy = (
        make(Pile, 3, device=device, backend=backend, **WARP, **room) for room in ({option: 1}, {})
    )
    for each in (env, roomy):
        each.reset(seed=0)
    assert not step(env, 0, 0, 0)[4]["fault"].any() and env.scene.overflows() == {}
    with pytest.warns(
        RuntimeWarning, match=rf"env 1 .*ended the episode: pass {option}=\d+"
    ) as said:
        observation, reward, terminated, _, info = step(env, 0, 1, 0)
        step(env, 0, 0, 0)
    assert info["fault"].tolist() == [0, ss.Fault[option.upper()], 0] and len(said) == 1
    assert terminated.tolist() == [False, True, False] and reward.tolist() == [1, 0, 1]
    assert not observation[1].any() and env.scene.overflows() == {option: [1]}

    expected = step(roomy, 0, 1, 0)
    assert expected[0][1, 2] != expected[0][0, 2] and env.graph == (device == "cuda")
    assert_same_bits(step(env, 0, 1, 0), expected)
    room = int(re.search(f"{option}=(\\d+)", str(said[0].message))[1])
    env = make(Pile, 3, device=device, **WARP, **{option: room})
    env.reset(seed=0)
    assert_same_bits(step(env, 0, 1, 0), expected)


@pytest.mark.parametrize("on_fault", ["raise", "ignore"])
def test_mujoco_warp_grows_whatever_on_fault_says(device, on_fault, recwarn):
    env = make(Pile, 2, device=device, on_fault=on_fault, njmax=1, **WARP)
    env.reset(seed=0)
    errors = []
    for action in (1, 0, 0):
        try:
            step(env, 0, action)
        except RuntimeError as error:
            errors.append(str(error))
    assert ["pass njmax=" in error for error in errors] == [True] * (on_fault == "raise")
    assert not step(env, 1, 1)[4]["fault"].any()
    assert not [x for x in recwarn if x.category is RuntimeWarning]


def test_mujoco_warp_scores_an_overflow_as_a_fault_and_the_next_rollout_has_room(device):
    env = make(Pile, 2, device=device, njmax=1, **WARP)
    env.reset(seed=0)
    start, landing = env.snapshot(), torch.tensor([[0.0, 1], [0, 0]])
    for _ in range(2):  # so that there is a graph from before the growth
        env.rollout(start, 0 * landing)
    with pytest.warns(RuntimeWarning, match="pass njmax="):
        returns = [env.rollout(start, landing).returns.tolist() for _ in range(4)]
    assert returns == [[2, -np.inf], [2, 2], [2, 2], [2, 2]]
    assert not step(env, 0, 1)[4]["fault"].any()


def test_mujoco_warp_episodes_replay_from_before_and_after_growing(tmp_path, capsys, device):
    env = make("tests/Pile-v0", 2, device=device, on_fault="ignore", njmax=1, **WARP)
    env = ss.Recorder(env, tmp_path / "run")
    env.reset(seed=0)
    for action in (1, 0, 0, 1, 1):
        step(env, 0, action)
    env.close()
    for episode, end in ((0, "1 steps, terminated, fault NJMAX"), (1, "3 steps, unfinished")):
        assert main(["replay", str(tmp_path / "run"), "--env=1", f"--episode={episode}"]) == 0
        assert re.search(f"{end}\nmatched", capsys.readouterr().out)
    ended, later = (x for x in ss.Recording(tmp_path / "run").episodes if x.env_id == 1)
    assert later.observations()[-1].any() and not ended.observations()[-1].any()


def test_an_episode_that_a_full_pool_ended_replays_up_to_that_step(tmp_path, capsys):
    env = make("tests/Pile-v0", 16, device="cpu", on_fault="ignore", nconmax=4, **WARP)
    env = ss.Recorder(env, tmp_path / "run")
    env.reset(seed=0)
    for action in (0, 1):
        step(env, *[action] * 16)
    env.close()
    assert main(["replay", str(tmp_path / "run"), "--env=1", "--episode=0"]) == 0
    assert "fault NCONMAX\nmatched up to step 2, which overflowed" in capsys.readouterr().out


def test_mujoco_warp_resumes_a_run_with_the_room_that_it_grew_to(tmp_path):
    flags = ["--task=tests/Pile-v0", "--device=cpu", "--engine=mujoco_warp", "--num-envs=4"]
    flags += ["--option=njmax=1", "--option=on_fault=ignore"]
    for name, iterations in (("whole", [2]), ("resumed", [1, 2])):
        for count in iterations:
            resume = ["--resume"] * (tmp_path / name).exists()
            assert (
                run_script(*flags, *resume, f"--iterations={count}", "--out", tmp_path / name) == 0
            )
    curve = curve_of(tmp_path / "whole")
    assert curve == curve_of(tmp_path / "resumed")
    assert [row["episodes"] != "0" for row in curve] == [True, False]


def test_a_previewed_step_reports_no_overflow_of_mujoco_warp():
    class Lands(Pile):
        def act(self, action):
            self.lands.set(action >= 0)

    options = {"njmax": 1, "on_fault": "raise", "autoreset_mode": "SameStep"}
    batch = Batch(make(Lands, 2, device="cpu", **options, **WARP), 0, "a test")
    batch.preview()
    assert batch.core.scene.overflows() and not batch.step(-torch.ones(2)).terminated.any()


@pytest.mark.cuda
def test_the_step_is_captured_again_after_many_other_host_values():
    env = make(Pile, 2, device="cuda", on_fault="ignore", njmax=1)
    env.reset(seed=0)
    for value in range(1100):
        env.task.push.set([value, 0, 0])
    faults = [step(env, 0, action)[4]["fault"].tolist() for action in (1, 0, 0, 1)]
    assert faults == [[0, ss.Fault.NJMAX], *[[0, 0]] * 3] and env.graph


class Gauge(ss.Task):
    """It puts boxes on the ground just before it reads a sensor, which shares their pool."""

    action_space = gym.spaces.Box(-1, 1, ())

    def build(self, builder):
        builder.add_ground()
        self.boxes = [builder.add_box(f"box{i}", 0.1, pose=ss.Pose([i, 2, 5])) for i in range(4)]
        gauge = """<mujoco><worldbody><body><geom name="a" size=".1" pos="0 0 3"/>
          <body pos="0 0 1"><joint type="slide" axis="1 0 0"/><geom name="b" size=".1"/></body>
          </body></worldbody><sensor><distance name="gap" geom1="a" geom2="b" cutoff="9"/></sensor>
          </mujoco>"""
        robot = builder.add_articulation("gauge", mujoco.MjSpec.from_string(gauge))
        self.gap = robot.sensors_map["gap"]

    def land(self):
        for i, box in enumerate(self.boxes):
            box.set_pose(ss.Pose([i, 2, 0.09]))

    def act(self, action):
        pass

    def evaluate(self):
        self.land()
        return ss.Outcome(reward=self.gap.value[:, 0])

    def observe(self):
        return self.gap.value


def test_a_read_that_overflows_on_mujoco_warp_ends_the_episode(device):
    env = make(Gauge, 16, device=device, on_fault="ignore", nconmax=2, **WARP)
    assert_close(env.reset(seed=0)[0], [1.8], atol=1e-5)
    observation, reward, terminated, _, info = step(env, *[0] * 16)
    assert (info["fault"] == ss.Fault.NCONMAX).all() and terminated.all()
    assert not reward.any() and not observation.any()
    for _ in range(4):  # a pool that is full of pairs hides how many contacts they make
        step(env, *[0] * 16)
    env.reset(seed=0)
    assert_close(step(env, *[0] * 16)[1], 1.8, atol=1e-5)


class LateGauge(Gauge):
    """Only the observation reads the sensor, and episodes last one step."""

    def evaluate(self):
        self.land()
        return ss.Outcome(reward=1.0, truncated=True)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("nconmax", [2, 48])
def test_a_last_observation_that_overflows_on_mujoco_warp_is_a_fault(
    device, mode, nconmax, recwarn
):
    env = make(LateGauge, 16, device=device, autoreset_mode=mode, nconmax=nconmax, **WARP)
    env.reset(seed=0)
    observation, reward, terminated, truncated, info = step(env, *[0] * 16)
    last, is_lost = info.get("final_obs", observation), nconmax == 2
    assert (info.get("final_info", info)["fault"] == is_lost * ss.Fault.NCONMAX).all()
    assert (terminated == is_lost).all() and (truncated != is_lost).all()
    assert_close(last, [0 if is_lost else 1.8], atol=1e-5)
    assert_close(reward, 0 if is_lost else 1)
    if mode == "NextStep":
        assert not step(env, *[0] * 16)[2].any() and (env.episode == 1).all()
    env.close()
    assert any("pass nconmax=" in str(x.message) for x in recwarn) == is_lost


def test_a_read_that_overflows_in_a_bare_mujoco_warp_scene_raises_and_leaves_no_trace(device):
    builder, gauge = ss.SceneBuilder(), Gauge()
    gauge.build(builder)
    scene = builder.build(16, device=device, nconmax=2, **WARP)
    gauge.land()
    with pytest.raises(RuntimeError, match="pass nconmax="):
        assert gauge.gap.value.isnan().all()
        scene.check()
    scene.reset()
    scene.step()
    scene.check()
    assert_close(gauge.gap.value, [1.8], atol=1e-5)


def test_the_c_engine_ends_the_episode_and_raises_when_its_arena_overflows(monkeypatch):
    compile_spec = mujoco.MjSpec.compile

    def cramped(spec):
        spec.memory = 30_000
        return compile_spec(spec)

    monkeypatch.setattr(mujoco.MjSpec, "compile", cramped)
    env, quiet = (make(Pile, 3, device="cpu", on_fault=x) for x in ("warn", "ignore"))
    for each in (env, quiet):
        each.reset(seed=0)
    with pytest.raises(RuntimeError, match="arena overflowed in env 1 .*size memory"):
        step(env, 0, 1, 0)
    *_, terminated, _, info = step(quiet, 0, 1, 0)
    assert info["fault"].tolist() == [0, ss.Fault.MEMORY, 0] and terminated[1]
    assert env.scene.overflows() == {"memory": [1]}


def tray_and_ball(num_envs, **options):
    cells = (f'<geom type="box" size=".04 .04 .01" pos=".{i % 4} .{i // 4} 0"/>' for i in range(16))
    tray = f'<mujoco><worldbody><body pos="0 0 .01"><freejoint/>{"".join(cells)}</body></worldbody>'
    builder = ss.SceneBuilder()
    builder.add_ground()
    tray = builder.add_articulation("tray", mujoco.MjSpec.from_string(f"{tray}</mujoco>"))
    ball = builder.add_sphere("ball", 0.05, pose=ss.Pose([1, 0, 0.05]))
    return builder.build(num_envs, **options), tray, ball


def test_a_ball_beside_a_tray_of_16_boxes_rests_by_default(physics):
    scene, tray, ball = tray_and_ball(16, **physics)
    scene.step(200)
    assert_close(ball.pose.p, [1, 0, 0.05], atol=1e-3)
    assert_close(tray.pose.p, [0, 0, 0.01], atol=1e-3)
    assert scene.overflows() == {}


@pytest.mark.parametrize("option", ["njmax", "nconmax"])
def test_a_bare_mujoco_warp_scene_spoils_the_envs_that_overflow_and_raises(device, option):
    scene, tray, ball = tray_and_ball(3, device=device, **WARP, **{option: 4})
    for body, x in ((tray, 0), (ball, 1)):
        body.set_pose(ss.Pose([x, 0, 9]), env_ids=[0, 2])
    start = scene.snapshot()
    with pytest.raises(RuntimeError, match=rf"env 1: pass {option}=\d+\. Those envs read as NaN"):
        scene.step(5)
        scene.check()
    assert ball.state.isnan().all(dim=1).tolist() == [False, True, False]
    assert tray.state.isfinite().all(dim=1).tolist() == [True, False, True]
    assert scene.overflows() == {option: [1]}

    roomy, *_ = tray_and_ball(3, device=device, **WARP)
    for each in (scene, roomy):
        each.restore(start)
        each.step(20)
        each.check()
    assert_same_bits(scene.rigid_body_state, roomy.rigid_body_state)


@pytest.mark.cuda
def test_closing_a_scene_reports_the_overflow_of_its_last_step():
    scene, *_ = tray_and_ball(4096, device="cuda", njmax=4)
    with pytest.raises(RuntimeError, match="pass njmax"):
        scene.step(100)
        scene.close()


@pytest.mark.cuda
def test_a_users_own_graph_outlives_the_growth():
    scene, tray, ball = tray_and_ball(3, device="cuda", njmax=4)
    tray.set_pose(ss.Pose([0, 0, 9]))
    scene.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scene.step(5)
    for _ in range(2):
        scene.reset()
        with no_host_sync():
            graph.replay()
        with pytest.raises(RuntimeError, match="pass njmax"):
            scene.check()
        assert ball.state.isnan().all()


def test_a_plank_lies_still_anywhere_on_a_level_height_field(physics):
    builder = ss.SceneBuilder()
    plank = builder.add_articulation("plank", plank_on_cells())
    scene = builder.build(8, **physics)
    places = ss.Random(0, 8, device=scene.device).uniform(
        "p", [-0.4, -0.4, 0.015], [0.4, 0.4, 0.016]
    )
    plank.set_pose(ss.Pose(places))
    scene.step(200)
    assert_close(plank.pose.p, places, atol=5e-3)
    assert scene.overflows() == {}


def test_mujoco_warp_refuses_to_go_on_over_too_many_cells_of_a_height_field(device):
    builder = ss.SceneBuilder()
    plank = builder.add_articulation("plank", plank_on_cells(cells=161))
    scene = builder.build(1, device=device, **WARP)
    with pytest.raises(RuntimeError, match="too many cells of a height field in env 0: use larger"):
        scene.step(20)
        scene.check()
    assert plank.state.isnan().all() and scene.overflows() == {"hfield": [0]}


@pytest.mark.parametrize(
    ("flag", "fault"),
    [
        *((name, "SENSOR") for name in ("CONTACT_MATCH", "TACTILE")),
        *(("HFIELD", "HFIELD"), ("EPA_HORIZON", "EPA"), ("BADQACC", "STATE")),
        *((name, None) for name in ("ITERATIONS", "LS_ITERATIONS")),
    ],
)
def test_each_other_flag_of_mujoco_warp_ends_the_episode_unless_it_is_routine(flag, fault):
    env = make(Pile, 2, device="cpu", on_fault="ignore", **WARP)
    env.reset(seed=0)
    env.scene.simulation.engine.overflows.recent[1] = OverflowType[flag]
    *_, terminated, _, info = step(env, 0, 0)
    assert info["fault"].tolist() == [0, ss.Fault[fault] if fault else 0]
    assert terminated.tolist() == [False, fault is not None]


def test_a_huge_acceleration_makes_a_bare_env_nan_on_either_engine(physics):
    builder = ss.SceneBuilder(timestep=1e-6)
    ball = builder.add_sphere("ball", 0.1, mass=1)
    builder.enable("force", ball)
    scene = builder.build(2, **physics)
    ball.set_force([1e11, 0, 0], env_ids=1)
    scene.step()
    assert np.isnan(ball.pose.p[:, 0].tolist()).tolist() == [False, True]
    assert scene.overflows() == {}
