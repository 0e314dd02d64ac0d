"""Contact forces, against weights and against MuJoCo's own list of contacts."""

import mujoco
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import add_yard, assert_close, assert_same_bits, build_yard, compiled, enable_all


def test_a_resting_box_feels_its_own_weight_in_each_env(setup):
    yard = build_yard(8, enable_all, **setup)
    mass = ss.Random(0, 8, device=yard.scene.device).uniform("mass", 0.05, 20)
    yard.box.set_mass(mass)
    yard.scene.step(150)
    assert_close(yard.contact.force[:, 0] / mass[:, None], [0, 0, 9.81], atol=2e-3)
    assert yard.contact.touching.all() and yard.contact.touching.shape == (8, 2)
    # It sinks as far whatever it weighs, but only if the derived constants followed the mass.
    assert_close(yard.box.pose.p[:, 2], yard.box.pose.p[0, 2], atol=2e-6)


@pytest.mark.parametrize("env", [0, 1])
def test_a_reset_clears_a_contact_at_once_and_only_there(setup, env):
    yard = build_yard(3, enable_all, **setup)
    yard.scene.step(100)
    before, others = yard.contact.force, [i for i in range(3) if i != env]
    yard.scene.reset(env_ids=env)
    yard.box.set_pose(ss.Pose([0, 0, 1]), env_ids=env)
    assert yard.crane.links_map["tip"].pose.p.any()  # a refresh must not bring any back
    assert not yard.contact.force[env].any() and not yard.contact.touching[env].any()
    assert_same_bits(yard.contact.force, before, rows=others)
    yard.scene.step()
    assert yard.contact.touching[:, 0].tolist() == [i != env for i in range(3)]
    assert not yard.contact.force[env, 0].any()
    assert_close(yard.contact.force[others, 0], [0, 0, 0.5 * 9.81], atol=0.01)


def test_forces_in_a_stack_by_who_exerts_them(physics):
    builder = ss.SceneBuilder()
    builder.add_ground()
    low, high = (
        builder.add_box(f"box{i}", 0.05, mass=1 + i, pose=ss.Pose([0, 0, 0.05 + i / 10]))
        for i in (0, 1)
    )
    cases = [
        (low, None, 1),
        (low, "ground", 3),
        (low, high, -2),
        ("box1", "box0", 2),
        (high, "ground", 0),
        ("ground", None, -3),
        (low, [high, "ground"], 1),
        ([low, high], None, [1, 2]),
        ([[low, high]], None, [3]),
        ([high, low], "ground", [0, 3]),
    ]
    contacts = [builder.add_contact(f"c{i}", a, against=b) for i, (a, b, _) in enumerate(cases)]
    builder.build(3, **physics).step(300)
    for contact, (*_, kg) in zip(contacts, cases, strict=True):
        kg = torch.tensor(kg)
        assert contact.force.shape == (3, *kg.shape, 3)
        assert_close(contact.force, kg[..., None] * torch.tensor([0, 0, 9.81]), atol=0.02)
        assert_close(contact.total_force, [0, 0, 9.81 * kg.sum()], atol=0.02)
        assert (contact.touching.cpu() == (kg != 0)).all()


@pytest.mark.parametrize("cone", ["pyramidal", "elliptic"])
def test_forces_with_friction_equal_mujocos(physics, cone):
    builder = ss.SceneBuilder()
    builder.option.cone = getattr(mujoco.mjtCone, f"mjCONE_{cone.upper()}")
    yard = add_yard(builder)
    links = yard.crawler.find_links(".*")
    each, whole = builder.add_contact("each", links), builder.add_contact("whole", yard.crawler)
    model = compiled(builder)
    scene, data = builder.build(2, **physics), mujoco.MjData(model)
    root, hip = data.joint(model.body("crawler/trunk").jntadr[0]), data.joint("crawler/hip")
    root.qpos[2], root.qvel[:3], hip.qpos = 0.095, [1, 0.5, -0.25], 3.0  # the shin hits the trunk
    yard.crawler.set_state([*root.qpos, *root.qvel])
    yard.crawler.set_qpos(hip.qpos, joints="hip")
    scene.step()
    mujoco.mj_forward(model, data)

    expected, wrench = np.zeros((model.nbody, 3)), np.zeros(6)
    for i, contact in enumerate(data.contact):
        mujoco.mj_contactForce(model, data, i, wrench)
        force = wrench[:3] @ contact.frame.reshape(3, 3)
        expected[model.geom_bodyid[contact.geom]] += [-force, force]
    expected = expected[[model.body(link.name).id for link in links]]
    assert abs(expected[0, :2]).min() > 1 and abs(expected[2]).max() > 1
    assert_close(each.force, expected, atol=1e-3 * abs(expected).max())
    assert_close(whole.force, expected.sum(axis=0), atol=1e-3 * abs(expected).max())

    scene.reset()
    yard.crawler.set_pose(ss.Pose([0, 0, 5]))
    yard.crawler.set_qpos(hip.qpos, joints="hip")
    scene.step()
    assert each.touching[0].tolist() == [True, False, True] and not whole.touching.any()


@pytest.mark.parametrize(
    ("bodies", "against", "error", "message"),
    [
        ("crate", None, ValueError, "no body name 'crate'.*ground, crane, crane/base"),
        ("box", "floor", ValueError, "no body name 'floor'"),
        ([], None, ValueError, "empty list"),
        ("box", [], ValueError, "empty list"),
        ("box", "box", ValueError, "itself"),
        (3, None, TypeError, "actor, link or articulation"),
    ],
)
def test_bad_contacts(bodies, against, error, message):
    builder = ss.SceneBuilder()
    add_yard(builder)
    with pytest.raises(error, match=message):
        builder.add_contact("contact", bodies, against=against)
    contact = builder.add_contact("contact", "box")
    scene = builder.build(1, device="cpu")
    assert scene.contacts["contact"] is contact and contact.force.shape == (1, 3)


STAIRS = """
<body name="stairs" pos="0 0 0.1"><geom type="box" size="0.2 0.2 0.1"/>
  <body name="step" pos="1 0 0"><geom type="box" size="0.2 0.2 0.1"/></body>
  <body name="lift" pos="2 0 0"><joint type="slide" axis="1 0 0"/>
    <geom type="box" size="0.2 0.2 0.05" pos="0 0 0.05"/></body></body>
<body name="landing" pos="3 0 0.1"><geom type="box" size="0.2 0.2 0.1"/></body>
<body name="paddle" pos="4 0 0.1" mocap="true"><geom type="box" size="0.2 0.2 0.1"/></body>"""
WALKER = """<body name="walker" pos="0 5 0.1"><freejoint/><geom size="0.1"/>
  <body pos="0.3 0 0"><joint/><geom size="0.1"/></body></body>"""


@pytest.mark.parametrize("walker", ["", WALKER], ids=["fixed", "floating"])
def test_the_ground_is_all_that_a_file_fixes_to_the_world(physics, walker):
    builder = ss.SceneBuilder()
    builder.add_ground()
    file = f"<mujoco><worldbody>{STAIRS}{walker}</worldbody></mujoco>"
    room = builder.add_articulation("room", mujoco.MjSpec.from_string(file))
    assert room.fixed_base == (not walker)
    if not walker:  # both cases then have the same sizes, and so the same kernels
        file = f"<mujoco><worldbody>{WALKER}</worldbody></mujoco>"
        builder.add_articulation("walker", mujoco.MjSpec.from_string(file))
    balls = [
        builder.add_sphere(f"ball{i}", 0.05, mass=1, pose=ss.Pose([i, 0, 0.25])) for i in range(5)
    ]
    on_ground = builder.add_contact("on_ground", balls, against="ground")
    on_anything = builder.add_contact("on_anything", balls)
    of_ground = builder.add_contact("of_ground", "ground", against=balls)
    builder.build(2, **physics).step(100)
    assert_close(on_anything.force[:, :, 2], 9.81, atol=0.01)
    assert_close(on_ground.force[:, :, 2] / 9.81, [1, 1, 0, 1, 0], atol=0.001)
    assert_close(of_ground.force[:, 2] / 9.81, -3, atol=0.003)
