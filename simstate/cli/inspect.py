"""The command `inspect`, which says what a model file holds and which guarantee it gets."""

import math
from collections.abc import Iterable, Sequence

import mujoco

from simstate.assets.keyframes import actuator_spans
from simstate.assets.model import ImportedModel
from simstate.engines.actuation import servo_kind
from simstate.engines.choice import ENGINES, guarantee_for
from simstate.scene.builder import SceneBuilder
from simstate.scene.start import is_outside_limits
from simstate.storage.text import format_table
from simstate.structs.articulation import Articulation

Rows = Iterable[Sequence[str]]


def inspect_model(file: str, fixed_base: bool | None, package_dirs: list[str]) -> None:
    """Print a model's links, joints, actuators and the like, and its guarantee on each engine."""
    builder = SceneBuilder()
    robot = builder.add_articulation(
        "robot", file, fixed_base=fixed_base, package_dirs=package_dirs
    )
    imported = builder.blueprint.robots["robot"].imported
    model = imported.model
    mass = sum(model.body(name).mass[0] for name in robot.links_map)
    base = "fixed" if robot.fixed_base else "floating"
    print(f"{file}: {base} base, {robot.dof} degrees of freedom in its joints, {mass:.4g} kg")

    _print_table(("link", "parent", "mass"), _links(robot, model))
    _print_table(("joint", "type", "limits", "force limits", "default"), _joints(robot, imported))
    _print_table(("actuator", "type", "drives", "ctrl limits", "force limits"), _actuators(model))
    sensors = [f"{name} ({sensor.kind})" for name, sensor in robot.sensors_map.items()]
    others = {
        "actors": robot.actors_map,
        "sites": robot.sites_map,
        "sensors": sensors,
        "keyframes": robot.keyframes,
    }
    print()
    for kind, names in others.items():
        print(f"{kind}: {', '.join(names) or 'none'}")

    scene_model, _ = builder.blueprint.compile("mujoco")
    print("\nalone in a scene, it gets:")
    for engine in ENGINES:
        try:
            guarantee, reason = guarantee_for(engine, scene_model)
            print(f"{engine}: {guarantee.name} ({reason})")
        except ValueError as error:
            print(f"{engine}: refused. {error}")


def _links(robot: Articulation, model: mujoco.MjModel) -> Rows:
    """Yield each link's name, parent and mass."""
    for name, link in robot.links_map.items():
        parent = "-" if link.parent is None else link.parent.name.partition("/")[2]
        yield name, parent, f"{model.body(name).mass[0]:.4g}"


def _joints(robot: Articulation, imported: ImportedModel) -> Rows:
    """Yield each joint's name, type, limits, force limits and default position."""
    model = imported.model
    for name in robot.joint_names:
        joint = model.joint(name)
        kind = mujoco.mjtJoint(joint.type[0]).name.removeprefix("mjJNT_").lower()
        if name in imported.mimics:
            kind += f", mimics {imported.mimics[name].leader}"
        qpos = imported.rest.qpos.get(name, joint.qpos0)
        note = " (outside its limits)" if is_outside_limits(imported, name, qpos) else ""
        limits = imported.limits(name)
        yield (
            name,
            kind,
            _limits(any(map(math.isfinite, limits)), limits),
            _limits(model.jnt_actfrclimited[joint.id], model.jnt_actfrcrange[joint.id]),
            " ".join(f"{x:.4g}" for x in qpos) + note,
        )


def _actuators(model: mujoco.MjModel) -> Rows:
    """Yield each actuator's name, type, what it drives, and its limits of control and force."""
    for i in range(model.nactuator):
        transmission = mujoco.mjtTrn(model.actuator_trntype[i]).name.removeprefix("mjTRN_").lower()
        on_joint = transmission.startswith("joint")
        target = model.joint(model.actuator_trnid[i, 0]).name if on_joint else f"a {transmission}"
        gain = mujoco.mjtGain(model.actuator_gaintype[i]).name.removeprefix("mjGAIN_").lower()
        kind = "motor" if gain == "fixed" else gain
        if servo := servo_kind(model, i):
            kind = f"{servo} servo"
        ctrl = actuator_spans(model, i)[0]
        limits = zip(model.actuator_ctrllimited[ctrl], model.actuator_ctrlrange[ctrl], strict=True)
        yield (
            model.actuator(i).name,
            kind,
            target,
            ", ".join(_limits(*each) for each in limits) or "-",
            _limits(model.actuator_forcelimited[i], model.actuator_forcerange[i]),
        )


def _limits(limited: bool, bounds: Sequence[float]) -> str:
    return f"{bounds[0]:.4g} to {bounds[1]:.4g}" if limited else "none"


def _print_table(header: Sequence[str], rows: Rows) -> None:
    """Print a table after an empty line, or say that there is nothing to put in it."""
    table = [header, *rows]
    print(f"\n{format_table(table)}" if len(table) > 1 else f"\n{header[0]}s: none")
