"""A snapshot holds all that the future depends on."""

from contextlib import nullcontext

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import simstate as ss
from forks import python_for
from helpers import (
    MODES,
    TASKS,
    Yard,
    assert_same_bits,
    build_yard,
    compiled,
    enable_all,
    flat,
    in_new_process,
    make,
    no_host_sync,
    play,
    random_actions,
    shake,
    state_of,
)

ELSEWHERE = """
import sys, torch, simstate as ss, simstate_envs
from safetensors.torch import load_file, save_file
from forks import python_for
from helpers import TASKS, flat, make, play

folder, device, engine, length = sys.argv[1:]
for i, task in enumerate(TASKS):
    env = make(task, 2, device=device, engine=engine, backend="torch", episode_length=int(length))
    env.restore(ss.Snapshot.load(f"{folder}/{i}.snapshot")[[3, 1]])
    actions = load_file(f"{folder}/{i}.actions")["actions"][:, [3, 1]]
    save_file({"future": flat(play(env, actions))}, f"{folder}/{i}.future")
"""


def contacts_in_plain_mujoco(env):
    """Of the first four envs, from its joint positions alone."""
    builder, task = ss.SceneBuilder(timestep=env.task.timestep), type(env.task)()
    task.device = "cpu"
    task.build(builder)
    model = compiled(builder)
    data, counts = mujoco.MjData(model), []
    for qpos in env.scene.simulation.engine.carried["qpos"][:4].tolist():
        data.qpos = qpos
        mujoco.mj_forward(model, data)
        counts.append(data.ncon)
    return np.array(counts)


def test_every_task_repeats_from_a_snapshot_here_and_in_a_new_process(physics, tmp_path):
    futures = []
    num_envs, length, steps = (4096, 150, 200) if physics["device"] == "cuda" else (4, 50, 50)
    for i, task in enumerate(TASKS):
        env = make(task, num_envs, episode_length=length, **physics)
        env.reset(seed=3)
        actions = random_actions(env, 30 + steps)
        for step in range(30):
            observation = env.step(0.2 * actions[step])[0]
            if in_contact := step > 10 and contacts_in_plain_mujoco(env)[[1, 3]].all():
                break
        assert in_contact or "Cartpole" in task  # in which nothing collides
        snapshot = env.snapshot()
        future, end = flat(play(env, actions[30:])), state_of(env.scene)
        assert future.isfinite().all() and env.episode.min() > 0

        assert_same_bits(env.restore(snapshot), observation)
        assert torch.equal(flat(play(env, actions[30:])), future)
        assert_same_bits(state_of(env.scene), end)
        snapshot.save(tmp_path / f"{i}.snapshot")
        save_file({"actions": actions[30:, :4].contiguous()}, tmp_path / f"{i}.actions")
        futures.append(future[[3, 1]])
        env.close()
    in_new_process(
        ELSEWHERE,
        tmp_path,
        physics["device"],
        physics["engine"],
        length,
        python=python_for(physics["device"]),
        check=True,
    )
    for i, future in enumerate(futures):
        assert_same_bits(load_file(tmp_path / f"{i}.future")["future"], future)


def busy_yard(num_envs, **options):
    """In contact, with forces, physics of its own, and a moved kinematic body."""
    yard = build_yard(num_envs, enable_all, **options)
    rng = ss.Random(5, num_envs, device=yard.scene.device)
    yard.box.set_mass(rng.uniform("mass", 0.2, 2))
    yard.box.set_friction(rng.uniform("friction", 0.1, 1))
    yard.box.set_force(rng.uniform("force", [0, 0, 0], [3, 3, 0]))
    yard.scene.set_gravity(rng.normal("gravity", [0, 0, -9.8]))
    yard.paddle.set_pose(ss.Pose(rng.uniform("paddle", [0.1, 0, 0.05], [0.12, 0, 0.05])))
    yard.crane.set_ctrl(rng.normal("ctrl", shape=2))
    yard.goal.set(rng.normal("goal", shape=3))
    yard.scene.step(30)
    assert yard.contact.touching[:, 0].any()
    return yard


def all_of(yard):
    readings = [yard.contact.force, yard.crane.actuator_forces, yard.box.mass, yard.box.force]
    return [*state_of(yard.scene), *readings]


@pytest.mark.grid
@pytest.mark.parametrize("selector", ["env_ids", "mask", "mask of rows", "only"])
def test_a_partial_restore_replays_two_envs_and_leaves_six(setup, selector):
    yard, untouched = busy_yard(8, **setup), busy_yard(8, **setup)
    snapshot, start = yard.scene.snapshot(), all_of(yard)
    for each in (yard, untouched):
        each.scene.step(20)
    future = all_of(yard)
    for each in (yard, untouched):
        each.box.set_mass(3.0)
        each.scene.step(5)

    mask = torch.isin(torch.arange(8), torch.tensor([5, 2]))
    if selector == "only":
        with yard.scene.only(mask):
            yard.scene.restore(snapshot)
    elif selector == "env_ids":
        yard.scene.restore(snapshot[[5, 2]], env_ids=[5, 2])
    else:
        yard.scene.restore(snapshot if selector == "mask" else snapshot[mask], mask=mask)
    assert_same_bits(all_of(yard), start, rows=[5, 2])
    for each in (yard, untouched):
        each.scene.step(20)
    assert_same_bits(all_of(yard), future, rows=[5, 2])
    assert_same_bits(all_of(yard), all_of(untouched), rows=[0, 1, 3, 4, 6, 7])


def test_a_snapshot_holds_writes_that_no_step_has_seen_and_reads_do_not_change_it(setup):
    read, unread = busy_yard(2, **setup), busy_yard(2, **setup)
    new = build_yard(3, enable_all, **setup)
    for yard in (read, unread):
        shake(yard)
    state_of(read.scene)
    assert torch.equal(read.scene.snapshot().data.rows, unread.scene.snapshot().data.rows)
    new.scene.restore(unread.scene.snapshot()[-1])
    for yard in (read, new):
        yard.scene.step(3)
    assert_same_bits(all_of(new), all_of(read), expected_rows=[1, 1, 1])


@pytest.mark.grid
@pytest.mark.parametrize("mode", MODES)
def test_an_env_restores_counters_fields_and_pending_resets(setup, mode):
    env, new = (make(Yard, n, autoreset_mode=mode, **setup) for n in (16, 18))
    env.reset(seed=2**64 - 1)
    actions = random_actions(env, 24)
    observation, _, terminated, *_ = play(env, actions[:10])[-1]
    assert terminated.any() and not terminated.all()
    snapshot, counters = env.snapshot(), (env.episode, env.episode_step)
    future = play(env, actions[10:])

    new.reset(seed=1)
    ids = list(range(17, 1, -1))
    assert_same_bits(new.restore(snapshot, env_ids=ids), observation, ids, ...)
    assert_same_bits((new.episode, new.episode_step), counters, ids, ...)
    padded = torch.nn.functional.pad(actions[10:].flip(1), (0, 0, 2, 0))
    assert_same_bits(play(new, padded), future, ids, ...)


def test_clones_repeat_or_branch(setup):
    env, clones = make(Yard, 5, ending=0, **setup), make(Yard, 3, ending=0, **setup)
    env.reset(seed=4)
    actions = random_actions(env, 5)
    play(env, actions[:2])
    snapshot, actions = env.snapshot()[3], actions[2:]
    future, same_actions = play(env, actions), actions[:, [3, 3, 3]]

    clones.restore(snapshot)
    assert_same_bits(play(clones, same_actions), future, expected_rows=[3, 3, 3])
    clones.reset(seed=9)
    clones.restore(snapshot, rng="own")
    assert clones.task.rng.seed == 9 and clones.episode_step.tolist() == [2, 2, 2]
    assert len(clones.task.yard.box.state.unique(dim=0)) == 1
    play(clones, same_actions)
    assert len(clones.task.yard.paddle.state.unique(dim=0)) == 3


def test_parameters_follow_a_whole_restore_only(device):
    env = make(Yard, 2, device=device)
    env.reset(seed=0)
    env.task.bonus.set(1)
    snapshot = env.snapshot()
    env.task.bonus.set(2)
    env.restore(snapshot[0], env_ids=0)
    assert env.task.bonus.value == 2
    env.restore(snapshot)
    assert env.task.bonus.value == 1


@pytest.mark.parametrize("dtype", [bool, int, float, torch.float64, torch.int32])
def test_fields_of_any_dtype_and_shape_go_through_a_file(device, dtype, tmp_path):
    builder = ss.SceneBuilder()
    fields = [builder.add_field(str(shape), shape, dtype=dtype) for shape in ((), 0, (2, 3))]
    builder.add_sphere("ball", 0.1)
    scene = builder.build(3, device=device)
    for field in fields:
        values = torch.arange(field.value.numel()).view_as(field.value)
        field.set(values % 2 * (2**40 + values) / 3 if dtype is not torch.int32 else -values)
    expected = [field.value for field in fields]
    scene.snapshot().save(tmp_path / "file")
    scene.reset()
    scene.restore(ss.Snapshot.load(tmp_path / "file"))
    assert_same_bits([field.value for field in fields], expected)
    assert_same_bits(load_file(tmp_path / "file")["state/fields/(2, 3)"], expected[2])


def test_a_single_env_has_snapshots():
    env = gym.make("tests/Yard-v0", device="cpu")
    observation, _ = env.reset(seed=0)
    snapshot, future = env.snapshot(), env.step(np.ones(4))
    assert_same_bits(env.restore(snapshot), observation)
    assert_same_bits(env.step(np.ones(4)), future)


@pytest.mark.cuda
def test_snapshot_and_restore_do_not_wait_and_cross_devices():
    env, on_cpu = make(Yard, 4, device="cuda"), make(Yard, 4, device="cpu", engine="mujoco_warp")
    env.reset(seed=0)
    for _ in range(2):  # the second captures a graph
        env.restore(env.snapshot())
    mask = torch.ones(4, dtype=torch.bool, device="cuda")
    with no_host_sync():
        snapshot = env.snapshot()
        env.restore(snapshot)
        env.restore(snapshot[1:2], mask=mask)
    on_cpu.restore(snapshot)
    assert_same_bits(on_cpu.task.yard.box.state[1], env.task.yard.box.state[3])


def test_a_pending_reset_is_dropped_where_there_is_no_next_step_reset():
    env = make(Yard, 1, episode_length=1, device="cpu")
    same_step = make(Yard, 1, autoreset_mode="SameStep", ending=0, device="cpu")
    env.reset(seed=0)
    env.step(torch.zeros(1, 4))
    same_step.restore(env.snapshot())
    env.restore(same_step.snapshot())
    env.step(torch.zeros(1, 4))
    assert (env.episode, env.episode_step) == (0, 2)


MACHINE = """
<mujoco>
  <asset>
    <mesh name="solid" vertex="0 0 0 .1 0 0 0 .1 0 0 0 .11"/>
    <mesh name="shown" vertex="0 0 0 .1 0 0 0 .1 0 0 0 .12"/>
  </asset>
  <worldbody>
    <site name="anchor" pos="0 0 1.5"/>
    <body pos="0 0 1">
      <inertial pos="0 0 0" mass="1" diaginertia=".1 .1 .1"/>
      <joint name="j" axis="0 1 0"/><site name="s" pos=".2 0 0"/>
      <geom type="mesh" mesh="solid" rgba="1 0 0 1"/>
      <geom type="mesh" mesh="shown" contype="0" conaffinity="0"/>
    </body>
  </worldbody>
  <tendon><spatial stiffness="3"><site site="anchor"/><site site="s"/></spatial></tendon>
  <actuator><general joint="j" dyntype="filter" dynprm=".1" delay=".02" nsample="8"/></actuator>
  <sensor><jointpos name="late" joint="j" delay=".01" nsample="4"/></sensor>
</mujoco>
"""


def machine(old="", new="", **options):
    builder = ss.SceneBuilder()
    robot = builder.add_articulation(
        "robot", mujoco.MjSpec.from_string(MACHINE.replace(old, new)), **options
    )
    return builder.build(1, device="cpu"), robot


def test_activations_and_delays_are_restored():
    (scene, robot), (new, copy) = machine(), machine()
    for ctrl in (1, -2, 3):
        robot.set_ctrl([ctrl])
        scene.step(2)
    new.restore(scene.snapshot())
    for _ in range(5):
        for each in (scene, new):
            each.step()
        assert_same_bits(*([x.qvel, x.sensors_map["late"].value] for x in (copy, robot)))


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"old": "1 0 0 1", "new": "0 1 0 1"}, None),
        ({"old": "0 .12", "new": "0 .2"}, None),
        ({"old": "0 .11", "new": "0 .2"}, "geom_"),
        ({"old": "0 0 1.5", "new": "0 0 1.6"}, "site_pos"),
        ({"old": 'delay=".02"', "new": 'delay=".03"'}, "actuator_delay"),
        ({"default_qpos": [0.1]}, "default_qpos"),
    ],
    ids=range(6),
)
def test_a_model_is_compared_by_its_physics(change, field):
    (scene, _), (changed, _) = machine(), machine(**change)
    scene.step()
    with pytest.raises(ValueError, match=field) if field else nullcontext():
        changed.restore(scene.snapshot())
    assert (changed.time > 0) == (field is None)


class Heavier(Yard):
    def build(self, builder):
        super().build(builder)
        builder.option.gravity = [0, 0, -10]


class Wider(Yard):
    def build(self, builder):
        super().build(builder)
        builder.add_field("more")
        builder.add_parameter("level", 0)


def snapshot_of(task, num_envs=4, **options):
    env = make(type("Yard", (task,), {}) if isinstance(task, type) else task, num_envs, **options)
    env.reset(seed=1)
    return env.snapshot()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda env: env.restore(snapshot_of(TASKS[0])), ValueError, "of the task simstate/Cart"),
        (lambda env: env.restore(env.scene.snapshot()), ValueError, "of a scene without a task"),
        (lambda env: env.scene.restore(env.snapshot()), ValueError, "of the task Yard"),
        (
            lambda env: env.restore(snapshot_of(Heavier, device="cpu")),
            ValueError,
            "model has changed.*opt.gravity",
        ),
        (
            lambda env: env.restore(snapshot_of(Wider, device="cpu")),
            ValueError,
            "fields/more, parameters/level",
        ),
        (
            lambda env: env.restore(snapshot_of(Yard, engine="mujoco_warp")),
            ValueError,
            "pass engine='mujoco_warp'",
        ),
        (lambda env: env.restore(snapshot_of(Yard, 3, device="cpu")), ValueError, r"\(4, .*\(3, "),
        (lambda env: env.restore(env.snapshot(), env_ids=[0, 1]), ValueError, r"snapshot\[env_ids"),
        (lambda env: env.restore(env.snapshot()[0], env_ids=4), IndexError, "out of range"),
        (lambda env: env.restore(env.snapshot(), rng="new"), ValueError, "rng must be one of"),
        (lambda env: env.restore("a.safetensors"), TypeError, "Snapshot.load"),
        (lambda env: env.snapshot()[4], IndexError, "out of range"),
        (lambda env: env.snapshot()[[True]], ValueError, r"shape \(4,\)"),
    ],
    ids=range(13),
)
def test_a_bad_restore_says_why_and_changes_nothing(call, error, message):
    env = make(Yard, 4, device="cpu")
    env.reset(seed=0)
    before = env.snapshot().data.rows
    with pytest.raises(error, match=message):
        call(env)
    assert torch.equal(env.snapshot().data.rows, before)


def test_an_env_that_was_never_reset_needs_a_whole_restore():
    env = make(Yard, 4, device="cpu")
    for call in (env.snapshot, lambda: env.restore(snapshot_of(Yard, 1, device="cpu"), env_ids=0)):
        with pytest.raises(gym.error.ResetNeeded):
            call()
