"""On each side of each limit, what `scene.guarantee` claims is what a GPU does."""

import warnings

import mujoco
import pytest
import torch

import simstate as ss
from helpers import assert_close

INVARIANT, REPEATABLE = ss.Guarantee.BATCH_INVARIANT, ss.Guarantee.REPEATABLE
LEGS = 6
CASES = {
    "48 dofs": ({"dofs": 48}, INVARIANT),
    "49 dofs": ({"dofs": 49}, REPEATABLE),
    "60 dofs": ({"dofs": 60}, REPEATABLE),
    "32 dofs, elliptic": ({"dofs": 32, "option": 'cone="elliptic"'}, INVARIANT),
    "33 dofs, elliptic": ({"dofs": 33, "option": 'cone="elliptic"'}, REPEATABLE),
    "no tendon, one actuator a joint, one wrench a chain": ({}, INVARIANT),
    "tendons": ({"tendons": 3}, REPEATABLE),
    "three actuators on a joint": ({"motors": 3}, REPEATABLE),
    "wrenches on two bodies of a chain": ({"pushed": ["trunk", "link6"]}, REPEATABLE),
    "wrenches on two legs of a free trunk": ({"pushed": ["link6", "link7"]}, REPEATABLE),
    "njmax 337": ({"njmax": 337}, REPEATABLE),
    "a touch sensor that is read": ({"touch": True}, REPEATABLE),
    "a touch sensor that is not read": ({"touch": False}, INVARIANT),
    "Euler and equalities": ({"option": 'integrator="Euler"', "equalities": True}, INVARIANT),
}


def spider(dofs, option, tendons, motors, equalities):
    """A free trunk whose legs share out the joints. The ball beside it takes six more dofs."""
    joints = dofs - 12
    legs = ""
    for leg in range(LEGS):
        chain = ""
        for i in reversed(range(leg, joints, LEGS)):
            geom = f'<geom size="0.04" pos="0.1 0 0" contype="{int(not chain)}"/>'
            chain = (
                f'<body name="link{i}" pos="0.1 0 -0.02"><joint name="j{i}"/>{geom}{chain}</body>'
            )
        legs += f'<frame euler="0 0 {60 * leg}">{chain}</frame>'
    coupled = "".join(f'<joint joint="j{i}" coef="0.{i + 3}"/>' for i in range(4))
    cords = "".join(f'<fixed stiffness="{i + 1}">{coupled}</fixed>' for i in range(tendons))
    gears = '<joint joint1="j0" joint2="j1"/><joint joint1="j2" joint2="j3"/>' * equalities
    return mujoco.MjSpec.from_string(f"""<mujoco><option {option}/>
      <default><joint axis="0 1 0" range="-25 25" damping="0.3" armature="0.02"/>
        <geom conaffinity="0"/></default>
      <worldbody><body name="trunk" pos="0 0 0.19"><freejoint/><geom size="0.08"/>
        <site name="imu" size="1"/>{legs}</body></worldbody>
      <tendon>{cords}</tendon><equality>{gears}</equality>
      <actuator>{"".join(f'<motor joint="j{i}"/>' * motors for i in range(joints))}</actuator>
      <sensor><accelerometer name="imu" site="imu"/><touch name="touch" site="imu"/></sensor>
    </mujoco>""")


def build(num_envs, *, dofs=24, option="", tendons=0, motors=1, equalities=False, **rest):
    spec, builder = spider(dofs, option, tendons, motors, equalities), ss.SceneBuilder()
    if "touch" not in rest:
        spec.delete(spec.sensor("touch"))
    builder.option.cone = spec.option.cone
    if "Euler" in option:
        builder.option.integrator = spec.option.integrator
    builder.add_ground()
    robot = builder.add_articulation("spider", spec)
    ball = builder.add_sphere("ball", 0.1, pose=ss.Pose([0, 0, 0.38]))
    pushed = [ball, *robot.find_links(rest.pop("pushed", "trunk"))]
    builder.enable("force", pushed)
    builder.enable(["mass", "friction"], robot)
    sensors = [robot.sensors_map[name] for name in ["imu", *["touch"] * rest.pop("touch", False)]]
    builder.enable("sensor", sensors)
    contact = builder.add_contact("contact", [robot, ball])
    with warnings.catch_warnings(action="ignore"):  # that the settings are slow
        scene = builder.build(num_envs, **{"njmax": 336, "nconmax": 96, **rest})
    return scene, robot, pushed, sensors, contact


def trajectory(case, num_envs, steps=40, *, seed=0, env_offset=0, device="cuda"):
    scene, robot, pushed, sensors, contact = build(num_envs, device=device, **CASES[case][0])
    rng, rows = ss.Random(seed, num_envs, device=device, env_offset=env_offset), []
    robot.set_link_masses(robot.link_masses * rng.uniform("mass", 0.5, 2, len(robot.links_map)))
    robot.set_link_frictions(rng.uniform("friction", 0.3, 1, len(robot.links_map)))
    for step in range(steps):
        rng.seek(step=step)
        robot.set_ctrl(rng.normal("ctrl", shape=len(robot.actuator_names)))
        for body in pushed:
            body.set_force(rng.normal(body.name, std=5, shape=3))
        scene.step(5)
        readings = [robot.qpos, contact.force.flatten(1), *(sensor.value for sensor in sensors)]
        rows.append(torch.cat([robot.pose.raw_pose, *readings], dim=1))
    assert scene.overflows() == {} and (steps < 40 or contact.touching[:, 0].any() or num_envs == 1)
    scene.close()
    return torch.stack(rows, dim=1), scene.guarantee


@pytest.mark.parametrize("case", CASES)
def test_the_claim_is_known_at_the_build(case):
    options, expected = CASES[case]
    assert build(1, device="cpu", engine="mujoco_warp", **options)[0].guarantee is expected


@pytest.mark.cuda
@pytest.mark.parametrize("case", CASES)
def test_the_claim_holds(case):
    dofs = CASES[case][0].get("dofs", 24)
    envs = 4096 if dofs <= 48 else 1024  # what ordered sums have room for
    batch, claimed = trajectory(case, envs)
    assert claimed is CASES[case][1] and batch.isfinite().all()
    assert torch.equal(trajectory(case, envs)[0].view(torch.int32), batch.view(torch.int32))
    assert (trajectory(case, envs, 2, seed=1)[0] != batch[:, :2]).any(dim=2).all()
    poses = slice(0, 7 + dofs - 12)
    assert_close(batch[:8, :3, poses], trajectory(case, 8, 3, device="cpu")[0][..., poses], 1e-3)
    if claimed is INVARIANT:
        for offset, count in ((0, 1), (1234, 1), (4095, 1), (2000, 67)):
            part, _ = trajectory(case, count, env_offset=offset)
            assert torch.equal(
                part.view(torch.int32), batch[offset : offset + count].view(torch.int32)
            )


@pytest.mark.cuda
def test_a_batch_too_large_for_ordered_sums_claims_nothing():
    def run(num_envs, **options):
        scene, robot, *_ = build(num_envs, device="cuda", dofs=61, **options)
        robot.set_ctrl(ss.Random(0, num_envs, device="cuda").normal("ctrl", shape=49))
        scene.step(40)
        assert robot.qpos.isfinite().all() and robot.qpos.any()
        return scene, robot.qpos

    with pytest.raises(ValueError, match="cannot be repeatable.*61 degrees.*4096 envs"):
        run(4096, guarantee=REPEATABLE)
    large, _ = run(4096)
    assert large.guarantee is ss.Guarantee.NONE and "4096 envs" in large.guarantee_reason
    small, qpos = run(64)
    assert small.guarantee is REPEATABLE and torch.equal(run(64)[1], qpos)
