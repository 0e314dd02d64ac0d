"""StackCube, PegInsertion and PickClutter can be solved, by the shipped arm and by a Panda."""

import gymnasium as gym
import pytest
import torch

import robots
import simstate as ss
from helpers import TABLETOP, assert_close, assert_same_bits, make, play, random_actions
from promise import assert_no_env_differs, check_the_promise, trajectory
from simstate_envs import peg_insertion, scripted_action
from simstate_envs.control_modes import JOINT_MODES, SITE_MODES

pytestmark = pytest.mark.filterwarnings("ignore:.* was mended")
STACK, PEG, CLUTTER = TABLETOP
SCRIPTED = {"control_mode": "pd_ee_delta_pose", "autoreset_mode": "Disabled"}
WIDTHS = {"pd_ee_delta_pos": 3, "pd_ee_target_delta_pos": 3, "pd_ee_pose": 7}


def first_episodes(env, policy):
    """Whether each env's first episode succeeded, and its return."""
    env.reset(seed=0)
    done = torch.zeros(env.num_envs, dtype=torch.bool, device=env.device)
    returns = torch.zeros(env.num_envs, device=env.device)
    for _ in range(env.episode_length):
        _, reward, terminated, _, info = env.step(policy(env))
        assert not info["fault"].any() and (terminated == info["success"]).all()
        returns += reward * ~done
        done |= terminated
        if done.all():
            break
    return done, returns


@pytest.mark.parametrize("robot", [None, "panda"])
@pytest.mark.parametrize("task", TABLETOP)
def test_the_script_succeeds(task, robot, device):
    count = 1024 if device == "cuda" else 24
    env = make(task, count, robot=robot and robots.unseen(robot), device=device, **SCRIPTED)
    share = first_episodes(env, scripted_action)[0].float().mean()
    print(f"{task}, {robot}: {share:.1%} of {count}")
    assert share >= (0.7 if task == CLUTTER else 0.9)


@pytest.mark.parametrize("task", TABLETOP)
def test_rewards_pay_for_success_and_doing_nothing_has_none(task):
    def run(mode, policy):
        return first_episodes(make(task, 3, device="cpu", reward_mode=mode, **SCRIPTED), policy)

    idle, idle_returns = run("dense", lambda env: torch.zeros(3, 7))
    done, returns = run("dense", scripted_action)
    assert not idle.any() and done.any() and (returns > idle_returns + 20)[done].all()
    assert_close(run("sparse", scripted_action)[1], done.float())


def test_a_cube_is_not_stacked_while_it_is_held_or_beside_the_other():
    env = make(STACK, 3, device="cpu", **SCRIPTED)
    env.reset(seed=0)
    task = env.task
    task.base.set_pose(ss.Pose([0, 0, 0.02]))
    task.cube.set_pose(ss.Pose([[0, 0, 0.06], [0, 0, 0.06], [0.041, 0, 0.02]]))
    qpos, _ = task.arm.solve_ik(task.hand, ss.Pose([0, 0, 0.065], task.hand.pose.q))
    qpos[:, 7:] = 0.02
    task.arm.set_qpos(qpos, mask=torch.tensor([False, True, False]))
    *_, info = play(env, torch.tensor([0.0] * 6 + [-1]).expand(6, 3, 7))[-1]
    assert info["success"].tolist() == [True, False, False]


def test_each_envs_hole_fits_its_own_peg():
    env = make(PEG, 16, device="cpu", **SCRIPTED)
    env.reset(seed=0)
    task = env.task
    hole = ss.Pose.from_raw(task.hole.value)
    assert task.peg.size[:, 1].std() > 0.002
    for wall, side in zip(task.walls, peg_insertion.SIDES, strict=True):
        inner = (hole.inv() * wall.pose).p[:, 1:].abs() - wall.size[:, 1:]
        assert_close(inner[:, int(side[1] != 0)], task.peg.size[:, 1] + 0.003)
    task.peg.set_pose(hole)  # it drops onto the floor of the hole
    play(env, torch.zeros(5, 16, 7))
    assert_close((hole.inv() * task.peg.pose).p, [0, 0, -0.003], atol=5e-4)


def test_the_bin_holds_ten_varied_objects_at_rest():
    env = make(CLUTTER, 8, device="cpu")
    env.reset(seed=0)
    play(env, torch.zeros(20, 8, 8))
    states = torch.stack([each.state for each in env.task.objects], dim=1)
    variants = torch.stack([each.variant for each in env.task.objects], dim=1)
    assert len(variants.unique()) == 6 and len(variants.unique(dim=0)) == 8
    assert (states[..., :3].abs() < torch.tensor([0.115, 0.145, 0.08])).all(
        dim=2
    ).float().mean() > 0.97
    assert states[..., 7:10].norm(dim=2).median() < 0.01


@pytest.mark.parametrize("mode", [*JOINT_MODES, *SITE_MODES])
@pytest.mark.parametrize("task", ["simstate/PushCube-v0", "simstate/PickCube-v0", STACK])
def test_every_control_mode_moves_the_arm(task, mode):
    if mode == "pd_joint_vel" and task != STACK:  # the others keep their file's servos
        with pytest.raises(ValueError, match="have position servos"):
            make(task, 2, device="cpu", control_mode=mode)
        return
    env = make(task, 2, device="cpu", control_mode=mode)
    width = 7 if mode in JOINT_MODES else WIDTHS.get(mode, 6)
    assert env.single_action_space.shape == (width + ("Push" not in task),)
    env.reset(seed=0)
    before = env.task.arm.qpos
    play(env, random_actions(env, 3))
    assert (env.task.arm.qpos - before).abs().amax(dim=1).min() > 0.005


def test_bad_options_are_named():
    for options, message in [
        ({"control_mode": "pd_ee"}, "control_mode must be one of pd_joint_pos, .* got 'pd_ee'"),
        ({"reward_mode": "shaped"}, "reward_mode must be 'dense' or 'sparse'"),
        ({"robot": robots.unseen("ur5")}, "robot= takes a Panda.* has the joints shoulder_pan"),
    ]:
        with pytest.raises(ValueError, match=message):
            make(STACK, 1, device="cpu", **options)
    with pytest.raises(ValueError, match="needs control_mode='pd_ee_delta_pose'"):
        scripted_action(make(STACK, 1, device="cpu"))
    with pytest.raises(TypeError, match="no script for Cartpole"):
        scripted_action(make("simstate/Cartpole-v0", 1, device="cpu"))


@pytest.mark.parametrize("task", TABLETOP)
def test_any_env_replays_alone(task, physics):
    on_gpu = physics["device"] == "cuda"
    count, length = (4096, 25) if on_gpu else (3, 3)
    options = {"control_mode": "pd_ee_delta_pose", "episode_length": length, **physics}
    check_the_promise(task, count, length + 2, alone=(count - 1,), **options)


@pytest.mark.cuda
@pytest.mark.parametrize("task", TABLETOP)
def test_a_pandas_whole_solution_replays_alone(task):
    options = {"robot": robots.unseen("panda"), "device": "cuda", **SCRIPTED}
    env = make(task, 4096, **options)
    env.reset(seed=3)
    actions, results = [], []
    for _ in range(60):
        actions.append(scripted_action(env))
        results.append(env.step(actions[-1])[:3])
    assert sum(result[2] for result in results).bool().float().mean() > 0.4
    for i in (0, 1234, 4095):
        alone = make(task, 1, env_offset=i, **options)
        alone.reset(seed=3)
        assert_same_bits([alone.step(x[i : i + 1])[:3] for x in actions], results, 0, i)


@pytest.mark.cuda
def test_a_compiled_controller_solves_the_task_and_replays_alone():
    env = make(STACK, 256, device="cuda", compile=True, **SCRIPTED)
    assert first_episodes(env, scripted_action)[0].float().mean() > 0.9
    options = {"device": "cuda", "compile": True, "control_mode": "pd_ee_delta_pose"}
    batch = trajectory(STACK, 256, 12, episode_length=8, **options)
    alone = trajectory(STACK, 1, 12, episode_length=8, env_offset=99, **options)
    assert_no_env_differs(alone, batch[99:100])


def test_the_script_drives_a_single_env_too():
    env = gym.make(STACK, device="cpu", control_mode="pd_ee_delta_pose")
    env.reset(seed=0)
    assert any(env.step(scripted_action(env))[2] for _ in range(60))


def test_a_peg_that_is_flung_does_not_spin_itself_up():
    env = make(PEG, 1, device="cpu")
    env.reset(seed=0)
    env.task.peg.set_state([0, 0, 5, 1, 0, 0, 0, 0, 0, 0, 100, 50, 0])
    *_, info = play(env, torch.zeros(15, 1, 8))[-1]
    assert not info["fault"].any() and env.task.peg.angular_velocity.norm() < 35
