"""The state layer of a GPU-parallel robot simulator. Every public name is imported from here."""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

from simstate.compute.installation import mujoco_clash, require_mujoco
from simstate.engines.guarantee import Guarantee
from simstate.geometry.pose import Pose
from simstate.random.generator import Random, philox4x32
from simstate.random.seeding import seed_everything
from simstate.structs.articulation import Articulation
from simstate.structs.bodies import Actor, Link
from simstate.structs.fields import Field, Parameter
from simstate.structs.foreign.bodies import RigidBodyBuffer
from simstate.structs.foreign.joints import JointBuffer
from simstate.structs.links import Links

if TYPE_CHECKING:
    from simstate import control, shapes
    from simstate.evaluation.evaluate import evaluate
    from simstate.recording.recorder import Recorder
    from simstate.recording.recording import Recording
    from simstate.rendering.lights import Light
    from simstate.scene.builder import SceneBuilder
    from simstate.scene.scene import Scene
    from simstate.scene.snapshot import Snapshot
    from simstate.sensors.camera import Camera
    from simstate.sensors.contact import Contact
    from simstate.sensors.history import History
    from simstate.sensors.mjcf import Sensor
    from simstate.sensors.rays import HeightScan, Rays
    from simstate.sensors.site import Site
    from simstate.vector.faults import Fault
    from simstate.vector.pushes import RandomPushes
    from simstate.vector.registration import register
    from simstate.vector.task import Outcome, Task
    from simstate.verification.checks import verify

__all__ = [
    "Actor",
    "Articulation",
    "Camera",
    "Contact",
    "Fault",
    "Field",
    "Guarantee",
    "HeightScan",
    "History",
    "JointBuffer",
    "Light",
    "Link",
    "Links",
    "Outcome",
    "Parameter",
    "Pose",
    "Random",
    "RandomPushes",
    "Rays",
    "Recorder",
    "Recording",
    "RigidBodyBuffer",
    "Scene",
    "SceneBuilder",
    "Sensor",
    "Site",
    "Snapshot",
    "Task",
    "control",
    "evaluate",
    "philox4x32",
    "register",
    "seed_everything",
    "shapes",
    "verify",
]

# These load MuJoCo, which someone who only writes into another simulator's buffer must not need.
_ON_FIRST_USE = {
    "Camera": "simstate.sensors.camera",
    "Contact": "simstate.sensors.contact",
    "Fault": "simstate.vector.faults",
    "HeightScan": "simstate.sensors.rays",
    "History": "simstate.sensors.history",
    "Light": "simstate.rendering.lights",
    "Outcome": "simstate.vector.task",
    "RandomPushes": "simstate.vector.pushes",
    "Rays": "simstate.sensors.rays",
    "Recorder": "simstate.recording.recorder",
    "Recording": "simstate.recording.recording",
    "Scene": "simstate.scene.scene",
    "SceneBuilder": "simstate.scene.builder",
    "Sensor": "simstate.sensors.mjcf",
    "Site": "simstate.sensors.site",
    "Snapshot": "simstate.scene.snapshot",
    "Task": "simstate.vector.task",
    "evaluate": "simstate.evaluation.evaluate",
    "register": "simstate.vector.registration",
    "verify": "simstate.verification.checks",
}

if _clash := mujoco_clash():  # the program's own `import mujoco` may be the next to fail
    warnings.warn(_clash, stacklevel=2)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("control", "shapes"):
            require_mujoco()
            return import_module(f"simstate.{name}")
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'simstate' has no attribute {name!r}")
        require_mujoco()
        return getattr(import_module(_ON_FIRST_USE[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
