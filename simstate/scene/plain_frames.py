"""Puts the sites and cameras that a builder added into one env's spec, under their own names."""

from collections.abc import Mapping
from typing import NamedTuple

import mujoco
import numpy as np

from simstate.assets.arguments import Placement
from simstate.assets.looks import LAST_SHOWN_GROUP
from simstate.scene.blueprint import Blueprint
from simstate.sensors.camera import Cameras
from simstate.sensors.site import Site, Sites
from simstate.structs.frames import Frame

_NOWHERE = (np.zeros(3), np.array([1.0, 0, 0, 0]))
_FROM_OPENCV = (np.zeros(3), np.array([0.0, 1, 0, 0]))  # MuJoCo's cameras look along -z
_PIXEL = 1e-5  # m on a sensor. Only ratios count


class CameraCopy(NamedTuple):
    """One env's camera on the host: its pose `(7,)` on its mount, and its intrinsics `(3, 3)`."""

    pose: np.ndarray
    intrinsics: np.ndarray


def copy_cameras(blueprint: Blueprint, env: int) -> dict[str, CameraCopy]:
    """Copy the cameras of the env at the position `env` to the host, by name."""
    return {
        name: CameraCopy(
            *(x[env].cpu().double().numpy() for x in (each.local_pose.raw_pose, each.intrinsics))
        )
        for name, each in blueprint.sensors.of(Cameras).handles.items()
    }


def add_frames(
    spec: mujoco.MjSpec,
    model: mujoco.MjModel,
    blueprint: Blueprint,
    cameras: Mapping[str, CameraCopy],
) -> None:
    """Add sites and cameras to a spec, but for those of model files. `model` is it compiled."""
    sites = blueprint.sensors.of(Sites)
    bodies = {x: name for name, each in reversed(blueprint.contents.handles.items()) for x in each}

    def locate(frame: Frame | None) -> tuple[mujoco.MjsBody, Placement]:
        offset = _NOWHERE
        if isinstance(frame, Site):
            offset = sites.offset_of(frame) or _files_offset(model, frame.name)
            frame = frame.body
        return spec.worldbody if frame is None else spec.body(bodies[frame]), offset  # type: ignore[index]

    for name, site in sites.handles.items():
        if sites.offset_of(site) is not None:
            body, (p, q) = locate(site)
            body.add_site(name=name, pos=p, quat=q, group=LAST_SHOWN_GROUP + 1)
    for name, camera in blueprint.sensors.of(Cameras).handles.items():
        pose, ((fx, _, cx), (_, fy, cy), _) = cameras[name]
        if spec.camera(name) is not None or not np.isfinite(pose).all():
            continue
        body, offset = locate(camera.mount)
        p, q = _compose(_compose(offset, (pose[:3], pose[3:])), _FROM_OPENCV)
        size = np.array(camera.size)
        body.add_camera(
            name=name,
            pos=p,
            quat=q,
            resolution=camera.size,
            sensor_size=_PIXEL * size,
            focal_pixel=[fx, fy],
            principal_pixel=(size - 1) / 2 - [cx, cy],
        )


def _files_offset(model: mujoco.MjModel, site: str) -> Placement:
    return model.site(site).pos, model.site(site).quat


def _compose(first: Placement, second: Placement) -> Placement:
    p, q = np.zeros(3), np.zeros(4)
    mujoco.mju_mulPose(p, q, *first, *second)
    return p, q
