"""A scene with every per-env quantity, and ways to compare an env with its plain MuJoCo model."""

from operator import attrgetter
from types import SimpleNamespace

import mujoco
import numpy as np
import torch

import robots
import simstate as ss
from helpers import MODELS, make
from simstate.engines.quantities import QUANTITIES

WHOLE_STATE = mujoco.mjtState.mjSTATE_INTEGRATION
SHIPPED = ("Quadruped", "QuadrupedRough", "PickClutter", "Handover")
WEDGE = MODELS / "kitchen_sink" / "meshes" / "wedge.obj"
GO2 = robots.installed("panda").parents[2] / "go2_description" / "urdf" / "go2.urdf"
LAST = {"env_ids": -1}
# Each gives the last env a value of its own. A new quantity needs a line here.
SETTERS = {
    "mass": lambda x: x.walker.set_link_masses([3.1, 0.7, 0.3], **LAST),
    "inertia_scale": lambda x: x.walker.set_link_inertia_scales([1.3, 1, 0.9], **LAST),
    "center_of_mass": lambda x: x.box.set_center_of_mass([0.01, 0, 0.005], **LAST),
    "size": lambda x: x.box.set_size([0.07, 0.04, 0.051], **LAST),
    "variant": lambda x: x.thing.set_variant(2, **LAST),
    "armature": lambda x: x.walker.set_armature([0.013, 0.02], **LAST),
    "friction": lambda x: x.box.set_friction(0.37, **LAST),
    "softness": lambda x: x.box.set_softness(0.033, **LAST),
    "damping": lambda x: x.walker.set_damping([0.21, 0.32], **LAST),
    "friction_loss": lambda x: x.walker.set_friction_loss([0.017, 0], **LAST),
    "stiffness": lambda x: x.walker.set_stiffness([1.7, 0.4], **LAST),
    "joint_range": lambda x: x.walker.set_joint_ranges([[-0.11, 0.13]] * 2, **LAST),
    "kp": lambda x: x.walker.set_kp([31.1, 17.3], **LAST),
    "kd": lambda x: x.walker.set_kd([0.7, 0.3], **LAST),
    "gear": lambda x: x.walker.set_gear([1.1, 0.9], **LAST),
    "force_limit": lambda x: x.walker.set_force_limit([2.3, 1.9], **LAST),
    "delay": lambda x: x.walker.set_delay(3, **LAST),
    "gravity": lambda x: x.scene.set_gravity([0.3, 0, -8.1], **LAST),
    "force": lambda x: x.box.set_force([3.3, 0, 0], **LAST),
    "torque": lambda x: x.box.set_torque([0, 0, 0.11], **LAST),
}


def build_varied(**physics):
    """Two envs in mid motion, of which the second has its own value of every quantity."""
    builder = ss.SceneBuilder()
    builder.add_ground()
    x = SimpleNamespace(
        walker=builder.add_articulation("walker", MODELS / "crawler.xml", actuators=False),
        crane=builder.add_articulation("crane", MODELS / "crane.xml"),
        box=builder.add_box("box", 0.05, mass=0.5, pose=ss.Pose([0, 0, 0.05])),
    )
    builder.add_position_servos(x.walker, "hip", kp=20, kd=0.5, force_limit=9, max_delay=4)
    builder.add_position_servos(
        x.walker, "knee", kp=20, kd=0.5, force_limit=9, max_delay=4, velocity_limit=20
    )
    ball = ss.shapes.Sphere(0.03, pose=ss.Pose([0.05, 0, 0]), color=[1, 0, 0])
    shapes = [ss.shapes.Box(0.02), ss.shapes.Sphere(0.02), [ball, ss.shapes.Box(0.03)]]
    x.thing = builder.add_variants("thing", shapes, pose=ss.Pose([1, 0, 0.03]))
    words = {each.keyword for each in QUANTITIES.values()} - {"variant", "delay", "gravity"}
    builder.enable(sorted(words - {"size"}), x.walker)
    builder.enable(["size", "center_of_mass", "friction", "softness", "force"], x.box)
    builder.enable("gravity")
    builder.add_contact("touch", x.box)
    x.scene = builder.build(2, **physics)
    for setter in SETTERS.values():
        setter(x)
    x.crane.set_pose(ss.Pose([0.3, 2, 0.7], [0.6, 0, 0, 0.8]), **LAST)
    stir(x.scene, 12)
    return x


def shipped(task, **physics):
    """The scene of a shipped task, a few random steps into its episodes."""
    env = make(f"simstate/{task}-v0", 3, **physics)
    env.reset(seed=1)
    env.action_space.seed(0)
    for _ in range(5):
        env.step(env.action_space.sample())
    return env.unwrapped.scene


def real_robot(name):
    """A Panda beside a box, or a Go2 that lands, each with its own masses."""
    builder = ss.SceneBuilder()
    builder.add_ground()
    if name == "panda":
        robot = robots.add(builder, name)
        builder.add_position_servos(robot, **robots.GAINS)
        builder.add_box("cube", [0.03, 0.05, 0.1], pose=ss.Pose([0.61, 0, 0.1]))
    else:
        stance = {".*thigh_joint": 0.8, ".*calf_joint": -1.5}
        robot = builder.add_articulation(name, GO2, fixed_base=False, default_qpos=stance)
        builder.add_position_servos(robot, kp=40, kd=1, max_delay=3)
    builder.enable(["mass", "gains"], robot)
    scene = builder.build(2, device="cpu")
    robot.set_link_masses(1.2 * robot.link_masses[0], **LAST)
    robot.set_kp(0.9 * robot.kp[0], **LAST)
    stir(scene, 10)
    return scene


def stir(scene, substeps, *plain):
    """Step a scene and some `(model, data)` of its last env, with new controls at each substep."""
    noise = np.random.default_rng(substeps).uniform(-0.05, 0.05, (substeps, scene.ctrl.shape[1]))
    for row in torch.tensor(noise, dtype=torch.float32, device=scene.device):
        scene.ctrl.add_(row)
        scene.step()
        for model, data in plain:
            data.ctrl = scene.ctrl[-1].cpu().numpy()
            mujoco.mj_step(model, data)


def motion(scene, env=-1):
    """An env's `qpos` and `qvel`, in the engine's own precision."""
    carried = scene.simulation.engine.carried
    return np.concatenate([carried[name][env].cpu().double().numpy() for name in ("qpos", "qvel")])


def motion_of(data):
    return np.append(data.qpos, data.qvel)


def reopen(path):
    """The model of a saved file, and data with the whole state that it holds."""
    model = mujoco.MjModel.from_xml_path(str(path))
    data = mujoco.MjData(model)
    mujoco.mj_setState(model, data, model.numeric("state").data, WHOLE_STATE)
    return model, data


def value_of(quantity, model, data):
    """The array that holds a quantity. A variant shows in the sizes of the last geoms."""
    name = "geom_size" if quantity.name == "variant" else quantity.array
    array = attrgetter(name)(data if quantity.is_applied else model)
    if not name.startswith("geom_"):
        return array
    first = model.body_geomadr[-1]
    return array[first:].sum(axis=0) if quantity.name == "variant" else array[:first]
