"""Makes the handles of an imported model."""

import mujoco
import torch

from simstate.assets.base import left_on_the_world
from simstate.assets.keyframes import Keyframe
from simstate.assets.model import Imported
from simstate.engines.sensing import sensor_kind
from simstate.structs.articulation import Articulation, Joint, Parts
from simstate.structs.bodies import Actor, Link, RootLink
from simstate.structs.sensors import Sensor, Site


def make_articulation(
    name: str, imported: Imported, start: Keyframe, device: torch.device
) -> Articulation:
    model = imported.model
    bodies = _bodies(name, imported)
    joints = [model.joint(i) for i in range(model.njnt) if not _is_free(model, i)]

    def qpos(keyframe: Keyframe) -> list[float]:
        return [float(x) for each in joints for x in keyframe.qpos.get(each.name, each.qpos0)]

    parts = Parts(
        joints={joint.name: _joint(imported, joint.name) for joint in joints},
        mimics=imported.mimics,
        ctrl_widths={
            model.actuator(i).name: int(model.actuator_ctrlnum[i]) for i in range(model.nactuator)
        },
        links={model.body(i).name: each for i, each in bodies.items() if isinstance(each, Link)},
        actors={model.body(i).name: each for i, each in bodies.items() if isinstance(each, Actor)},
        sites={
            site.name: Site(f"{name}/{site.name}", bodies.get(site.bodyid[0]))
            for site in map(model.site, range(model.nsite))
        },
        sensors={
            each.name: Sensor(f"{name}/{each.name}", sensor_kind(model, each.id), int(each.dim[0]))
            for each in map(model.sensor, range(model.nsensor))
        },
        on_the_world=left_on_the_world(model),
        default_qpos=qpos(start),
        keyframes={key: qpos(keyframe) for key, keyframe in imported.keyframes.items()},
    )
    return Articulation(name, parts, fixed_base=imported.base.fixed, device=device)


def _bodies(name: str, imported: Imported) -> dict[int, Link | Actor]:
    model = imported.model
    base = imported.base
    links = set(imported.links)
    handles: dict[int, Link | Actor] = {}
    for body in map(model.body, range(1, model.nbody)):
        if body.name in base.mounts:
            continue
        if body.name not in links:
            handles[body.id] = Actor(f"{name}/{body.name}", kinematic=bool(body.mocapid[0] >= 0))
            continue
        link = (RootLink if body.name in base.roots else Link)(f"{name}/{body.name}")
        joints = range(body.jntadr[0], body.jntadr[0] + body.jntnum[0])
        link.joint_names = [model.joint(i).name for i in joints if not _is_free(model, i)]
        link.parent = handles.get(body.parentid[0])
        handles[body.id] = link
    return handles


def _is_free(model: mujoco.MjModel, joint: int) -> bool:
    return bool(model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_FREE)


def _joint(imported: Imported, name: str) -> Joint:
    is_ball = imported.model.joint(name).type[0] == mujoco.mjtJoint.mjJNT_BALL
    return Joint(*((4, 3) if is_ball else (1, 1)), limits=imported.limits(name))
