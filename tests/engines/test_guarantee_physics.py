"""With forces and per-env physics, what `scene.guarantee` claims is what a GPU does."""

import mujoco
import pytest
import torch

import simstate as ss
from helpers import assert_close

INVARIANT, REPEATABLE = ss.Guarantee.BATCH_INVARIANT, ss.Guarantee.REPEATABLE
LEGS = 6
CASES = {
    "one wrench a chain": ({}, INVARIANT),
    "48 dofs": ({"dofs": 48}, INVARIANT),
    "49 dofs": ({"dofs": 49}, INVARIANT),
    "one tree of 72 dofs": ({"dofs": 78}, INVARIANT),
    "tendons, and three actuators on a joint": ({"tendons": 3, "motors": 3}, INVARIANT),
    "wrenches on a trunk and two legs": ({"pushed": ["trunk", "link6", "link7"]}, INVARIANT),
    "a touch sensor": ({"touch": True}, INVARIANT),
    "Euler and equalities": ({"option": 'integrator="Euler"', "equalities": True}, INVARIANT),
    "a flag that is not listed": ({"unlisted": True}, REPEATABLE),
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
    if rest.pop("unlisted", False):
        builder.option.enableflags = mujoco.mjtEnableBit.mjENBL_PRIMALNOSLIP
    if "Euler" in option:
        builder.option.integrator = spec.option.integrator
    builder.add_ground()
    robot = builder.add_articulation("spider", spec)
    ball = builder.add_sphere("ball", 0.1, pose=ss.Pose([0, 0, 0.38]))
    pushed = [ball, *robot.find_links(rest.pop("pushed", "trunk"))]
    builder.enable("force", pushed)
    builder.enable(["mass", "friction"], robot)
    sensors = [robot.sensors_map[name] for name in ["imu", *["touch"] * rest.pop("touch", False)]]
    contact = builder.add_contact("contact", [robot, ball])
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
@pytest.mark.filterwarnings("ignore:this scene is only repeatable")
@pytest.mark.parametrize("case", CASES)
def test_the_claim_holds(case):
    dofs = CASES[case][0].get("dofs", 24)
    envs = 4096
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
def test_the_engines_own_ordered_atomics_warn_once_and_refuse_too_large_a_batch():
    with pytest.warns(UserWarning, match="slower.*primalnoslip") as caught:
        assert build(64, device="cuda", unlisted=True)[0].guarantee is REPEATABLE
    assert len(caught) == 1
    with pytest.raises(ValueError, match="cannot be repeatable with 4096 envs.*Guarantee.NONE"):
        build(4096, device="cuda", dofs=61, unlisted=True)
