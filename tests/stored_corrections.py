"""The tasks of the files in `stored/corrected/`, each of which 0.1.0 read or ran wrongly.

Never change their models, which are part of what the files hold. Each folder has two envs of seed 7
on the C engine, under `random_actions`: a recording of four steps, a snapshot after the second, and
a checkpoint of one iteration.
"""

from pathlib import Path

import gymnasium as gym
import mujoco
import torch

import simstate as ss

ROBOT = """<body name="trunk" pos="0 0 0.3"><freejoint/><geom size="0.1" mass="{mass}"/>
  <body name="leg" pos="0.3 0 0"><joint name="j" type="slide"/><geom size="0.1"/></body></body>"""
PROP = '<body name="ball" pos="1 0 0.1"><freejoint/><geom size="0.1"/></body>'
POST = '<body name="{name}" pos="{x} 1 0"><geom type="box" size="0.1 0.1 0.1"/></body>'
BOX = """<body name="box"><geom type="box" size="0.1 0.1 0.1" contype="{touch}" conaffinity="0"/>
  <body name="lid" pos="0 0 0.149"><joint name="j" type="slide"/><geom size="0.05" mass="{mass}"/>
  </body></body>"""
MODELS = Path(__file__).parent / "models"
SPOILER = ss.Random(99, 2, device="cpu").uniform("action", -1, 1, shape=(4, 1))[1, 2, 0]


def mjcf(bodies, more=""):
    return mujoco.MjSpec.from_string(f"<mujoco><worldbody>{bodies}</worldbody>{more}</mujoco>")


class Corrected(ss.Task):
    """`mass` and `wind` stand for a change by the user."""

    substeps, episode_length = 2, 6
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, mass=1, wind=0):
        self.mass, self.wind = mass, wind

    def build(self, builder):
        builder.option.wind = (self.wind, 0, 0)
        self.robot = self.add_robot(builder)
        builder.add_position_servos(self.robot, kp=50, kd=1)

    def act(self, action):
        self.robot.set_ctrl(0.1 * action)

    def evaluate(self):
        return ss.Outcome(reward=self.robot.qpos[:, 0])

    def observe(self):
        return torch.cat([self.robot.qpos, self.robot.state], dim=1)


class Options(Corrected):
    def add_robot(self, builder):
        option = '<option timestep="0.002" gravity="0 0 -1" integrator="Euler" viscosity="0.1"/>'
        return builder.add_articulation("robot", mjcf(ROBOT.format(mass=self.mass), option))


class Lid(Corrected):
    def add_robot(self, builder):
        return builder.add_articulation("robot", mjcf(BOX.format(mass=self.mass, touch=1)))


class Carried(Corrected):
    def add_robot(self, builder):
        return builder.add_articulation("robot", mjcf(BOX.format(mass=self.mass, touch=0) + PROP))

    def act(self, action):
        self.robot.set_pose(ss.Pose(torch.nn.functional.pad(action, (0, 2))))


class Prop(Corrected):
    def add_robot(self, builder):
        builder.add_ground()
        robot = builder.add_articulation("robot", mjcf(PROP + ROBOT.format(mass=self.mass)))
        self.leg, self.ball = robot.links_map["leg"], robot.actors_map["ball"]
        builder.enable(["mass", "force"], [self.leg, self.ball])
        builder.add_contact("floor", self.ball)
        return robot

    def reset(self):
        self.leg.set_mass(self.rng.uniform("mass", 1, 2))
        self.ball.set_force([0, 3, 0])


class Room(Corrected):
    def add_robot(self, builder):
        posts = POST.format(name="near", x=0) + POST.format(name="far", x=2)
        key = '<keyframe><key name="up" qpos="0 0 0.5 1 0 0 0 0.05"/></keyframe>'
        model = mjcf(posts + ROBOT.format(mass=self.mass), key)
        return builder.add_articulation("robot", model, pose=ss.Pose([0, 0, 2]), keyframe="up")


class Pair(Corrected):
    """It declares things of a whole robot. In 0.1.0 it did not choose between the timesteps."""

    timestep = 0.002

    def add_robot(self, builder):
        builder.add_ground()
        builder.add_articulation(
            "ball", mjcf(PROP, '<option timestep="0.01"/>'), pose=[3, 0, 1, 1, 0, 0, 0]
        )
        more = '<option timestep="0.002"/><sensor><jointpos joint="j"/></sensor>'
        robot = builder.add_articulation("robot", mjcf(PROP + ROBOT.format(mass=self.mass), more))
        builder.enable("friction", robot)
        builder.add_contact("feet", robot, against="ground")
        return robot


class Sunken(Corrected):
    def add_robot(self, builder):
        builder.add_ground()
        builder.add_sphere("ball", 0.1, mass=self.mass, pose=ss.Pose([1, 0, 0.1]))
        urdf = MODELS / "hopper.urdf"
        return builder.add_articulation("robot", urdf, fixed_base=False)


class Slippery(Corrected):
    def add_robot(self, builder):
        builder.add_ground(friction=0.005)
        builder.add_sphere("ball", 0.1, pose=ss.Pose([1, 0, 0.099]))
        return builder.add_articulation("robot", mjcf(ROBOT.format(mass=self.mass)))


class Quaternion(Corrected):
    def add_robot(self, builder):
        self.sign = builder.add_sphere("sign", 0.1, kinematic=True, pose=ss.Pose([0, 0, 5]))
        return builder.add_articulation("robot", mjcf(ROBOT.format(mass=self.mass)))

    def act(self, action):
        self.sign.set_pose(ss.Pose([0, 0, 5], [1, 1, 0, 0]))


class Attribute(Corrected):
    """In 0.1.0 it kept `last` and `gain` in attributes, and had an option `on_fault` of its own."""

    def add_robot(self, builder):
        self.last, self.gain = builder.add_field("last", 1), builder.add_parameter("gain", 0.1)
        return builder.add_articulation("robot", mjcf(ROBOT.format(mass=self.mass)))

    def act(self, action):
        self.last.set(action)
        self.robot.set_ctrl(self.gain.value * action)


class Misread(Corrected):
    """Its file has a tool frame, a plate, a quaternion, and joints that have no room to move."""

    def add_robot(self, builder):
        builder.add_sphere("ball", 0.1, mass=self.mass, pose=ss.Pose([5, 0, 0]))
        robot = builder.add_articulation(
            "robot", MODELS / "misread.urdf", pose=ss.Pose([0, 0, 1]), default_qpos={"stop": 0.3}
        )
        self.tool = robot.links_map["tool"]
        builder.enable("force", self.tool)
        return robot

    def reset(self):
        self.tool.set_force([0, 1, 0])
        self.robot.set_qpos([0.1], joints="swing")

    def act(self, action):
        self.robot.set_ctrl(0.1 * action, actuators="swing")


class Mended(Corrected):
    """It was mended as today's errors ask.

    In 0.1.0 it had no `package_dirs`, so its mesh was the tool package's. The limits of its joint
    were the other way round.
    """

    def add_robot(self, builder):
        builder.add_sphere("ball", 0.1, mass=self.mass, pose=ss.Pose([5, 0, 0]))
        urdf = MODELS / "packages" / "tool" / "mended.urdf"
        return builder.add_articulation("robot", urdf, package_dirs=MODELS / "packages" / "vendor")


class Stairs(Corrected):
    """A ball rests on a static body, and a servo has a delay."""

    def add_robot(self, builder):
        builder.add_ground()
        servo = '<actuator><position joint="j" kp="9" delay="0.01" nsample="2"/></actuator>'
        builder.add_articulation("late", mjcf(BOX.format(mass=1, touch=0), servo))
        builder.add_articulation("stairs", mjcf(POST.format(name="step", x=0)))
        ball = builder.add_sphere("ball", 0.1, pose=ss.Pose([0, 1, 0.199]))
        builder.add_contact("floor", ball, against="ground")
        return builder.add_articulation("robot", mjcf(ROBOT.format(mass=self.mass)))


class Unsound(Corrected):
    """An observation is NaN after env 1's third action in the recording, and after no other."""

    def add_robot(self, builder):
        return builder.add_articulation("robot", mjcf(ROBOT.format(mass=self.mass)))

    def observe(self):
        is_due = self.robot.ctrl[:, 0] == 0.1 * SPOILER
        return torch.where(is_due[:, None], torch.nan, super().observe())


class Gripper(Corrected):
    """Light fingers, one of which follows the other, close on a ball with a limited force."""

    def add_robot(self, builder):
        finger = """<body pos="0 {y} 0"><joint name="{name}" type="slide" axis="0 {y} 0"
          range="-0.04 0.04" actuatorfrcrange="-1 1"/><geom size="0.01" mass="0.001"/></body>"""
        hand = finger.format(name="left", y=0.03) + finger.format(name="right", y=-0.03)
        mimic = '<equality><joint joint1="right" joint2="left"/></equality>'
        builder.add_sphere("ball", 0.02, mass=self.mass)
        return builder.add_articulation("robot", mjcf(f"<body>{hand}</body>", mimic))


KINDS = [task.__name__ for task in Corrected.__subclasses__()]
for task in Corrected.__subclasses__():
    ss.register(f"stored/{task.__name__}-v0", task)
