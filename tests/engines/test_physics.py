"""Forces and per-env physics, against known answers and against recompiled models."""

import math

import mujoco
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import (
    MODELS,
    Yard,
    add_yard,
    assert_close,
    assert_same_bits,
    body_state,
    build_yard,
    deterministic,
    enable_all,
    in_plain_mujoco,
    make,
    no_host_sync,
    play,
    random_actions,
    shake,
    state_of,
)
from promise import check_the_promise


def test_a_force_gives_f_over_m_and_lasts_until_the_next_write(setup):
    yard = build_yard(3, enable_all, **setup)
    box, scene = yard.box, yard.scene
    box.set_pose(ss.Pose.from_euler([0, 0, 5], [0.3, 0.6, 0.9]))
    box.set_mass([0.5, 2, 4])
    scene.set_gravity([0, 0, 0])
    box.set_force([1, 2, -3], mask=[True, True, False])
    box.set_torque([0, 0.01, 0], env_ids=[1, 2])
    assert_close(box.inertia, box.mass[:, None, None].cpu() * 0.01 / 6 * torch.eye(3))
    scene.step(10)
    scene.step(10)
    expected = 0.1 * torch.tensor([[2, 4, -6], [0.5, 1, -1.5], [0, 0, 0]])
    assert_close(box.linear_velocity, expected)
    assert_close(box.angular_velocity, [[0, 0, 0], [0, 0.3, 0], [0, 0.15, 0]])
    box.set_force([0, 0, 0])
    scene.step(10)
    assert_close(box.linear_velocity, expected)
    assert not box.projected_gravity.any()


def test_a_box_slides_or_sticks_on_a_slope_as_its_friction_says(setup):
    yard, angle = build_yard(6, enable_all, **setup), math.atan(0.5)
    down = torch.tensor([0, math.sin(angle), -math.cos(angle)])
    yard.scene.set_gravity(9.81 * down)
    yard.box.set_friction([0, 0.1, 0.3, 0.45, 0.55, 0.8])
    assert_close(yard.box.projected_gravity, down)
    yard.scene.step(100)
    friction = yard.box.friction.cpu().clamp(min=0.01)
    expected = 0.5 * 9.81 * (math.sin(angle) - friction * math.cos(angle)).clamp(min=0)
    assert_close(yard.box.linear_velocity[:, 1], expected, atol=0.03)
    assert yard.box.pose.p[4:, 1].abs().max() < 0.005


@pytest.mark.parametrize(
    "floor",
    [
        '<worldbody><geom name="floor" type="plane" size="1 1 1" priority="7" friction="2"/>',
        '<contact><pair geom1="floor" geom2="box" friction=".15 .15"/></contact>'
        '<worldbody><geom name="floor" type="plane" size="1 1 1"/>',
    ],
    ids=["priority", "pair"],
)
def test_a_friction_that_is_set_takes_effect_whatever_the_file_says(floor):
    box = '<geom name="box" type="box" size=".2 .2 .02" condim="1" friction="%s"/>'
    box %= 0.02 if "pair" in floor else 0.15
    xml = f'<mujoco>{floor}<body pos="0 0 .02"><freejoint/>{box}</body></worldbody></mujoco>'
    builder = ss.SceneBuilder()
    robot = builder.add_articulation("robot", mujoco.MjSpec.from_string(xml))
    builder.enable("friction", robot)
    scene = builder.build(3, device="cpu")
    robot.set_link_frictions([[0.05], [0.1]], env_ids=[0, 1])
    robot.set_linear_velocity([1, 0, 0])
    scene.step(100)
    assert_close(robot.linear_velocity[:, 0], 1 - 0.5 * 9.81 * robot.root_link.friction, atol=0.03)
    assert_close(robot.link_frictions, [[0.05], [0.1], [0.15]])


def test_every_setter_acts_as_a_recompiled_model_would(setup):
    yard = build_yard(2, enable_all, **setup)
    shake(yard)
    yard.crawler.set_pose(ss.Pose([0, 0, 5], yard.crawler.pose.q))
    yard.crawler.set_qpos([1.2, -1.1])  # beyond the limits, whose stiffness is a derived constant
    yard.scene.set_gravity([1, 2, -3], env_ids=1)
    references = []
    for robot, name, pushed in ((yard.crane, "boom", "hook"), (yard.crawler, "shin", "trunk")):
        spec, link = (
            mujoco.MjSpec.from_file(str(MODELS / f"{robot.name}.xml")),
            robot.links_map[name],
        )
        before, body = spec.compile().body(name), spec.body(name)
        body.explicitinertial, body.iquat, body.ipos = True, before.iquat, [0.05, 0.02, -0.03]
        body.mass, body.inertia = 7 * before.mass[0], 7 * before.inertia
        (joint,) = body.joints
        joint.armature, joint.damping[0], spec.option.gravity = 0.03, 0.4, [1, 2, -3]
        link.set_mass(7 * link.mass, mask=[False, True])
        link.set_center_of_mass(body.ipos, env_ids=1)
        robot.set_armature([0.03], joints=link.joint_names, env_ids=1)
        robot.set_damping([0.4], joints=link.joint_names, env_ids=1)
        robot.links_map[pushed].set_force([1, -2, 3])
        robot.links_map[pushed].set_torque([0.03, 0.02, 0.01])
        model, data = in_plain_mujoco(robot, 1, spec)
        data.body(pushed).xfrc_applied = [1, -2, 3, 0.03, 0.02, 0.01]
        references.append((robot, model, data))
    assert_close(yard.crawler.force, [1, -2, 3])
    assert_close(yard.crawler.torque, [0.03, 0.02, 0.01])
    yard.scene.step(20)
    for robot, model, data in references:
        mujoco.mj_step(model, data, 20)
        mujoco.mj_forward(model, data)
        for name, link in list(robot.links_map.items())[1:]:
            assert_close(link.state[1], body_state(model, data, name), atol=3e-4)


def test_a_box_with_its_mass_off_centre_turns_about_that(physics):
    yard = build_yard(1, enable_all, **physics)
    yard.scene.set_gravity([0, 0, 0])
    yard.box.set_center_of_mass([0.04, 0, 0])
    yard.box.set_state([0, 0, 5, 1, 0, 0, 0, 0, -0.04, 0, 0, 0, 1])
    yard.scene.step(200)
    assert_close(yard.box.pose.p + yard.box.pose.rotate([0.04, 0, 0]), [0.04, 0, 5], atol=3e-4)
    assert_close(yard.box.pose.to_euler(), [0, 0, 1], atol=3e-3)


def test_a_mass_write_in_env_1_leaves_env_0s_bits(setup):
    def run(mass):
        yard = build_yard(2, enable_all, **setup)
        yard.crawler.set_ctrl([1, -1])
        for step in range(4):
            if mass and step:
                yard.crawler.links_map["thigh"].set_mass(mass * step, env_ids=1)
            yard.scene.step(15)
        return [*state_of(yard.scene), yard.contact.force]

    written, untouched = run(3), run(None)
    assert_same_bits(written, untouched, rows=0)
    assert not torch.equal(written[0][1], untouched[0][1])


def test_a_scene_that_enables_nothing_keeps_nothing_per_env(physics):
    yard = build_yard(4, **physics)
    assert yard.scene.simulation.buffers.physics.matrix.numel() == 0
    assert yard.scene.simulation.engine._physics.fields == []
    assert_close(yard.box.mass, 0.5)
    assert_close(yard.scene.gravity, [0, 0, -9.81])


class VariedYard(Yard):
    """Scales the masses that it reads, and changes physics between substeps too."""

    def build(self, builder):
        super().build(builder)
        enable_all(builder, self.yard)
        self.tool = builder.add_site("tool", "crane/tip", pose=ss.Pose([0.1, 0, 0]))

    def reset(self):
        super().reset()
        yard, rng = self.yard, self.rng
        yard.box.set_mass(yard.box.mass * rng.uniform("mass", 0.8, 1.2))
        yard.crane.set_link_masses(yard.crane.link_masses * rng.uniform("masses", 0.8, 1.2, 5))
        yard.box.set_friction(rng.uniform("friction", 0.2, 1))
        yard.crawler.set_damping(rng.uniform("damping", shape=2))
        self.scene.set_gravity(rng.normal("gravity", [0, 0, -9.81], 0.3))

    def after_substep(self, i):
        self.yard.crawler.set_force(self.rng.normal("push", shape=3))
        self.yard.crawler.set_armature(self.rng.uniform("armature", 0, 0.1, shape=2))

    def observe(self):
        yard = self.yard
        parts = [yard.contact.force, yard.contact.touching, yard.crane.actuator_forces]
        parts += [self.tool.state, self.tool.jacobian, yard.crawler.mass_matrix, yard.box.inertia]
        sensed = torch.cat([part.flatten(1) for part in parts], dim=1)
        return {**super().observe(), "sensed": sensed}


def test_mass_does_not_compound_over_many_resets(physics):
    resets = 1000 if physics["device"] == "cuda" else 100
    env = make(VariedYard, 4000 // resets, **physics)
    env.reset(seed=0)
    masses = []
    for _ in range(resets):
        env.reset()
        masses.append(env.task.yard.box.mass)
    masses = torch.stack(masses)
    assert 0.4 <= masses.min() < 0.405 and 0.595 < masses.max() <= 0.6


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_promise_holds_with_everything_on(physics, mode):
    check_the_promise(VariedYard, 19, 20, alone=(0, 18), autoreset_mode=mode, **physics)


def test_constants_follow_a_write_between_substeps(physics):
    class Heavier(VariedYard):
        def before_substep(self, i):
            pass

        def after_substep(self, i):
            if i == 0:
                self.yard.box.set_mass(50)

    by_task, by_hand = (make(Heavier, 2, ending=0, **physics) for _ in range(2))
    for env in (by_task, by_hand):
        env.reset(seed=0)
        env.task.yard.box.set_pose(ss.Pose([0, 0, 0.045]))
    by_task.step(torch.zeros(2, 4))
    by_hand.scene.step()
    by_hand.task.yard.box.set_mass(50)
    by_hand.scene.step()
    assert_same_bits(by_task.task.yard.box.state, by_hand.task.yard.box.state)


@pytest.mark.parametrize("growth", [None, 2.0])
def test_constants_follow_a_rollouts_snapshot_and_the_writes_of_its_hooks(growth, physics):
    class Growing(VariedYard):
        def after_substep(self, i):
            pass

        def evaluate(self):
            if growth:
                self.yard.box.set_mass(self.yard.box.mass * growth)
            return super().evaluate()

    plant, planner = (make(Growing, 2, ending=0, **physics) for _ in range(2))
    actions = random_actions(plant, 3)
    planner.reset(seed=9)
    for seed in range(3):  # on a GPU the third is a replay
        plant.reset(seed=seed)
        plant.task.yard.box.set_pose(ss.Pose([0, 0, 0.045]))
        result = planner.rollout(plant.snapshot(), actions)
        play(plant, actions)
        assert_same_bits(result.snapshot.data.rows, plant.snapshot().data.rows)
    plant.reset(seed=9)
    assert_same_bits(play(planner, actions), play(plant, actions))


@pytest.mark.cuda
def test_none_of_it_waits_for_the_device():
    env = make(VariedYard, 8, device="cuda", graph=False)
    env.reset(seed=0)
    actions = random_actions(env, 3)
    env.step(actions[0])
    with no_host_sync():
        observation, *_ = env.step(actions[1])
        env.task.yard.box.set_mass(2.0, env_ids=[3])
    assert observation["sensed"].isfinite().all() and env.task.yard.box.mass[3] == 2


@pytest.mark.parametrize("flag", [False, True])
def test_selections_agree(device, backend, flag):
    yard = build_yard(4, enable_all, device=device, backend=backend)
    box, expected = yard.box, [0.5, 2, 0.5, 3]
    for write in (
        lambda: box.set_mass([-1, 2, math.nan, 3], mask=[False, True, False, True]),
        lambda: box.set_mass([2, 3], mask=[False, True, False, True]),
        lambda: box.set_mass(np.array([9, 2, 3]), env_ids=[3, 1, -1]),
        lambda: box.set_mass(torch.tensor([2, 3], device=device), env_ids=slice(1, None, 2)),
    ):
        yard.scene.reset()
        with deterministic(flag):
            write()
        assert box.mass.tolist() == expected
    with yard.scene.only([True, False, False, False]), torch.inference_mode():
        yard.crawler.set_link_masses([4, 5], links=["shin", "tr.*"])
    yard.crawler.set_link_masses([6, 7], links=["shin", "tr.*"], env_ids=1)
    assert yard.crawler.link_masses[:2, [0, 2]].tolist() == [[5, 4], [7, 6]]
    yard.scene.check()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (
            lambda y: y.box.set_mass([1, -2]),
            "box.mass must be finite and positive, got -2 for env 1",
        ),
        (lambda y: y.box.set_mass(0), "positive, got 0"),
        (lambda y: y.box.set_mass(math.inf), "got inf"),
        (lambda y: y.box.set_mass([1, 2, 3]), r"shape \(\).*got \(3,\)"),
        (lambda y: y.box.set_friction(-0.1), "box.friction must be finite and not negative"),
        (lambda y: y.box.set_center_of_mass([0, math.nan, 0]), "finite, got nan"),
        (lambda y: y.crawler.set_armature([1, -1]), "crawler.armature"),
        (lambda y: y.paddle.set_mass(1), r"builder.enable\('mass', 'paddle'\)"),
        (lambda y: y.crane.links_map["boom"].set_torque([0, 0, 1]), r"\('force', 'crane/boom'\)"),
    ],
)
def test_a_bad_value_is_refused_and_nothing_is_written(device, write, message):
    yard = build_yard(2, enable_all, device=device)
    before = yard.scene.simulation.buffers.physics.matrix.clone()
    with pytest.raises(ValueError, match=message):
        write(yard)
    assert_same_bits(yard.scene.simulation.buffers.physics.matrix, before)


@pytest.mark.parametrize(
    ("what", "on", "error", "message"),
    [
        (["mass", "weight"], "box", ValueError, "one of .*'mass', .*'force'.*'weight'"),
        ("mass", None, TypeError, "second argument"),
        (["mass", "damping"], "box", TypeError, "takes an articulation"),
        ("force", "paddle", ValueError, "kinematic"),
        ("force", "crane", ValueError, "fixed; enable one of its links"),
        ("friction", "ground", ValueError, "what touches it"),
        ("sensor", "box", TypeError, "sensors"),
    ],
)
def test_a_bad_declaration_enables_nothing(what, on, error, message):
    builder = ss.SceneBuilder()
    add_yard(builder)
    with pytest.raises(error, match=message):
        builder.enable(what, on)
    scene = builder.build(1, device="cpu")
    assert scene.simulation.buffers.physics.matrix.numel() == 0
    with pytest.raises(ValueError, match=r"builder.enable\('gravity'\)"):
        scene.set_gravity([0, 0, 0])


def test_the_same_force_before_and_after_a_reset_acts_both_times(setup):
    yard = build_yard(1, enable_all, **setup)
    for _ in range(2):
        yard.box.set_force([0, 0, 0.5 * 10.81])
        yard.box.set_pose(ss.Pose([0, 0, 1]))
        yard.scene.step(20)
        assert_close(yard.box.linear_velocity, [0, 0, 0.1])
        yard.scene.reset()
