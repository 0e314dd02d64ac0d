"""Sites, body-frame reads, a model's sensors, the mass matrix and Jacobians, against MuJoCo."""

import itertools

import mujoco
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import (
    MODELS,
    assert_close,
    assert_same_bits,
    build_yard,
    enable_all,
    in_plain_mujoco,
    shake,
    state_of,
    to_numpy,
)

SINK = MODELS / "kitchen_sink" / "scene.xml"
OFFSET = ss.Pose.from_euler([0.1, -0.2, 0.3], [0.4, 0.5, -0.6])


def full_mass_matrix(model, data):
    columns = np.zeros((model.nv, model.nv))
    for column, unit in zip(columns, np.eye(model.nv), strict=True):
        mujoco.mj_mulM(model, data, column, unit)
    return columns


def assert_is_site(site, env, model, data, name):
    reference, world, local = data.site(name), np.zeros(6), np.zeros(6)
    for out, in_own_axes in ((world, 0), (local, 1)):
        mujoco.mj_objectVelocity(
            model, data, mujoco.mjtObj.mjOBJ_SITE, reference.id, out, in_own_axes
        )
    assert_close(site.pose.p[env], reference.xpos)
    assert_close(site.pose.to_matrix()[env, :3, :3], reference.xmat.reshape(3, 3))
    assert_close(torch.cat([site.angular_velocity[env], site.linear_velocity[env]]), world)
    assert_close(
        torch.cat([site.local_angular_velocity[env], site.local_linear_velocity[env]]), local
    )
    assert_close(site.projected_gravity[env], -reference.xmat[6:])
    jacobian = np.zeros((6, model.nv))
    mujoco.mj_jacSite(model, data, jacobian[:3], jacobian[3:], reference.id)
    assert_close(site.jacobian[env], jacobian)


def test_sites_mass_matrices_and_jacobians_equal_mujocos(setup):
    def declare(builder, yard):
        yard.sites = {
            yard.crane: ("hook", builder.add_site("tool", "crane/hook", pose=OFFSET)),
            yard.crawler: ("trunk", builder.add_site("imu", yard.crawler, pose=OFFSET)),
        }

    yard = build_yard(3, declare, **setup)
    for seed in (0, 1):
        shake(yard, seed)
        for (robot, (body, site)), env in itertools.product(yard.sites.items(), range(3)):
            spec = mujoco.MjSpec.from_file(str(MODELS / f"{robot.name}.xml"))
            spec.body(body).add_site(name="site", pos=to_numpy(OFFSET.p), quat=to_numpy(OFFSET.q))
            model, data = in_plain_mujoco(robot, env, spec)
            for name, link in robot.links_map.items():
                jacobian = np.zeros((6, model.nv))
                mujoco.mj_jacBody(model, data, jacobian[:3], jacobian[3:], model.body(name).id)
                assert_close(link.jacobian[env], jacobian)
            matrix = robot.mass_matrix
            assert_close(matrix[env], full_mass_matrix(model, data))
            assert_same_bits(matrix, matrix.mT)
            assert_is_site(site, env, model, data, "site")
    assert yard.crawler.mass_matrix.shape == (3, 8, 8) and yard.crane.mass_matrix.shape == (3, 5, 5)


def test_body_frame_reads_of_a_foreign_buffer(device):
    states = torch.zeros(2, 13, device=device)
    actor = ss.RigidBodyBuffer(states, quat_order="xyzw").actor([1])
    actor.set_state([0, 0, 0, 3, 3, 0, 0, 0, 1, 0, 0, 0, 2])  # a quarter turn about x, not unit
    assert_close(actor.local_linear_velocity, [0, 0, -1])
    assert_close(actor.local_angular_velocity, [0, 2, 0])
    assert_close(actor.projected_gravity, [0, -1, 0])
    with pytest.raises(TypeError, match="has no mass"):
        actor.set_mass(1)


def test_a_models_own_sensors(physics):
    builder = ss.SceneBuilder()
    builder.add_ground()
    other = builder.add_articulation("other", SINK, pose=ss.Pose([0, 3, 1]))
    robot = builder.add_articulation("robot", SINK, keyframe="bent")
    builder.enable("sensor", robot.sensors_map["torque"])
    scene = builder.build(2, guarantee="none", **physics)
    robot.set_qpos([1.7], joints="shoulder", env_ids=1)  # beyond its limit
    robot.set_qvel([1, -2, -1, 0.5, 0.2, 0.3])
    model, data = in_plain_mujoco(robot, 1, mujoco.MjSpec.from_file(str(SINK)))
    current, late = list(robot.sensors_map)[:6], list(robot.sensors_map)[6:]

    def check(names, atol):
        for name in names:
            assert data.sensor(name).data.any()
            assert_close(robot.sensors_map[name].value[1], data.sensor(name).data, atol)

    check(current, atol=1e-5)
    assert_is_site(robot.sites_map["imu"], 1, model, data, "imu")
    assert_close(robot.mass_matrix[1], full_mass_matrix(model, data))
    assert not any(robot.sensors_map[name].value.any() for name in late)
    scene.step()
    mujoco.mj_step(model, data)
    assert robot.sensors_map["gyro"].value.any()  # a refresh, which must not disturb the others
    check(late, atol=2e-3)
    assert_close(robot.actuator_forces[1], data.actuator_force, atol=1e-4)
    mujoco.mj_forward(model, data)
    check(current, atol=1e-4)
    scene.reset(env_ids=1)
    assert robot.sensors_map["accelerometer"].value.any(dim=1).tolist() == [True, False]
    assert other.sensors_map["torque"].value[0].any()  # which was not enabled
    with pytest.raises(TypeError, match="not on a link"):
        assert robot.sites_map["beacon"].jacobian


def test_sensing_changes_no_result(setup):
    def run(read):
        yard = build_yard(3, enable_all, **setup)
        yard.crawler.set_link_masses([3, 0.2, 0.3], env_ids=1)
        for _ in range(10):
            yard.scene.step(3)
            if read:
                yard.crawler.root_link.set_mass(9, env_ids=2)
                assert yard.crawler.mass_matrix[2, 0, 0] > 9
                assert yard.crawler.links_map["shin"].jacobian.any()
                yard.crawler.root_link.set_mass(yard.crawler.root_link.mass[0], env_ids=2)
        return [*state_of(yard.scene), yard.contact.force]

    assert_same_bits(run(read=True), run(read=False))


@pytest.mark.parametrize(("cone", "guarantee"), [("pyramidal", None), ("elliptic", "none")])
def test_a_touch_sensor_on_a_sticky_ball_reads_its_weight(physics, cone, guarantee):
    sticky = f"""<mujoco><option cone="{cone}"/><worldbody><body pos="0 0 0.1"><freejoint/>
      <geom size="0.1" mass="1" adhesion="5"/><site name="skin" size="0.11"/></body></worldbody>
      <sensor><touch name="touch" site="skin"/></sensor></mujoco>"""
    builder = ss.SceneBuilder()
    builder.add_ground()
    ball = builder.add_articulation("ball", mujoco.MjSpec.from_string(sticky))
    scene = builder.build(2, guarantee=guarantee, **physics)
    ball.set_pose(ss.Pose([0, 0, 50]), env_ids=0)
    scene.step(100)
    assert_close(ball.sensors_map["touch"].value, [[0], [9.81]], atol=1e-2)
