"""Each quantity that a real robot varies in gives what MuJoCo gives for a file that states it."""

import mujoco
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import assert_close, assert_same_bits

LEG = """<mujoco><compiler angle="radian"/><option timestep="0.005" integrator="implicitfast"/>
<worldbody><geom type="plane" size="0 0 1"/>
  <body name="hip" pos="0 0 0.3"><joint name="drop" type="slide" axis="0 0 1" stiffness="{spring}"/>
    <inertial pos="0 0 0" mass="1" diaginertia="0.01 0.01 0.01"/>
    <body name="shin">
      <joint name="knee" axis="0 1 0" range="{low} 0.5" frictionloss="{loss}"
             actuatorfrcrange="-{joint_limit} {joint_limit}"/>
      <inertial pos="0 0 -0.1" mass="{mass}" diaginertia="{inertia} {inertia} {inertia}"/>
      <geom pos="0 0 -0.2" size="0.05" priority="{priority}" solref="{softness} 1"/>
    </body></body>
</worldbody>
<actuator><motor name="knee" joint="knee" gear="{gear}" forcerange="-{limit} {limit}"/></actuator>
</mujoco>"""
PLAIN = {"spring": 0, "low": -0.5, "loss": 0, "mass": 2, "inertia": 0.02, "softness": 0.02}
PLAIN |= {"gear": 2, "limit": 99, "joint_limit": 4, "priority": 0}
WORDS = ["mass", "inertia", "softness", "friction_loss", "stiffness", "joint_range", "gear"]
CHANGES = {
    "loss": (lambda x, on: x.set_friction_loss([0.8], joints="knee", **on), {"loss": 0.8}),
    "spring": (lambda x, on: x.set_stiffness([300, 0], **on), {"spring": 300}),
    "range": (lambda x, on: x.set_joint_ranges([[-0.1, 0.5]], joints="knee", **on), {"low": -0.1}),
    "gear": (lambda x, on: x.set_gear([3], **on), {"gear": 3, "joint_limit": 6}),
    "limit": (lambda x, on: x.set_force_limit([3.5], **on), {"limit": 3.5, "joint_limit": 99}),
    "inertia": (lambda x, on: x.set_link_inertia_scales([1, 3], **on), {"inertia": 0.06}),
    "both": (
        lambda x, on: [x.set_link_inertia_scales([1, 3], **on), x.set_link_masses([1, 1], **on)],
        {"mass": 1, "inertia": 0.03},
    ),
    "softness": (
        lambda x, on: x.links_map["shin"].set_softness(0.06, **on),
        {"softness": 0.06, "priority": 1},
    ),
}


def leg(num_envs, words=(*WORDS, "force_limit"), **options):
    builder = ss.SceneBuilder()
    robot = builder.add_articulation("leg", mujoco.MjSpec.from_string(LEG.format(**PLAIN)))
    builder.enable(list(words), robot)
    return builder.build(num_envs, **options), robot


def in_mujoco(values):
    model = mujoco.MjModel.from_xml_string(LEG.format(**PLAIN | values))
    data = mujoco.MjData(model)
    data.ctrl = -5
    return np.array([mujoco.mj_step(model, data, 4) or data.qpos.copy() for _ in range(15)])


def kicked(scene, robot):
    robot.set_ctrl([-5.0])
    return torch.stack([scene.step(4) or robot.qpos for _ in range(15)], dim=1).cpu()


def test_each_env_moves_as_its_own_file_would_until_it_is_reset(setup):
    scene, robot = leg(len(CHANGES) + 1, **setup)
    for env, (change, _) in enumerate(CHANGES.values()):
        change(robot, {"env_ids": env})
    paths = kicked(scene, robot)
    for path, values in zip(paths, [*(x for _, x in CHANGES.values()), {}], strict=True):
        assert_close(path, in_mujoco(values), atol=2e-4)
    assert ((paths[:-1] - paths[-1]).abs().amax(dim=(1, 2)) > 3e-3).all()
    scene.reset()
    assert_same_bits(kicked(scene, robot), paths[-1:].expand_as(paths))


def test_inertia_alone_can_be_scaled(physics):
    scene, robot = leg(2, ["inertia"], **physics)
    shin = robot.links_map["shin"]
    shin.set_inertia_scale([3, 1])
    assert_close(shin.inertia[:, 1, 1], [0.06, 0.02])
    assert_close(kicked(scene, robot)[0], in_mujoco({"inertia": 0.06}), atol=2e-4)


def test_the_files_values_can_be_read_with_nothing_enabled():
    _, robot = leg(1, [], device="cpu")
    assert robot.joint_ranges.tolist() == [[[-np.inf, np.inf], [-0.5, 0.5]]]
    assert robot.gear.tolist() == [[2]] and robot.force_limit.tolist() == [[2]]
    assert robot.link_inertia_scales.tolist() == [[1, 1]]
    assert_close(robot.link_softnesses, [0, 0.02])
    with pytest.raises(ValueError, match=r"builder.enable\('friction_loss', 'leg'\)"):
        robot.set_friction_loss([1, 1])


@pytest.mark.parametrize(
    ("setter", "value", "more", "message"),
    [
        ("set_joint_ranges", [[0.6, 0.5]], {"joints": "knee"}, "with the lower limit first"),
        ("set_joint_ranges", [[0, 1], [0, 1]], {}, "'leg/drop' is none; pass joints="),
        ("set_force_limit", [0.0], {}, "force_limit must be finite and positive"),
        ("set_friction_loss", [0, -1], {}, "friction_loss must be finite and not negative"),
        ("set_gear", [np.nan], {}, "gear must be finite"),
        ("set_link_inertia_scales", [1, 0], {}, "must be finite and positive"),
    ],
)
def test_a_bad_value_names_its_cause_and_writes_nothing(setter, value, more, message, device):
    scene, robot = leg(2, device=device)
    before = scene.snapshot().data.rows
    with pytest.raises(ValueError, match=message):
        getattr(robot, setter)(torch.tensor(value, device=device), **more)
        scene.check()
    assert_same_bits(scene.snapshot().data.rows, before)
