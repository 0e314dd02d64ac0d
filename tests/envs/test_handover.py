"""Handover: the script solves it, neither arm can alone, and its example trains."""

import re

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch

import robots
from forks import python_for
from helpers import ROOT, assert_same_bits, in_new_process, make, play
from relay import draw_actions
from simstate_envs import handover, pick_cube, scripted_action

HANDOVER = "simstate/Handover-v0"


def play_script(env, steps):
    """Whether the first episode of each env succeeded."""
    env.reset(seed=0)
    ended = torch.zeros(env.num_envs, dtype=torch.bool, device=env.device)
    success = ended.clone()
    for _ in range(steps):
        *_, terminated, _, info = env.step(scripted_action(env))
        success |= info["success"] & ~ended
        ended |= terminated
    return success


def test_the_script_passes_the_cube_and_each_stage_earns_more():
    env = gym.make(HANDOVER, device="cpu")
    env.reset(seed=0)
    task, earned, terminated = env.task, {}, False
    while not terminated:
        _, _, terminated, truncated, info = env.step(scripted_action(env))
        assert not truncated and (task.cube.pose.p[:, 2] > 0.21).all()
        stage = max(i * info[x] for i, x in enumerate(("offered", "taken", "success"), 1))
        earned.setdefault(stage, []).append([info["agents"][x]["reward"] for x in task.arms])
    assert list(earned) == [0, 1, 2, 3] and earned[3] == [[20, 20]]
    for stage in range(3):
        assert (np.max(earned[stage], axis=0) < np.mean(earned[stage + 1], axis=0)).all()
    cube = task.cube.pose.p
    assert (cube - task.goal.value).norm() < 0.03 and task.taker.distance_to(cube) < 0.015
    assert task.giver.distance_to(cube) > 0.1


@pytest.fixture(params=["shipped", "panda"])
def robot(request):
    return robots.unseen("panda") if request.param == "panda" else None


def test_the_script_succeeds_in_every_env(robot, device):
    env = make(HANDOVER, 16 if device == "cpu" else 1024, robot=robot, device=device)
    assert play_script(env, 55 if robot is None else 65).float().mean() > 0.98
    assert env.scene.overflows() == {} and env.graph == (device == "cuda")


def test_the_stand_and_the_goal_are_each_out_of_one_arms_reach():
    model = pick_cube.arm_with_gripper().compile()
    data = mujoco.MjData(model)
    data.qpos[-2:] = pick_cube.OPEN
    mujoco.mj_forward(model, data)  # it points straight up
    shoulder = data.body("shoulder").xpos
    finger = data.body("gripper_left_finger").xpos + model.geom_size[-1] + model.geom_pos[-2]
    reach = np.linalg.norm(finger - shoulder) + 3**0.5 * pick_cube.HALF_SIZE

    env = make(HANDOVER, 64, device="cpu")
    env.reset(seed=0)
    task = env.task
    cube, goal = task.cube.pose.p.numpy(), task.goal.value.numpy()
    giver, taker = (each.robot.pose.p.numpy() + shoulder for each in task.arms.values())
    assert np.linalg.norm(cube - taker, axis=1).min() > reach
    assert np.linalg.norm(goal - giver, axis=1).min() > reach + handover.GOAL_RADIUS


def test_two_pandas_start_level_and_have_the_stand_and_the_goal_out_of_reach():
    env = make(HANDOVER, 64, robot=robots.unseen("panda"), device="cpu")
    env.reset(seed=0)
    task = env.task
    assert env.single_observation_space == make(HANDOVER, 1, device="cpu").single_observation_space
    for arm, side, opening in ((task.giver, -1, 1), (task.taker, 1, 2)):
        home = torch.tensor([[*arm.home, 0.04, 0.04]])
        tool = arm.robot.pose[:1] * robots.tool_poses("panda", home)
        assert np.allclose(tool.p, [0.3 * side, 0, 0.3], atol=2e-3)
        assert np.allclose(tool.rotate([0, 0, 1]), [-side, 0, 0], atol=5e-3)
        assert abs(tool.rotate([0, 1, 0])[0, opening]) > 0.999

    # The links from shoulder to elbow, to wrist, and to fingertips, as its file has them.
    reach = np.hypot([0.316, 0.384, 0.107 + 0.113], [0.0825, 0.0825, 0.088]).sum()
    reach += 3**0.5 * pick_cube.HALF_SIZE
    giver, taker = (each.robot.pose.p + torch.tensor([0, 0, 0.333]) for each in task.arms.values())
    assert (task.cube.pose.p - taker).norm(dim=1).min() > reach
    assert (task.goal.value - giver).norm(dim=1).min() > reach + handover.GOAL_RADIUS


def test_a_robot_that_is_no_panda_is_refused():
    with pytest.raises(ValueError, match="robot= takes a Panda, .* shoulder_pan_joint"):
        make(HANDOVER, 1, robot=robots.unseen("ur5"), device="cpu")


def test_the_taker_cannot_take_a_cube_that_is_left_on_the_stands_nearest_edge(robot):
    env = make(HANDOVER, 3, robot=robot, device="cpu")
    env.reset(seed=0)
    task = env.task
    task.cube.set_pose(torch.tensor([[-0.123, y, 0.22, 1, 0, 0, 0] for y in (-0.1, 0, 0.11)]))
    for step in range(50):
        shift = (task.cube.pose.p - task.taker.hand.pose.p) * torch.tensor([-20, -20, 20])
        reaching = torch.nn.functional.pad(shift, (0, 1), value=1 if step < 40 else -1)
        info = env.step({"giver": torch.zeros(3, 4), "taker": reaching})[4]
        assert not info["taken"].any()
    assert (task.taker.distance_to(task.cube.pose.p) < 0.2).all()  # so it has tried


def test_the_arms_hit_each_other_and_a_fallen_cube_ends_the_episode():
    env = make(HANDOVER, 2, device="cpu", autoreset_mode="Disabled")
    env.reset(seed=0)
    task = env.task
    task.cube.set_pose([0, 0.3, 0.2, 1, 0, 0, 0], env_ids=[1])
    for _ in range(30):
        action = {}
        for (name, arm), forward in zip(task.arms.items(), (1, -1), strict=True):
            shift = (torch.tensor([0.05 * forward, 0, 0.32]) - arm.hand.pose.p) * 20
            action[name] = torch.cat(
                [shift * torch.tensor([forward, forward, 1]), -torch.ones(2, 1)], 1
            )
        _, _, terminated, _, info = env.step(action)
    assert (task.taker.hand.pose.p - task.giver.hand.pose.p)[0, 0] > -0.04  # and not 10 cm through
    assert terminated.tolist() == [False, True] and not info["success"].any()


def test_any_env_replays_alone(device):
    def run(num_envs, env_offset=0, seed=0):
        options = {"device": device, "env_offset": env_offset, "episode_length": steps // 2}
        env = make(HANDOVER, num_envs, **options)
        env.reset(seed=seed)
        assert env.scene.guarantee.name == "BATCH_INVARIANT"
        return play(env, draw_actions(env, steps, env_offset))

    count, steps = (3, 8) if device == "cpu" else (4096, 150)
    batch = run(count)
    assert_same_bits(run(1, count - 1), batch, rows=0, expected_rows=count - 1)
    assert not torch.equal(run(1, seed=1)[0][0]["critic"], batch[0][0]["critic"][:1])


@pytest.mark.filterwarnings("error:compile=True")
def test_its_hooks_can_be_compiled(monkeypatch, device):
    if device == "cpu":  # which would spend most of the time in a C++ compiler
        monkeypatch.setattr("simstate.vector.fusion.program.compile_graph", lambda graph, *_: graph)
    assert play_script(make(HANDOVER, 2, device=device, compile=True), 50).all()


def test_the_example_trains_and_reports(tmp_path, capfd, device):
    out = tmp_path / "new" / "a.pt"
    small = ["--num-envs=8", "--steps=32", "--episodes=2", f"--device={device}", f"--out={out}"]
    program = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    example = ROOT / "examples" / "train_handover.py"
    in_new_process(program, example, *small, python=python_for(device), check=True)
    printed = capfd.readouterr().out
    assert re.search(r"256 env steps  success 0.000 .* return \d", printed)
    assert re.search(r"2 episodes of seed 1\n.*\nsuccess +0%", printed, re.S)
    saved = torch.load(out, weights_only=True)
    for agent in ("giver", "taker"):
        assert (saved[agent]["policy"]["log_std_parameter"] != -0.4).all()
