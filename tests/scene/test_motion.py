"""`restore(only="motion")` between scenes that differ, and `Snapshot.cat`."""

from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import robots
import simstate as ss
import stored_corrections
from helpers import (
    MODELS,
    Yard,
    assert_close,
    assert_same_bits,
    body_state,
    build_yard,
    enable_all,
    in_plain_mujoco,
    make,
    no_host_sync,
    play,
    random_actions,
    shake,
)

STORED = Path(__file__).parents[1] / "stored"
C = {"device": "cpu", "engine": "mujoco"}
JOINT = (
    '<body name="{0}" pos="{2} 0 0"><joint name="{0}" type="{1}" axis="0 1 0"/>'
    '<geom size="0.1" pos="0.1 0 0" contype="0" conaffinity="0"/></body>'
)


def moving_yard(num_envs, seed=0, declare=None, **options):
    yard = build_yard(num_envs, declare, **options)
    shake(yard, seed)
    rng = ss.Random(seed, num_envs, device=yard.scene.device)
    yard.crawler.set_pose(ss.Pose([0, -2, 0.1], rng.yaw("yaw")))
    yard.paddle.set_pose(ss.Pose(rng.uniform("paddle", 1, 2, shape=3)))
    yard.box.set_linear_velocity(rng.normal("box", shape=3))
    for robot in (yard.crane, yard.crawler):
        robot.set_ctrl(rng.normal(f"{robot.name} ctrl", shape=2))
    yard.scene.step(3)
    return yard


def motion_of(scene, names=("crane", "box", "crawler", "paddle")):
    found = []
    for name in names:
        robot = scene.articulations.get(name)
        found += [robot.state, robot.qpos, robot.qvel, robot.ctrl] if robot else []
        found += [] if robot else [scene.actors[name].state]
    return found


def everything(scene):
    return scene.snapshot().data.parts()


def arm(joints, actuators="", num_envs=2, **options):
    """A scene of one robot, whose `joints` are pairs of a name and a type."""
    bodies = "".join(JOINT.format(*joint, ord(joint[0]) % 8) for joint in joints)
    text = f"<mujoco><worldbody><body>{bodies}</body></worldbody><actuator>{actuators}</actuator>"
    builder = ss.SceneBuilder(**options)
    robot = builder.add_articulation("arm", mujoco.MjSpec.from_string(text + "</mujoco>"))
    return builder.build(num_envs, **C), robot


def test_the_same_model_goes_on_bit_for_bit_whatever_it_did_before(setup):
    plant = moving_yard(3, 0, **setup)
    planner = moving_yard(3, 1, **setup)
    planner.box.set_linear_velocity([np.nan, 0, 0], env_ids=1)
    planner.scene.step(2)
    planner.scene.restore(plant.scene.snapshot(), only="motion")
    assert not planner.scene.time.any()
    before = motion_of(plant.scene)
    for yard in (plant, planner):
        yard.scene.step(5)
    assert_same_bits(motion_of(planner.scene), motion_of(plant.scene))
    assert not torch.equal(before[1], plant.crane.qpos)


def test_physics_fields_and_other_envs_stay_and_sensors_start_anew(physics):
    plant = moving_yard(2, 0, **C)
    used, new = moving_yard(4, 1, enable_all, **physics), build_yard(4, enable_all, **physics)
    used.box.set_pose(ss.Pose([0, 0, 0.049]))
    used.scene.step(2)
    assert used.contact.touching[:, 0].any() and used.crane.actuator_forces.any()
    for yard in (used, new):
        yard.box.set_mass([1, 2, 3, 4])
        yard.goal.set([7, 8, 9])
    before = everything(used.scene)
    for yard in (used, new):
        yard.scene.restore(plant.scene.snapshot(), env_ids=[3, 0], only="motion")

    assert_same_bits(motion_of(used.scene), motion_of(plant.scene), [3, 0], ...)
    assert_same_bits(everything(used.scene), everything(new.scene), [3, 0])
    assert_same_bits(everything(used.scene), before, [1, 2])
    assert used.box.mass.tolist() == [1, 2, 3, 4] and used.goal.value[0].tolist() == [7, 8, 9]
    assert not used.contact.touching[[3, 0]].any()
    tip = body_state(*in_plain_mujoco(plant.crane, 1), "tip")
    assert_close(used.crane.links_map["tip"].state[0], tip)
    for yard in (used, new):
        yard.scene.step(3)
    assert_same_bits(everything(used.scene), everything(new.scene), [3, 0])


def test_it_crosses_engines_and_devices_both_ways_with_the_activations(device):
    warp = {"device": device, "engine": "mujoco_warp"}
    for source, target in ((C, warp), (warp, C)):
        plant, planner = moving_yard(3, 0, **source), moving_yard(3, 1, **target)
        planner.scene.restore(plant.scene.snapshot(), only="motion")
        assert_same_bits(motion_of(planner.scene), motion_of(plant.scene))
        ours, theirs = everything(planner.scene), everything(plant.scene)
        for name in ("engine/act", "engine/qpos", "engine/qacc_warmstart"):
            assert theirs[name].any() and ours[name].dtype != theirs[name].dtype
            assert_same_bits(ours[name], theirs[name].astype(ours[name].dtype))
        for yard in (plant, planner):
            yard.scene.step(3)
        assert_close(planner.scene.qpos, plant.scene.qpos, atol=1e-4)


def test_another_mass_timestep_and_order_and_fewer_bodies_follow_plain_mujoco():
    plant = moving_yard(3, **C)
    builder = ss.SceneBuilder(timestep=0.002)
    builder.add_box("box", 0.05, mass=9, kinematic=True)
    builder.add_articulation("crawler", MODELS / "crawler.xml")
    spec = mujoco.MjSpec.from_file(str(MODELS / "crane.xml"))
    spec.body("carriage").geoms[0].mass = 3
    crane = builder.add_articulation("crane", spec)
    gain = builder.add_parameter("gain", 2.0)
    scene = builder.build(5, **C)
    scene.restore(plant.scene.snapshot()[2], only="motion")

    both = ("crane", "crawler")
    assert_same_bits(motion_of(scene, both), motion_of(plant.scene, both), 4, 2)
    assert_same_bits(scene.actors["box"].state[0, :7], plant.box.state[2, :7])
    assert not scene.actors["box"].state[:, 7:].any() and gain.value == 2
    model, data = in_plain_mujoco(plant.crane, 2, spec)
    model.opt.timestep = 0.002
    data.act = everything(plant.scene)["engine/act"][2]
    mujoco.mj_step(model, data, 20)
    scene.step(20)
    assert_close(crane.qvel, data.qvel)


def test_selections_are_a_setters():
    snapshot = moving_yard(4, **C).scene.snapshot()
    wanted = snapshot.data.parts()["qpos/crane"]
    yard = build_yard(4, **C)
    start = yard.crane.default_qpos.numpy()
    mask = [True, False, False, True]
    for rows, selection, scope, expected in [
        (snapshot, {"mask": mask}, [True] * 4, [0, None, None, 3]),
        (snapshot[[2, 1]], {"mask": mask}, [True] * 4, [2, None, None, 1]),
        (snapshot[:3], {"env_ids": [1, -1, 1]}, [True] * 4, [None, 2, None, 1]),
        (snapshot[1], {}, mask, [1, None, None, 1]),
        (snapshot[1], {"env_ids": []}, mask, [None] * 4),
    ]:
        yard.scene.reset()
        with yard.scene.only(scope):
            yard.scene.restore(rows, only="motion", **selection)
        expected = np.stack([start if i is None else wanted[i] for i in expected])
        assert_same_bits(yard.crane.qpos, expected)


def test_joints_and_actuators_go_by_name_also_through_a_file(tmp_path):
    servos = ['<intvelocity joint="a" kp="5" actrange="-9 9"/>', '<motor joint="b"/>']
    servos.append('<position name="c" joint="b" timeconst="0.1"/>')
    joints = [("a", "hinge"), ("b", "slide"), ("c", "ball")]
    scene, plant = arm(joints, "".join(servos))
    other, planner = arm(joints[::-1], "".join(servos[::-1]))
    plant.set_ctrl([[1, 2, 3], [4, 5, 6]])
    scene.step(10)
    scene.snapshot().save(tmp_path / "file")
    other.restore(ss.Snapshot.load(tmp_path / "file"), only="motion")
    assert planner.joint_names == ["c", "b", "a"] and planner.ctrl[1].tolist() == [6, 5, 4]
    assert_same_bits(planner.get_qpos(["a", "b", "c"]), plant.qpos)
    for each in (scene, other):
        each.step(10)
    assert_close(planner.get_qvel(["a", "b", "c"]), plant.qvel, atol=1e-6)


def test_a_delay_or_filter_that_the_snapshot_lacks_has_always_held_the_control():
    joints = [("a", "slide"), ("b", "slide")]
    scene, plant = arm(joints, '<motor joint="a"/><motor joint="b"/>')
    slow = '<motor joint="a" delay="0.02" nsample="4"/><general joint="b" dyntype="filter"/>'
    other, planner = arm(joints, slow)
    plant.set_ctrl([[1, 2], [3, 4]])
    planner.set_ctrl([-50, 50])
    for each in (scene, other):
        each.step(7)
    other.restore(scene.snapshot(), only="motion")
    for each in (scene, other):
        each.step(7)
    assert_close(planner.qvel, plant.qvel, atol=1e-7)
    assert plant.qvel.all()


def test_a_control_of_another_kind_is_not_taken_and_warns_once(recwarn):
    joints = [("a", "hinge"), ("b", "hinge")]
    scene, plant = arm(joints, '<motor joint="a"/><motor joint="b"/>')
    other, planner = arm(joints, '<position joint="a"/><motor joint="b"/>')
    plant.set_ctrl([30, 40])
    planner.set_ctrl([1, 1])
    for _ in range(2):
        other.restore(scene.snapshot(), only="motion")
    assert planner.ctrl.tolist() == [[0, 40]] * 2
    assert len(recwarn) == 1 and "no control for arm/a (position servo)," in str(recwarn[0].message)
    assert recwarn[0].filename == __file__


def spring():
    joint = '<joint name="j" type="slide" axis="1 0 0" stiffness="50" springyield="0.1"/>'
    model = stored_corrections.mjcf(f'<body>{joint}<geom size="0.1" mass="1"/></body>')
    builder = ss.SceneBuilder()
    robot = builder.add_articulation("spring", model)
    return builder.build(1, **C), robot


@pytest.mark.parametrize("only", [None, "motion"])
def test_a_plastic_spring_is_restored_as_far_as_it_had_yielded(only):
    scene, robot = spring()
    robot.set_qvel([2])
    scene.step(20)
    snapshot = scene.snapshot()
    scene.step(40)
    expected = robot.qpos
    assert snapshot.data.parts()["engine/plastic"].all()
    scene.restore(snapshot, only=only)
    scene.step(40)
    assert_same_bits(robot.qpos, expected)

    older = STORED / "snapshot-v2-plastic.safetensors"  # which holds none
    scene.restore(ss.Snapshot.load(older), only=only)
    assert_same_bits(robot.qpos, load_file(older)["state/qpos/spring"])
    assert not everything(scene)["engine/plastic"].any()


def test_a_base_that_its_file_pins_to_the_world_stays():
    scenes = []
    for x in (0, 1):
        builder = ss.SceneBuilder()
        file = MODELS / "kitchen_sink" / "scene.xml"
        robot = builder.add_articulation("sink", file, pose=ss.Pose([x, 0, 1]), keyframe=x)
        scenes.append(builder.build(1, **C))
    scenes[1].restore(scenes[0].snapshot(), only="motion")
    assert robot.pose.p.tolist() == [[1, 0, 1]]
    assert_same_bits(robot.qpos[0], robot.keyframes["bent"])


@pytest.mark.filterwarnings("ignore:.* was mended")
def test_a_panda_with_other_gains_takes_the_plants_motion():
    def build(kp, num_envs):
        builder = ss.SceneBuilder()
        panda = robots.add(builder, "panda")
        builder.add_position_servos(panda, kp=kp, kd=100, max_delay=2)
        return builder.build(num_envs, **C), panda

    (scene, plant), (other, planner) = build(1000, 1), build(300, 3)
    plant.set_ctrl(plant.ctrl + 0.02)
    scene.step(10)
    other.restore(scene.snapshot(), only="motion")
    assert_same_bits(motion_of(other, ["panda"]), motion_of(scene, ["panda"]), 2, 0)
    tool = planner.links_map[robots.TOOLS["panda"]]
    assert_close(tool.pose.p, robots.tool_poses("panda", plant.qpos).p)


@pytest.mark.parametrize(
    ("joints", "message"),
    [
        ([("a", "hinge")], r"'arm' has other joints.*: it lacks b \(hinge\)$"),
        ([("a", "hinge"), ("c", "hinge")], r"it lacks b \(hinge\), and has c \(hinge\)"),
        ([("a", "hinge"), ("b", "slide")], r"it lacks b \(hinge\), and has b \(slide\)"),
        ([("a", "hinge"), ("b", "hinge"), ("c", "ball")], r": it has c \(ball\)"),
        ([], "its qpos has 0 numbers, and not 2"),
    ],
)
def test_other_joints_are_refused_and_nothing_changes(joints, message):
    scene, _ = arm([("a", "hinge"), ("b", "hinge")])
    scene.step(3)
    before = everything(scene)
    with pytest.raises(ValueError, match=message):
        scene.restore(arm(joints)[0].snapshot(), only="motion")
    assert_same_bits(everything(scene), before)


def test_bad_arguments_are_refused_and_nothing_changes():
    scene = moving_yard(3, **C).scene
    snapshot = build_yard(3, **C).scene.snapshot()
    before = everything(scene)
    lacking = r"lacks Articulation\('crane'\).* Actor\('box'\).* actors are: arm"
    for error, message, rows, options in [
        (ValueError, lacking, arm([])[0].snapshot(), {}),
        (ValueError, "only must be one of .* got 'pose'", snapshot, {"only": "pose"}),
        (ValueError, "A snapshot has a row per env", snapshot[:2], {}),
        (IndexError, "env_ids holds 3", snapshot[0], {"env_ids": [0, 3]}),
        (TypeError, "takes a simstate.Snapshot, got str", "file", {}),
    ]:
        with pytest.raises(error, match=message):
            scene.restore(rows, **{"only": "motion"} | options)
    assert_same_bits(everything(scene), before)


@pytest.mark.filterwarnings("ignore:.*fault")
def test_an_env_of_another_task_keeps_its_seed_and_forgets_its_end():
    class Planner(Yard):
        timestep = 0.01

    plant, planner = make(Yard, 2, **C), make(Planner, 2, ending=1, on_fault="ignore", **C)
    plant.reset(seed=1)
    planner.reset(seed=2)
    play(plant, random_actions(plant, 2))
    planner.step(torch.tensor([[np.nan] * 4, [0] * 4]))
    faulted = planner.snapshot()
    before = faulted.data.parts()
    assert before["env/fault"][0] and before["env/awaits_reset"].all() and before["env/step"].all()

    planner.runner.state.restore(plant.snapshot(), None, None, only="motion")
    after = planner.snapshot().data.parts()
    assert_same_bits(motion_of(planner.scene), motion_of(plant.scene))
    assert not any(after[f"env/{name}"].any() for name in ("fault", "awaits_reset", "step"))
    kept = ["env/seed", "env/global_id", "env/episode", "fields/goal", "fields/steps"]
    assert_same_bits([after[name] for name in kept], [before[name] for name in kept])

    planner.runner.state.restore(faulted, None, None, only="motion")
    assert_same_bits(planner.snapshot().data.parts()["env/fault"], before["env/fault"])


@pytest.mark.parametrize("name", ["v1-mujoco", "v1-mujoco_warp", "v2-mujoco", "v2-pictures"])
def test_a_file_of_each_version_gives_its_motion_to_another_model(name):
    path = STORED / f"snapshot-{name}.safetensors"
    builder = ss.SceneBuilder()
    ball = builder.add_box("ball", 0.3, mass=5)
    builder.build(2, **C).restore(ss.Snapshot.load(path), only="motion")
    assert_same_bits(ball.state, load_file(path)["state/bodies/ball"])


def test_a_stored_file_with_labels_is_matched_by_them():
    """It has the joints a and b at 0.25 and 0.5, and their motors at 1 and 2."""
    snapshot = ss.Snapshot.load(STORED / "snapshot-v2-labels.safetensors")
    scene, robot = arm([("b", "slide"), ("a", "hinge")], '<motor joint="b"/><motor joint="a"/>')
    scene.restore(snapshot, only="motion")
    assert robot.qpos[0].tolist() == [0.5, 0.25] and robot.ctrl[0].tolist() == [2, 1]


@pytest.mark.filterwarnings("ignore:.* was mended")
@pytest.mark.parametrize("kind", ["Prop", "Room", "Pair", "Carried", "Misread", "Stairs"])
def test_a_file_of_a_model_that_was_read_wrongly_gives_what_a_whole_restore_does(kind):
    snapshot = ss.Snapshot.load(STORED / "corrected" / kind.lower() / "snapshot.safetensors")
    task = getattr(stored_corrections, kind)
    whole, heavier = make(task, 2, **C), make(task, 2, mass=2, **C)
    whole.restore(snapshot)
    heavier.scene.restore(snapshot, only="motion")
    names = [*whole.scene.articulations, *whole.scene.actors]
    assert_same_bits(motion_of(heavier.scene, names), motion_of(whole.scene, names))


def test_a_file_without_labels_is_checked_by_its_number_of_joints():
    snapshot = ss.Snapshot.load(STORED / "corrected" / "lid" / "snapshot.safetensors")
    builder = ss.SceneBuilder()
    builder.add_articulation("robot", MODELS / "crawler.xml")
    with pytest.raises(ValueError, match="other joints.*its qpos has 1 numbers, and not 2"):
        builder.build(2, **C).restore(snapshot, only="motion")


@pytest.mark.cuda
def test_on_a_gpu_it_does_not_wait_and_replays_in_a_graph():
    plant, planner = moving_yard(2, device="cuda"), moving_yard(64, 1, device="cuda")
    snapshot = plant.scene.snapshot()[1]
    planner.scene.restore(plant.scene.snapshot()[0], only="motion")
    mask = torch.arange(64, device="cuda") % 2 == 1
    with no_host_sync():
        planner.scene.restore(snapshot, mask=mask, only="motion")
    assert_same_bits(motion_of(planner.scene), motion_of(plant.scene), slice(2, 4), ...)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        planner.scene.restore(snapshot, only="motion")
    planner.scene.step(2)
    graph.replay()
    assert_same_bits(motion_of(planner.scene), motion_of(plant.scene), 62, 1)


def test_cat_joins_rows_that_restore_and_go_on(device, tmp_path):
    scene = moving_yard(2, device=device).scene
    first = scene.snapshot()
    scene.step(2)
    after_first = everything(scene)
    scene.snapshot().save(tmp_path / "second")
    scene.step(2)
    joined = ss.Snapshot.cat(x for x in (first[1], ss.Snapshot.load(tmp_path / "second")))
    assert len(joined) == 3 and joined.data.rows.device == scene.device

    wide = build_yard(3, device=device).scene
    wide.restore(joined)
    wide.step(2)
    assert_same_bits(everything(wide), after_first, 0, 1)
    assert_same_bits(everything(wide), everything(scene), slice(1, 3), ...)


def test_cat_says_what_does_not_fit():
    env = make(Yard, 2, **C)
    env.reset(seed=0)
    first = env.snapshot()
    assert len(ss.Snapshot.cat([first, env.snapshot()])) == 4
    env.task.bonus.set(1)
    yard = build_yard(1, **C).scene.snapshot()
    fielded = build_yard(1, lambda builder, _: builder.add_field("more"), **C).scene.snapshot()
    versions = [("a", 0.01), ("a", 0.02), ("i", 0.01)]
    arms = [arm([(name, "hinge")], timestep=step)[0].snapshot() for name, step in versions]
    names = ["v1-mujoco", "v1-mujoco_warp", "v2-mujoco"]
    old = [ss.Snapshot.load(STORED / f"snapshot-{name}.safetensors") for name in names]
    for error, message, snapshots in [
        (ValueError, "at least one snapshot", []),
        (TypeError, "a list of snapshots, got Snapshot", first),
        (TypeError, "item 1 is 'file'", [first, "file"]),
        (ValueError, "snapshot 2 .* the parameter bonus", [first, first, env.snapshot()]),
        (ValueError, "of a scene without a task, and the first is of the task", [first, yard]),
        (ValueError, "scene differs in fields/more", [yard, fielded]),
        (ValueError, "model differs in opt.timestep", arms[:2]),
        (ValueError, "have other names", arms[::2]),
        (ValueError, "engine 'mujoco_warp', and the first is of 'mujoco'", old[:2]),
        (ValueError, "another release", old[::2]),
    ]:
        with pytest.raises(error, match=message):
            ss.Snapshot.cat(snapshots)
