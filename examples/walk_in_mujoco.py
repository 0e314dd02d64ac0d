"""Walks a quadruped in plain MuJoCo with an exported policy of simstate/Quadruped-v0.

    python examples/walk_in_mujoco.py policy.onnx quadruped.xml --command 0.8 0 0

It needs mujoco, numpy and onnxruntime, and neither torch nor simstate. `scene.save_mjcf` writes the
model. For a real robot, keep `Controller`, and replace `Robot` by a class with the same methods.
"""

import argparse
import json
import os
from typing import NamedTuple

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or onnxruntime reports its use to Microsoft

import mujoco
import numpy as np
import onnxruntime

SETTLING = 1.0  # s at the start, which the mean velocity leaves out
MIN_UPRIGHT = 0.5  # the cosine of the tilt at which the controller gives up


class Readings(NamedTuple):
    """What the robot senses, in SI units. The trunk's axes are x forward, y left and z up."""

    linear_velocity: np.ndarray  # of the trunk in its own axes. A real robot estimates it
    angular_velocity: np.ndarray  # likewise, from a gyroscope
    down: np.ndarray  # the unit direction of gravity in those axes
    joint_positions: np.ndarray  # in the order of `Controller.joints`
    joint_velocities: np.ndarray


class Controller:
    """Turns readings and a command into joint targets. All its numbers come from the file."""

    def __init__(self, path: str) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # more would only add jitter to so small a network
        self.session = onnxruntime.InferenceSession(path, options)
        texts = self.session.get_modelmeta().custom_metadata_map
        metadata = {key: json.loads(text) for key, text in texts.items()}
        sizes = [(group["name"], group["size"]) for group in metadata["observation_groups"]]
        servos = metadata.get("actuators", [])
        if sizes != [("policy", 48)] or sum("from_action" in x for x in servos) != 12:
            raise SystemExit(f"{path} does not hold a policy and servos like those of Quadruped-v0")

        self.period = metadata["control_period"]
        self.joints = [joint["name"] for joint in metadata["joints"]]
        self.stance = np.array([joint["default_position"] for joint in metadata["joints"]])
        servos.sort(key=lambda servo: self.joints.index(servo["joint"]))
        self.gains = [(servo["kp"], servo["kd"]) for servo in servos]  # for a real robot's servos
        self.index, self.scale, self.offset = (
            np.array([servo["from_action"][key] for servo in servos])
            for key in ("index", "scale", "offset")
        )
        self.bounds = metadata["action_low"], metadata["action_high"]
        self.last_action = np.zeros(metadata["action_size"])

    def observe(self, readings: Readings, command: np.ndarray) -> np.ndarray:
        """Return the observation that the task's `observe` makes, without its noise."""
        trunk = [readings.linear_velocity, readings.angular_velocity, readings.down]
        joints = [readings.joint_positions - self.stance, readings.joint_velocities]
        return np.concatenate([*trunk, *joints, command, self.last_action], dtype=np.float32)

    def step(self, readings: Readings, command: np.ndarray) -> np.ndarray:
        """Return the joints' targets in radians. Call it once in each `period`."""
        observation = self.observe(readings, command)
        (actions,) = self.session.run(["actions"], {"policy": observation[None]})
        self.last_action = actions[0].clip(*self.bounds)
        return self.offset + self.scale * self.last_action[self.index]


class Robot:
    """The robot in MuJoCo, whose PD servos already have the gains in `Controller.gains`."""

    def __init__(self, path: str, joints: list[str]) -> None:
        self.model = model = mujoco.MjModel.from_xml_path(path)
        self.data = mujoco.MjData(model)
        state = model.numeric("state").data  # unlike the keyframe, it has the delayed controls
        mujoco.mj_setState(model, self.data, state, mujoco.mjtState.mjSTATE_INTEGRATION)
        self.joints = [self.data.joint(f"robot/{name}") for name in joints]
        self.servos = [model.actuator(f"robot/{name}").id for name in joints]

    def read(self) -> Readings:
        """Return the newest readings. The trunk's free joint is the model's first."""
        axes = np.zeros((3, 3))
        mujoco.mju_quat2Mat(axes.reshape(9), self.data.qpos[3:7])
        return Readings(
            linear_velocity=self.data.qvel[:3] @ axes,
            angular_velocity=self.data.qvel[3:6].copy(),
            down=-axes[2],
            joint_positions=np.concatenate([joint.qpos for joint in self.joints]),
            joint_velocities=np.concatenate([joint.qvel for joint in self.joints]),
        )

    def send(self, targets: np.ndarray) -> None:
        """Give the servos their targets, which hold until the next ones."""
        self.data.ctrl[self.servos] = targets

    def wait(self, seconds: float) -> None:
        """Let time pass. On a real robot, sleep until the next tick of a steady clock."""
        mujoco.mj_step(self.model, self.data, round(seconds / self.model.opt.timestep))


def main() -> None:
    """Follow one command, and print the mean velocity beside it."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("policy", help="the .onnx file of a run")
    parser.add_argument("model", help="the .xml file that scene.save_mjcf wrote")
    parser.add_argument("--seconds", type=float, default=10.0)
    parser.add_argument(
        "--command",
        type=float,
        nargs=3,
        default=[0.8, 0.0, 0.0],
        metavar=("FORWARD", "LEFT", "TURN"),
        help="in m/s and rad/s; it was trained up to 1, 0.5 and 1",
    )
    arguments = parser.parse_args()
    if not arguments.seconds > 0:
        parser.error("--seconds must be positive")
    command = np.array(arguments.command)

    controller = Controller(arguments.policy)
    robot = Robot(arguments.model, controller.joints)
    velocities = []
    settling_steps = round(SETTLING / controller.period)
    for step in range(settling_steps + max(round(arguments.seconds / controller.period), 1)):
        readings = robot.read()
        if not -readings.down[2] > MIN_UPRIGHT:
            raise SystemExit(f"the robot fell after {step * controller.period:.1f} s")
        robot.send(controller.step(readings, command))
        robot.wait(controller.period)
        velocities.append([*readings.linear_velocity[:2], readings.angular_velocity[2]])

    line = "{:9} {:6.3f} m/s forward, {:6.3f} m/s left, {:6.3f} rad/s of turn"
    print(line.format("command:", *command))
    print(line.format("measured:", *np.mean(velocities[settling_steps:], axis=0)))


if __name__ == "__main__":
    main()
