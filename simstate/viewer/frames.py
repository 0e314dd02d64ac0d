"""Copies what the viewer shows of a few envs to the host. Only this file reads the scene."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simstate.buffers.context import POSES
from simstate.compute.tensors import CPU
from simstate.scene.simulation import Simulation
from simstate.sensors.camera import Cameras
from simstate.sensors.rays import HeightScans, RayCasts
from simstate.vector.results import map_tensors


@dataclass(frozen=True)
class Wanted:
    """What a frame should have besides the bodies.

    Attributes:
        contacts: Whether it has the contacts.
        points: Whether it has the points that rays and height scans hit.
        channel: The bit of the channel that it has of each camera, or 0 for no pictures.
    """

    contacts: bool = False
    points: bool = False
    channel: int = 0


@dataclass(frozen=True)
class Frame:
    """A copy on the host of `n` envs at one moment, in the world frame and SI units.

    Attributes:
        envs: Their positions in the batch.
        focus: The index among them of the env that the view follows, and the pictures are of.
        bodies: The position and wxyz quaternion of each body and then each marker, `(n, rows, 7)`.
        physics: The per-env quantities, among which are sizes and variants.
        colors: The RGBA of each body that can be painted, as in `Sights`.
        contacts: A point and a force in each row, `(n, k, 6)`, or NaN.
        points: What rays and height scans hit, `(n, k, 3)`, or NaN.
        pictures: By a camera's name, its pose `(7,)` and its picture.
        more: The copies of any other tensors that were asked for.
    """

    envs: range
    focus: int
    bodies: np.ndarray
    physics: np.ndarray
    colors: np.ndarray
    contacts: np.ndarray
    points: np.ndarray
    pictures: Mapping[str, tuple[np.ndarray, np.ndarray]]
    more: Mapping[str, Any]


class PendingFrame:
    """A frame that a GPU may still be copying. Only the thread that steps the scene may hold it."""

    def __init__(
        self, envs: range, focus: int, parts: dict[str, Any], device: torch.device
    ) -> None:
        self._envs = envs
        self._focus = focus
        self._parts = map_tensors(lambda x: x.to(CPU, non_blocking=True, copy=True), parts)
        self._done = None
        if device.type == "cuda":
            self._done = torch.cuda.current_stream(device).record_event()

    @property
    def is_ready(self) -> bool:
        """Whether `result` would not wait."""
        return self._done is None or self._done.query()

    def result(self) -> Frame:
        """Wait for the copy, and return it in arrays that any thread may keep and free."""
        if self._done is not None:
            self._done.synchronize()
        return Frame(self._envs, self._focus, **map_tensors(_unpinned, self._parts))


def read_frame(simulation: Simulation, envs: range, wanted: Wanted, focus: int = 0) -> Frame:
    """Copy some envs to the host, as `start_frame` does, and wait for that."""
    return start_frame(simulation, envs, wanted, focus).result()


def start_frame(
    simulation: Simulation,
    envs: range,
    wanted: Wanted,
    focus: int = 0,
    more: Mapping[str, Any] | None = None,
) -> PendingFrame:
    """Start to copy some envs to the host, on the caller's stream. It changes no later result.

    On a GPU, only the thread that steps the scene may call it. MuJoCo Warp's contacts are those of
    the last step, so they are out of date after a reset or a restore.

    Args:
        simulation: The scene's insides, whose lock it takes.
        envs: The positions of some envs that lie side by side.
        wanted: What to copy besides the bodies.
        focus: The index among `envs` of the one whose cameras are drawn.
        more: Other tensors to copy, within dicts and tuples.
    """
    rows = slice(envs.start, envs.stop)
    stepper = simulation.stepper
    with simulation.context.lock, torch.inference_mode(False), torch.no_grad():
        simulation.refuse_in_hook("render")
        with stepper.hook():  # nothing writes in here, so the kinematics run once
            stepper.make_current(POSES)
            sights = simulation.renderer.gather(rows)
            contacts = sights.bodies.new_zeros(len(envs), 0, 6)
            if wanted.contacts:
                contacts = stepper.engine.list_contacts(rows)
            points = [sights.bodies.new_zeros(len(envs), 0, 3)]
            pictures = {}
            for kind in simulation.sensors:
                if wanted.points and isinstance(kind, RayCasts | HeightScans):
                    points += kind.hits(rows)
                if wanted.channel and isinstance(kind, Cameras):
                    env = envs[focus]
                    pictures = {x: kind.preview(x, env, wanted.channel) for x in kind.handles}
        parts = {
            "bodies": sights.bodies,
            "physics": sights.physics,
            "colors": sights.colors,
            "contacts": contacts,
            "points": torch.cat(points, dim=1),
            "pictures": pictures,
            "more": more or {},
        }
        return PendingFrame(envs, focus, parts, simulation.device)


def _unpinned(tensor: Tensor) -> np.ndarray:
    """Copy a tensor, since freeing pinned memory is a call of CUDA's."""
    return tensor.numpy().copy()
