"""Describes the env around a policy, so that a checkpoint alone tells a robot's controller all."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from typing import Any

import mujoco
import numpy as np
from gymnasium import spaces

from simstate.engines.actuation import (
    INPUTS,
    drives_one_joint,
    has_speed_limit,
    read_force_limit,
    servo_gains,
    servo_kind,
    speed_line,
)
from simstate.engines.controls import control_ranges
from simstate.engines.quantities import QUANTITIES
from simstate.recording.recorder import Recorder
from simstate.recording.setup import changes
from simstate.train.action_map import Control, measure_action_map
from simstate.vector.env import TaskVectorEnv
from simstate.wrappers import NormalizeReward, RecordEpisodeStatistics

Entry = dict[str, Any]
_HARMLESS = (NormalizeReward, RecordEpisodeStatistics, Recorder)  # to observations and actions
_COMPARED = ("default_position", "gear", "kp", "kd", "force_limit", "velocity_limit")


@dataclass(frozen=True)
class Interface:
    """What lies between a policy and its robots. A checkpoint stores these fields by name.

    Attributes:
        control_period: The seconds in an env step.
        obs_dtypes: The name of each observation group's dtype.
        action_space: The action space of one env, as `describe_space` has it.
        wrappers: The names of the env's wrappers that may change observations or actions.
        joints: An entry for each joint, as an exported policy's metadata has it.
        actuators: One for each actuator, likewise.
        cameras: One for each camera, likewise.
    """

    control_period: float
    obs_dtypes: dict[str, str]
    action_space: Entry
    wrappers: list[str]
    joints: list[Entry]
    actuators: list[Entry]
    cameras: list[Entry]

    @property
    def may_gain_formulas(self) -> bool:
        """Whether it has actuators, none with a formula, and the task gets the policy's actions."""
        has_some = any("from_action" in x for x in self.actuators)
        return bool(self.actuators) and not self.wrappers and not has_some


def describe_env(env: Any) -> Interface:
    """Describe an `RslRlEnv` whose episodes are new. It only reads, so it finds no formula."""
    core = env.batch.core
    groups = env.get_observations().items()
    return Interface(
        control_period=_control_period(core),
        obs_dtypes={name: str(x.dtype).removeprefix("torch.") for name, x in groups},
        action_space=describe_space(env.env.single_action_space),
        wrappers=_wrappers_of(env.env, core),
        joints=_describe_joints(core),
        actuators=_describe_actuators(core)[0],
        cameras=[
            {"name": name, "size": list(x.size), "intrinsics": x.intrinsics[0].tolist()}
            for name, x in core.scene.cameras.items()
        ],
    )


def with_formulas(interface: Interface, core: TaskVectorEnv) -> Interface:
    """Add each actuator's "from_action", by trying the hooks of an env that will train no more."""
    if not interface.may_gain_formulas:
        return interface
    _, controls = _describe_actuators(core)
    actuators = list(interface.actuators)
    for i, formula in zip(controls, measure_action_map(core, [*controls.values()]), strict=True):
        if formula is not None:
            actuators[i] = actuators[i] | {"from_action": formula}
    return replace(interface, actuators=actuators)


def changes_in(core: TaskVectorEnv, since: Interface) -> list[str]:
    """Return a phrase for each change to the control period, a joint or an actuator of an env."""
    then = _as_conditions(since.control_period, since.joints, since.actuators)
    actuators, _ = _describe_actuators(core)
    return changes(then, _as_conditions(_control_period(core), _describe_joints(core), actuators))


def describe_space(space: Any) -> Entry:
    """Return an action space as the name of its class and the arguments that make it again."""
    if isinstance(space, spaces.Dict):
        return {"Dict": {key: describe_space(inner) for key, inner in space.items()}}
    if isinstance(space, spaces.Box):
        return {"Box": {"low": space.low, "high": space.high, "dtype": space.low.dtype.name}}
    if isinstance(space, spaces.MultiBinary):
        return {"MultiBinary": {"n": space.shape}}
    if isinstance(space, spaces.Discrete):
        return {"Discrete": {"n": space.n, "start": space.start}}
    return {"MultiDiscrete": {"nvec": space.nvec, "start": space.start}}


def make_space(description: Entry) -> Any:
    """Undo `describe_space`."""
    ((kind, arguments),) = description.items()
    if kind == "Dict":
        return spaces.Dict([(key, make_space(inner)) for key, inner in arguments.items()])
    kinds = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)
    return {each.__name__: each for each in kinds}[kind](**arguments)


def _control_period(core: TaskVectorEnv) -> float:
    return float(f"{core.task.dt:.12g}")


def _as_conditions(period: float, joints: list[Entry], actuators: list[Entry]) -> dict[str, str]:
    """Name the values on which the meaning of a policy's observations and actions depends."""
    conditions = {"the control period": f"{period:g} s"}
    for kind, entries in (("joint", joints), ("actuator", actuators)):
        for i, entry in enumerate(entries):
            name = conditions[f"{kind} {i}"] = entry["name"]
            for key in _COMPARED:
                if isinstance(entry.get(key), float):
                    conditions[f"the {key} of {entry['articulation']}/{name}"] = f"{entry[key]:g}"
    return conditions


def _wrappers_of(env: Any, core: TaskVectorEnv) -> list[str]:
    if env is core:
        return []
    return [*([] if type(env) in _HARMLESS else [type(env).__name__]), *_wrappers_of(env.env, core)]


def _first_columns(core: TaskVectorEnv, part: str) -> dict[tuple[str, str], int]:
    """Return where each articulation's joints start in "qpos", or its actuators in "ctrl"."""
    layouts = core.scene.simulation.contents.layouts.items()
    widths = {(k, name): n for k, x in layouts for name, n in x.columns[part].widths.items()}
    return dict(zip(widths, accumulate(widths.values(), initial=0), strict=False))


def _describe_joints(core: TaskVectorEnv) -> list[Entry]:
    """Return an entry for each joint, in the order of the scene's `qpos`."""
    simulation = core.scene.simulation
    model = simulation.model
    defaults = [x for robot in core.scene.articulations.values() for x in robot.default_qpos.cpu()]
    starts = simulation.buffers.qpos[core.episode_step == 0].cpu().numpy()
    entries = []
    for (owner, name), column in _first_columns(core, "qpos").items():
        joint = model.joint(f"{owner}/{name}")
        kind = mujoco.mjtJoint(joint.type[0]).name.removeprefix("mjJNT_").lower()
        entry: Entry = {"articulation": owner, "name": name, "type": kind}
        if kind == "ball":
            entry["default_position"] = _floats(defaults[column : column + 4])
        else:
            entry["default_position"] = float(defaults[column])
            entry["limits"] = _floats(simulation.contents.layouts[owner].joints[name].limits)
            if len(starts):
                entry["start_range"] = _floats([starts[:, column].min(), starts[:, column].max()])
        if mimic := simulation.contents.layouts[owner].mimics.get(name):
            entry["mimic"] = asdict(mimic)
        entry["gravity_compensation"] = float(model.body_gravcomp[joint.bodyid[0]])
        entries.append(entry)
    return entries


def _describe_actuators(core: TaskVectorEnv) -> tuple[list[Entry], dict[int, Control]]:
    """Return an entry for each actuator as it was built, and by their positions their controls."""
    simulation = core.scene.simulation
    model = simulation.model
    joint_columns = _first_columns(core, "qpos")
    force_limits = read_force_limit(QUANTITIES["force_limit"], model, ())
    ranges = control_ranges(model)
    entries: list[Entry] = []
    controls = {}
    for (owner, name), column in _first_columns(core, "ctrl").items():
        i = model.actuator(f"{owner}/{name}").id
        entry: Entry = {"articulation": owner, "name": name, "type": _kind_of(model, i)}
        joint_column, joint_limits = None, (-np.inf, np.inf)
        if drives_one_joint(model, i):
            joint = model.joint(model.actuator_trnid[i, 0]).name.removeprefix(f"{owner}/")
            entry |= {"joint": joint, "gear": float(model.actuator_gear[i, 0])}
            joint_column = joint_columns[owner, joint]
            joint_limits = simulation.contents.layouts[owner].joints[joint].limits
        if servo_kind(model, i):
            entry["kp"], entry["kd"] = _floats(abs(servo_gains(model, i)))
        entry |= {"force_limit": force_limits[i], "velocity_limit": speed_line(model, i)[1]}
        if model.actuator_ctrlnum[i] == 1:
            limits = ranges[model.actuator_ctrladr[i]]
            controls[len(entries)] = Control(column, limits, joint_column, joint_limits)
        entries.append(entry)
    return entries, controls


def _kind_of(model: mujoco.MjModel, i: int) -> str:
    """Tell whether an actuator's control is a "position", a "velocity", a "motor" force or "other".

    A servo whose control is scaled, shifted or integrated on its way to the target is "other".
    """
    if has_speed_limit(model, i):
        return next(kind for kind, x in INPUTS.items() if x == model.actuator_ctrlspec[i])
    kind = servo_kind(model, i)
    kp, kd = servo_gains(model, i)
    is_direct = (
        model.actuator_ctrlnum[i] == 1
        and model.actuator_dyntype[i] != mujoco.mjtDyn.mjDYN_INTEGRATOR
        and model.actuator_gaintype[i] == mujoco.mjtGain.mjGAIN_FIXED
        and model.actuator_gainprm[i, 0] == {"position": kp, "velocity": kd, None: 1}[kind]
    )
    is_unbiased = model.actuator_biastype[i] == mujoco.mjtBias.mjBIAS_NONE
    if is_direct and kind and not model.actuator_biasprm[i, 0]:
        return kind
    return "motor" if is_direct and is_unbiased else "other"


def _floats(values: Iterable[Any]) -> list[float]:
    return [float(x) for x in values]
