"""The walking tasks: their robots, their curriculum, and the promise on rough ground."""

import math
from pathlib import Path

import mujoco
import pytest
import torch

import simstate as ss
import simstate_envs
from helpers import MODELS, WALKING, assert_close, assert_same_bits, make, play, random_actions
from promise import assert_no_env_differs, check_the_promise, trajectory
from simstate.cli.main import main
from simstate.terrain import Flat, Stairs, Terrain

QUADRUPED, HUMANOID = WALKING
HUMANOID_FILE = Path(simstate_envs.__file__).parent / "models" / "humanoid.xml"
VARIANTS = [(QUADRUPED, "rough"), (HUMANOID, "flat"), (HUMANOID, "rough")]


def zeros(env):
    return torch.zeros(env.action_space.shape, device=env.device)


@pytest.mark.parametrize(("task", "terrain"), VARIANTS)
def test_the_robot_starts_on_its_feet_and_each_network_has_its_own_view(task, terrain, device):
    env = make(task, 16, terrain=terrain, device=device)
    first, _ = env.reset(seed=0)
    joints = env.task.robot.dof
    assert joints == 12 if task == QUADRUPED else joints >= 20
    assert first["proprioception"].shape == (16, 3 * (9 + 3 * joints))
    assert ("scan" in first) == (terrain == "rough") and env.task.critic_groups == ("critic",)
    for _ in range(15):
        obs, _, terminated, _, _ = env.step(zeros(env))
        assert not (terminated | env.task.crash.touched[:, 0] | env.task.tangle.touched).any()
    assert env.task.gait.contact.touched.float().mean() > 0.9
    noise = obs["proprioception"].view(16, 3, -1)[:, -1, :9] - obs["critic"][:, :9]
    assert 0.1 < noise.abs().max() <= 0.2
    robot = env.task.robot
    for drawn in (robot.delay, robot.kp, robot.gear, robot.friction_loss, robot.joint_ranges):
        assert len(drawn.unique(dim=0)) > 2


def test_a_robot_that_falls_ends_its_episode():
    env = make(HUMANOID, 4, device="cpu")
    env.reset(seed=0)
    ends = torch.stack([env.step(zeros(env) + 3)[2] for _ in range(80)])
    assert ends.any(dim=0).all()


def test_levels_rise_and_fall_with_each_envs_own_episode():
    terrain = Terrain([Flat(), Stairs(0.01)], levels=6)
    env = make(QUADRUPED, 5, terrain=terrain, episode_length=3, device="cpu")
    env.reset(seed=0)
    task = env.task
    assert set(task.level.value.tolist()) <= {0, 1, 2}
    task.level.set([2, 2, 2, 2, 0])
    env.step(zeros(env))
    away = task.origin.value + torch.tensor([4.1, 0, 0.5])
    task.robot.set_pose(ss.Pose(away), mask=[True, False, False, True, False])
    task.travel.set([[10, 9], [10, 9], [10, 4], [10, 9], [10, 0]])
    task.robot.set_pose(ss.Pose(away[3], [0, 1, 0, 0]), env_ids=3)
    play(env, [zeros(env)] * 3)
    assert task.level.value.tolist() == [3, 2, 1, 1, 0]
    assert_close(task.robot.pose.p[:, 0], terrain.origins[task.level.value, 0, 0], atol=0.21)


def test_the_first_levels_and_the_longest_delay_are_options():
    env = make(QUADRUPED, 32, first_levels=(4, 20), servos={"max_delay": 1}, device="cpu")
    env.reset(seed=0)
    assert set(env.task.level.value.tolist()) == {4, 9}
    assert set(env.task.robot.delay.tolist()) == {0, 1}


def test_servos_may_have_no_limits():
    servos = {"force_limit": math.inf, "velocity_limit": math.inf}
    env = make(HUMANOID, 2, servos=servos, device="cpu")
    env.reset(seed=0)
    assert not env.step(zeros(env))[4]["fault"].any() and env.task.robot.force_limit.isinf().all()


def test_the_pace_scales_every_command():
    env = make(HUMANOID, 8, device="cpu")
    before = env.reset(seed=0)[0]["command"][:, :2]
    env.task.pace.set(2.0)
    assert before.any()
    assert_close(env.step(zeros(env))[0]["command"][:, :2], 2 * before)


def test_a_biped_with_straight_legs_and_other_names_is_given_bent_knees(tmp_path):
    spec = mujoco.MjSpec.from_file(str(HUMANOID_FILE))
    spec.delete(spec.keys[0])
    for i, joint in enumerate(spec.joints):
        if joint.name == "left_knee":
            joint.axis, joint.range = -joint.axis, -joint.range[::-1]
        joint.name = f"j{i}"
    (tmp_path / "biped.xml").write_text(spec.to_xml())
    env = make(HUMANOID, 1, robot=tmp_path / "biped.xml", servos={"kd": 2}, device="cpu")
    legs = [-0.3, 0, 0, -0.6, -0.3, 0, -0.3, 0, 0, 0.6, -0.3, 0]
    assert_close(env.task.robot.default_qpos, legs + [0] * 9)
    assert abs(env.task.body.height - 0.725) < 0.003 and (env.task.robot.kd == 2).all()


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (HUMANOID, {"robot": MODELS / "crane.xml"}, "no ball or mimic joints"),
        (HUMANOID, {"robot": HUMANOID_FILE.with_name("quadruped.xml")}, "a knee and an ankle"),
        (QUADRUPED, {"robot": HUMANOID_FILE}, "four legs of three joints"),
        (HUMANOID, {"servos": {"joints": ".*_knee"}}, "cannot choose joints"),
        (HUMANOID, {"terrain": "steep"}, "'flat', 'rough' or a Terrain"),
        (HUMANOID, {"servos": {"kp": {".*_tail": 1}}}, "has no joint"),
    ],
)
def test_bad_options_name_their_cause(task, options, message):
    with pytest.raises(ValueError, match=message):
        make(task, 16, device="cpu", **options)


@pytest.mark.parametrize("task", WALKING)
def test_any_env_of_a_small_batch_replays_alone(task, physics):
    if task == HUMANOID and physics == {"device": "cpu", "engine": "mujoco_warp"}:
        pytest.skip("the quadruped covers it, and a second model takes long to compile")
    options = {"episode_length": 8, "stagger": True, "autoreset_mode": "SameStep", **physics}
    check_the_promise(task, 7, 12, alone=(4,), **options)


def wandering(task, num_envs, env_offset=0, seed=7, **options):
    """The bits of 300 steps under wild actions, with each robot put among its tile's obstacles."""
    env = make(task, num_envs, env_offset=env_offset, episode_length=100, device="cuda", **options)
    env.reset(seed=seed)
    rng = ss.Random(seed, num_envs, device="cuda", env_offset=env_offset)
    xy = rng.uniform("xy", [0, -28], [40, 28])
    ground = env.task.terrain.height(xy[:, None] + 0.3 * torch.tensor([[1, 1], [-1, -1]]).cuda())
    env.task.robot.set_pose(ss.Pose(torch.cat([xy, ground.amax(1, keepdim=True) + 0.9], dim=1)))
    rows = []
    for action in 2 * random_actions(env, 300, env_offset):
        obs, reward, terminated, _, info = env.step(action)
        assert not info["fault"].any()
        rows.append(torch.cat([obs["critic"], reward[:, None], terminated[:, None]], dim=1))
    assert env.graph and env.scene.guarantee.name == "BATCH_INVARIANT"
    return torch.stack(rows, dim=1)


@pytest.mark.cuda
@pytest.mark.parametrize("task", WALKING)
def test_a_robot_that_falls_on_rough_ground_among_4096_falls_again_alone(task):
    batch = wandering(task, 4096, terrain="rough")
    fallen = batch[:, :90, -1].any(dim=1).nonzero()[:, 0].tolist()
    assert len(fallen) > 50
    for env in (3071, fallen[0], fallen[-1]):
        alone = wandering(task, 1, env, terrain="rough")
        assert_no_env_differs(alone.view(torch.int32), batch[env : env + 1].view(torch.int32))
    assert (wandering(task, 1, seed=8, terrain="rough") != batch[:1]).any()


@pytest.mark.cuda
@pytest.mark.filterwarnings("error::UserWarning")
def test_compiled_hooks_keep_the_promise():
    options = {"episode_length": 20, "compile": True, "device": "cuda"}
    batch = trajectory(QUADRUPED, 512, 30, **options)
    assert_no_env_differs(trajectory(QUADRUPED, 1, 30, env_offset=300, **options), batch[300:301])


def test_a_snapshot_and_a_recording_cover_all_of_it(device, tmp_path, capsys):
    env = make(QUADRUPED, 3, episode_length=6, device=device)
    actions = random_actions(env, 16)
    recorder = ss.Recorder(env, tmp_path / "run")
    recorder.reset(seed=0)
    play(recorder, actions[:3])
    snapshot = env.snapshot()
    env.task.pace.set(0.5)
    first = play(recorder, actions[3:])
    recorder.flush()
    env.restore(snapshot)
    env.task.pace.set(0.5)
    assert_same_bits(play(env, actions[3:]), first)
    for episode in (0, 1):
        assert main(["replay", str(tmp_path / "run"), "--env=2", f"--episode={episode}"]) == 0
        assert "matched: all 6 steps" in capsys.readouterr().out
