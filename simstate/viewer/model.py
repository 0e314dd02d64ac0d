"""Shows a model file, with a slider for each joint. Nothing is simulated."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from simstate.assets.model import ImportedModel
from simstate.geometry.pose import Pose
from simstate.scene.scene import Scene
from simstate.storage.text import printable
from simstate.structs.articulation import Articulation
from simstate.structs.mimics import with_coupled_joints
from simstate.viewer.frames import read_frame
from simstate.viewer.server import Server
from simstate.viewer.stage import Stage

_DEFAULT = "default pose"
_ANGLES = {"roll": math.pi, "pitch": math.pi / 2, "yaw": math.pi}  # with the largest of each
_TRAVEL = 1.0  # m to either side, where nothing limits it
_WIDEST = 50  # times that travel, or times pi: limits that are wider apart count as none
_NOTCHES = 200  # the fewest along a slider
_NAP = 0.25  # s, after which the loop looks again whether the server has closed


class ModelViewer:
    """The page of a model. The thread that calls `run` does all its work.

    Args:
        scene: A scene of one env.
        robot: The model in it.
        imported: The model's file, as it was read.
        server: The page.

    Attributes:
        joints: The sliders of each joint, by its name: one, or a ball joint's three angles.
        base: The sliders of a floating root's position and angles, or none.
        keyframe: The list of poses.
        stage: What draws the model.
    """

    def __init__(
        self, scene: Scene, robot: Articulation, imported: ImportedModel, server: Server
    ) -> None:
        self._scene = scene
        self._robot = robot
        self._imported = imported
        self._server = server
        self._changed = threading.Event()
        self._keyframes = {f"{i}: {printable(x)}": x for i, x in enumerate(imported.keyframes)}
        self._wants_keyframe = False

        poses = []
        for label in (*self._keyframes, _DEFAULT):  # so that each slider reaches all of them
            self._take_keyframe(label)
            poses.append(self._read())
        gui = server.viser.gui
        labels = [_DEFAULT, *self._keyframes]
        self.keyframe = gui.add_dropdown("Keyframe", labels, visible=bool(self._keyframes))
        gui.add_button("Reset joints").on_click(lambda _: self._ask_for_keyframe())
        self.keyframe.on_update(lambda _: self._ask_for_keyframe())
        with gui.add_folder("Joints, in rad or m", visible=bool(robot.joint_names)):
            self.joints = {
                name: self._add_joint(name, np.array([pose[name] for pose in poses]))
                for name in robot.joint_names
            }
        with gui.add_folder("Base", expand_by_default=False, visible=not robot.fixed_base):
            self.base = [] if robot.fixed_base else self._add_base([pose[None] for pose in poses])
        self.stage = Stage(server, scene.simulation, self._changed.set)
        self._ask_for_keyframe()

    def run(self) -> None:
        """Answer the page until its server is closed."""
        while not self._server.is_closed:
            if self._changed.wait(_NAP):
                self._changed.clear()
                self.serve()

    def serve(self) -> None:
        """Pose the model as the page's inputs say, and draw it."""
        if self._wants_keyframe:
            self._wants_keyframe = False
            self._take_keyframe(self.keyframe.value)
            for name, values in self._read().items():
                _move(self.base if name is None else self.joints[name], values)
        mimics = self._imported.mimics
        qpos = {name: self._position(name) for name in self.joints if name not in mimics}
        qpos = with_coupled_joints(qpos, mimics)
        for name in mimics:
            _move(self.joints[name], qpos[name])
        if qpos:
            self._robot.set_qpos(np.concatenate([qpos[name] for name in self.joints]))
        if self.base:
            self._robot.set_pose(Pose.from_euler(*np.split(_values(self.base), 2)))
        self.stage.show(read_frame(self._scene.simulation, range(1), self.stage.wanted))

    def _ask_for_keyframe(self) -> None:
        self._wants_keyframe = True
        self._changed.set()

    def _take_keyframe(self, label: str) -> None:
        """Put the joints, a floating root and the file's other bodies where a keyframe has them."""
        self._scene.reset()
        if (name := self._keyframes.get(label)) is None:
            return
        robot = self._robot
        if robot.joint_names:
            robot.set_qpos(robot.keyframes[name])
        bodies: dict[str, Any] = dict(robot.actors_map)
        if not robot.fixed_base:
            bodies[self._imported.base.roots[0]] = robot
        for body, pose in self._imported.keyframes[name].poses.items():
            if body in bodies:
                bodies[body].set_pose(pose)

    def _read(self) -> dict[str | None, np.ndarray]:
        """Return the sliders' values for the scene as it is. Those of the base are under `None`."""
        robot = self._robot
        values: dict[str | None, np.ndarray] = {}
        widths = self._scene.simulation.contents.layouts[robot.name].columns["qpos"].widths
        for name, qpos in zip(widths, robot.qpos[0].split([*widths.values()]), strict=True):
            values[name] = (qpos if len(qpos) == 1 else Pose(q=qpos).to_euler()).numpy()
        if not robot.fixed_base:
            values[None] = np.append(robot.pose.p[0], robot.pose.to_euler()[0])
        return values

    def _position(self, name: str) -> np.ndarray:
        """Return the `qpos` that a joint's sliders give. A ball joint stops at its limit."""
        values = _values(self.joints[name])
        if len(values) == 1:
            return values
        turn = np.zeros(3)
        mujoco.mju_quat2Vel(turn, Pose.from_euler([0, 0, 0], values).q.double().numpy(), 1)
        angle = min(mujoco.mju_normalize3(turn), self._imported.limits(name)[1])
        quaternion = np.zeros(4)
        mujoco.mju_axisAngle2Quat(quaternion, turn, angle)
        return quaternion

    def _add_joint(self, name: str, poses: np.ndarray) -> list[Any]:
        """Add a joint's sliders. `poses` has their values in each keyframe."""
        low, high = self._imported.limits(name)
        if poses.shape[1] > 1:
            angles = zip(_ANGLES.items(), poses.T, strict=True)
            return [
                self._add_slider(f"{name} {axis}", [-min(most, high), min(most, high), *x])
                for (axis, most), x in angles
            ]
        is_slide = self._imported.model.joint(name).type[0] == mujoco.mjtJoint.mjJNT_SLIDE
        reach = _TRAVEL if is_slide else math.pi
        if high - low > _WIDEST * reach:
            low, high = np.clip([-reach, reach], low, high)
        mimic = self._imported.mimics.get(name)
        held = f"It mimics {mimic.leader}" if mimic else "Its limits hold it" * bool(low == high)
        return [self._add_slider(name, [low, high, *poses[:, 0]], held)]

    def _add_base(self, poses: list[np.ndarray]) -> list[Any]:
        places = zip("xyz", np.transpose(poses), strict=False)
        sliders = [self._add_slider(k, [*(x - _TRAVEL), *(x + _TRAVEL)]) for k, x in places]
        return sliders + [self._add_slider(k, [-x, x]) for k, x in _ANGLES.items()]

    def _add_slider(self, label: str, reached: Sequence[float], held: str = "") -> Any:
        """Add a slider that spans some values. `held` says why it cannot be moved, if so."""
        low, high = float(min(reached)), float(max(reached))
        digits = -math.floor(math.log10((high - low or 1) / _NOTCHES))
        low, high = round(low, digits + 2), round(high, digits + 2)
        slider = self._server.viser.gui.add_slider(
            printable(label),
            low,
            high,
            10.0**-digits,
            low,
            marks=((low, f"{low:.3g}"), (high, f"{high:.3g}")),
            disabled=bool(held),
            hint=printable(held) or None,
        )
        slider.on_update(lambda event: self._changed.set() if event.client else None)
        return slider


def _values(sliders: list[Any]) -> np.ndarray:
    """Return the sliders' values, within their ends whatever was typed beside them."""
    return np.array([min(max(x.value, x.min), x.max) for x in sliders])


def _move(sliders: list[Any], values: np.ndarray) -> None:
    for slider, value in zip(sliders, values.tolist(), strict=True):
        slider.value = value
