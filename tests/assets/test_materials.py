"""Densities, frictions and stiffnesses give what they say, on actors and on links."""

import math

import mujoco
import pytest
import torch

import robots
import simstate as ss
from helpers import assert_close

G = 9.81
BALL = """<robot name="ball"><link name="ball">
  <inertial><mass value="3"/><inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/></inertial>
  <visual><geometry><box size="1 1 1"/></geometry></visual>
  <collision><geometry><sphere radius="0.1"/></geometry></collision>
</link></robot>"""


@pytest.fixture(params=["actor", "link"])
def add_ball(request, tmp_path):
    """Adds a ball of radius 0.1 m and 2 kg on the ground, and returns its root and its body."""
    (tmp_path / "ball.urdf").write_text(BALL)

    def add(builder, name, x=0.0, **options):
        options |= {"pose": ss.Pose([x, 0, 0.1]), "density": 2 / (4 / 3 * math.pi * 0.1**3)}
        if request.param == "actor":
            return (builder.add_sphere(name, 0.1, **options),) * 2
        ball = builder.add_articulation(name, tmp_path / "ball.urdf", fixed_base=False, **options)
        return ball, ball.root_link

    return add


def test_a_density_gives_the_mass_and_the_inertia_of_the_solid_shape(add_ball):
    builder = ss.SceneBuilder()
    _, body = add_ball(builder, "ball")
    builder.build(1, device="cpu")
    assert_close(body.mass, 2)
    assert_close(body.inertia, 0.4 * 2 * 0.1**2 * torch.eye(3))


@pytest.mark.parametrize("cone", [0, 1])
@pytest.mark.parametrize("more", [{}, {"friction": 0.3}, {"rolling_friction": 0.01}], ids=str)
@pytest.mark.parametrize("stiffness", [2e3, 1e5, 1e7, 1e8])
def test_a_body_sinks_by_its_weight_over_its_stiffness(stiffness, more, cone, add_ball):
    builder = ss.SceneBuilder()
    builder.option.cone = cone
    builder.add_ground(friction=0.5)
    add_ball(builder, "ball", stiffness=stiffness, **more)
    scene = builder.build(1, device="cpu")
    scene.step(3000)
    depth = 0.1 - scene.simulation.engine.batch.qpos[0, 2]
    # A link is pressed against nothing lighter here, so it too has the ground for its measure.
    assert depth == pytest.approx(2 * G / stiffness, rel=0.07)


def test_a_kinematic_actor_has_its_stiffness_against_the_lightest_free_one():
    builder = ss.SceneBuilder()
    builder.add_box("pad", 1.0, kinematic=True, stiffness=1e3, pose=ss.Pose([0, 0, -1]))
    ball = builder.add_sphere("ball", 0.1, mass=0.2, pose=ss.Pose([0, 0, 0.1]))
    builder.build(1, device="cpu").step(2000)
    assert float(0.1 - ball.pose.p[0, 2]) == pytest.approx(0.2 * G / 1e3, rel=0.07)


def test_torsional_friction_stops_a_spin_and_rolling_friction_a_roll(add_ball, physics):
    builder = ss.SceneBuilder()
    builder.option.cone = mujoco.mjtCone.mjCONE_ELLIPTIC
    builder.add_ground()
    options = [{}, {"torsional_friction": 0.002}, {"rolling_friction": 0.002}]
    balls = [add_ball(builder, f"ball{i}", 5.0 * i, **x)[0] for i, x in enumerate(options)]
    scene = builder.build(2, **physics)
    scene.step(50)
    for ball in balls:  # env 0 spins, and env 1 rolls
        ball.set_angular_velocity([[0, 0, 10], [0, 10, 0]])
        ball.set_linear_velocity([[0, 0, 0], [1, 0, 0]])
    scene.step(200)
    plain, spinning, rolling = (10 - ball.angular_velocity.norm(dim=1).cpu() for ball in balls)
    torque, inertia = 0.002 * 2 * G, 0.4 * 2 * 0.1**2
    assert_close(plain, 0, atol=0.02)
    assert_close(spinning, [torque / inertia, 0], atol=0.3)
    assert_close(rolling[1], torque / (inertia + 2 * 0.1**2), atol=0.1)


@pytest.mark.filterwarnings("ignore:.* was mended")
def test_links_take_a_material_by_pattern():
    builder = ss.SceneBuilder()
    arm = robots.add(
        builder, "panda", friction={".*": 0.5, ".*finger": 2}, density={".*finger": 2000}
    )
    builder.build(1, device="cpu")
    finger, hand = arm.find_links(["panda_leftfinger", "panda_hand"])
    boxes = 22 * 15 * 20 + 22 * 8.8 * 3.8 + 17.5 * 7 * 23.5 + 17.5 * 15.2 * 18.5  # mm³
    assert_close([finger.mass, hand.mass], [2000e-9 * boxes, 0.73])
    assert_close([finger.friction, hand.friction], [2, 0.5])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"density": 0}, ValueError, "density must be"),
        ({"stiffness": -1}, ValueError, "stiffness must be"),
        ({"rolling_friction": math.nan}, ValueError, "rolling_friction must be"),
        ({"friction": 0, "torsional_friction": 0.1}, ValueError, "needs a friction above 0"),
        ({"stifness": 1}, TypeError, "no option 'stifness'.* stiffness"),
    ],
)
def test_a_bad_material_is_refused_and_leaves_no_trace(options, error, message, tmp_path):
    (tmp_path / "ball.urdf").write_text(BALL)
    builder = ss.SceneBuilder()
    with pytest.raises(error, match=message):
        builder.add_box("thing", 0.1, **options)
    with pytest.raises(error, match=message):
        builder.add_articulation("thing", tmp_path / "ball.urdf", **options)
    with pytest.raises(ValueError, match="a mass or a density"):
        builder.add_box("thing", 0.1, mass=1, density=1)
    with pytest.raises(ValueError, match="has no link 'bal'; its links are: ball"):
        builder.add_articulation("thing", tmp_path / "ball.urdf", density={"bal": 1})
    assert builder.add_box("thing", 0.1).name == "thing"
