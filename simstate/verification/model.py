"""Tests the guarantee on a model alone, under random controls and with no task."""

import os
import warnings
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any
from xml.sax.saxutils import quoteattr

import mujoco
import numpy as np
import torch

from simstate.assets.model import Source, import_model
from simstate.assets.options import FIELDS
from simstate.compute.options import one_of
from simstate.engines.guarantee import Guarantee
from simstate.random.generator import Random
from simstate.scene.builder import SceneBuilder
from simstate.scene.scene import Scene
from simstate.verification.report import Check, Report
from simstate.verification.trial import Quantities, Trace, first_difference

STEPS = 300
GPU_ENVS = 4096
_SUFFIXES = (".xml", ".urdf", ".mjcf", ".xacro")
_OF_THE_FILE = ("fixed_base", "package_dirs", "actuators", "self_collision")
_OF_THE_BUILD = ("device", "backend", "engine", "guarantee", "nconmax", "njmax")
HELD = 10  # steps for which a control is held, and between two looks at the state
_SPEED = 0.3  # the spread of the starting velocities, in m/s and rad/s
_GROUNDS = [mujoco.mjtGeom.mjGEOM_PLANE.value, mujoco.mjtGeom.mjGEOM_HFIELD.value]


def is_model(reference: Any) -> bool:
    """Return whether the first argument of `verify` is a model, and not the id of a task."""
    if isinstance(reference, str):
        return Path(reference).suffix.lower() in _SUFFIXES
    return isinstance(reference, os.PathLike | mujoco.MjSpec)


def needs_ground(model: mujoco.MjModel) -> bool:
    """Return whether something in a model can fall, and it has no ground of its own."""
    is_loose = mujoco.mjtJoint.mjJNT_FREE.value in model.jnt_type
    return is_loose and not np.isin(model.geom_type, _GROUNDS).any()


class ModelTrial:
    """A recipe for runs of any of a batch's envs, whose inputs follow from the seed and their ids.

    The scene has a ground if something in it can fall and it has none. `options` are solver
    options, or go to `add_articulation` or `build`.

    Attributes:
        grown: The capacities that it builds with since an overflow, or else nothing.
    """

    def __init__(
        self, source: Source, num_envs: int, steps: int, seed: int, options: dict[str, Any]
    ) -> None:
        self._source = source
        self.num_envs = num_envs
        self.steps = steps
        self.seed = seed
        known = (*_OF_THE_FILE, "keyframe", *_OF_THE_BUILD, *FIELDS)
        for name in options:
            one_of("an option of a model", name, known)
        self._loading = {name: x for name, x in options.items() if name in _OF_THE_FILE}
        self._imported = import_model(source, **self._loading)
        self._solver = {k: _as_option(k, x) for k, x in options.items() if k in FIELDS}
        self._building = {name: x for name, x in options.items() if name in _OF_THE_BUILD}
        self._keyframe = options.get("keyframe", next(iter(self._imported.keyframes), None))
        self.grown: dict[str, Any] = {}

    def build(self, num_envs: int) -> Scene:
        """Build a scene with the model in each of `num_envs` envs."""
        builder = SceneBuilder()
        for name, value in self._solver.items():
            setattr(builder.option, name, value)
        if needs_ground(self._imported.model):
            builder.add_ground()
        with warnings.catch_warnings(action="ignore"):  # the first import has said it all
            builder.add_articulation(
                "model", self._source, keyframe=self._keyframe, **self._loading
            )
            return builder.build(num_envs, **self._building | self.grown)

    def run(self, ids: Sequence[int]) -> Trace:
        """Build a scene of the envs `ids`, play it, and return the trace.

        It starts again with more room after an overflow, and raises if more room cannot help.
        """
        while True:
            with closing(self.build(len(ids))) as scene:
                overflows = scene.simulation.engine.overflows
                room = overflows.capacities
                try:
                    return self.play(scene, ids)
                except RuntimeError:
                    if overflows.capacities == room:
                        raise
                    self.grown = dict(overflows.capacities)

    def play(self, scene: Scene, ids: Sequence[int]) -> Trace:
        """Take all the steps, and trace the state and the sensors whenever the controls change."""
        self.start(scene, ids)
        sensors = scene.articulations["model"].sensors_map
        trace = {}
        for step in range(0, self.steps, HELD):
            self.control(scene, ids, step)
            count = min(HELD, self.steps - step)
            scene.step(count)
            scene.check()
            read = {f"sensor {name}": x.value.cpu().numpy() for name, x in sensors.items()}
            trace[step + count] = scene.snapshot().data.parts() | read
        return trace

    def start(self, scene: Scene, ids: Sequence[int]) -> None:
        """Give the joints and the free bodies their starting velocities."""
        rng = self._rng(scene, 0)
        robot = scene.articulations["model"]
        robot.set_qvel(rng.normal("joints", std=_SPEED, shape=robot.dof)[ids])
        for root in scene.simulation.contents.free_roots:
            velocity = rng.normal(f"body {root.name}", std=_SPEED, shape=6)[ids]
            root.set_linear_velocity(velocity[:, :3])
            root.set_angular_velocity(velocity[:, 3:])

    def control(self, scene: Scene, ids: Sequence[int], step: int) -> None:
        """Draw each control within its range, or from -1 to 1 if it has none."""
        model = self._imported.model
        is_limited = model.actuator_ctrllimited[:, None]
        low, high = np.where(is_limited, model.actuator_ctrlrange, [-1, 1]).T
        controls = self._rng(scene, step).uniform("ctrl", low, high, shape=model.nu)
        scene.articulations["model"].set_ctrl(controls[ids])

    def _rng(self, scene: Scene, step: int) -> Random:
        rng = Random(self.seed, self.num_envs, device=scene.device)
        rng.seek(step=step)
        return rng


def verify_model(label: str, trial: ModelTrial) -> Report:
    """Compare a batch of a model with itself run again, reversed, and in parts."""
    with closing(trial.build(1)) as scene:
        device = torch.cuda.get_device_name(scene.device) if scene.device.type == "cuda" else "cpu"
        where = f"{device}, engine {scene.engine}"
        guarantee = scene.guarantee
        claim = f"{guarantee.name}: {scene.guarantee_reason}"
    count = trial.num_envs
    title = f"{label}: {count} envs, {trial.steps} steps, seed {trial.seed}; {where}\n{claim}"
    everyone = range(count)
    third = count // 3
    expected = trial.run(everyone)
    rerun = Guarantee.REPEATABLE
    invariant = Guarantee.BATCH_INVARIANT
    variants = {
        "twice": (everyone, rerun),
        "reversed": (everyone[::-1], invariant),
        "a subset": (everyone[third : third + max(count // 4, 1)], invariant),
        "two envs": (everyone[-2:], invariant),
        "alone": (everyone[third : third + 1], invariant),
    }
    checks = [_check_finite(expected[trial.steps], count)]
    notes = []
    for name, (ids, needed) in variants.items():
        if guarantee < needed:
            checks.append(Check(name, "skipped", f"it needs {needed.name}"))
            continue
        if count == 1 and needed is invariant:
            checks.append(Check(name, "skipped", "it needs num_envs of at least 2"))
            continue
        trace = trial.run(ids)
        ordered = sorted(ids)
        rows = np.argsort(ids)
        trace = {step: {k: x[rows] for k, x in now.items()} for step, now in trace.items()}
        difference = first_difference(expected, trace, ordered, ordered[0])
        checks.append(Check(name, "failed" if difference else "passed", difference or ""))
    if trial.grown:
        room = ", ".join(f"{name}={size}" for name, size in trial.grown.items())
        notes.append(f"The first capacities overflowed, so it ran with {room}.")
    if guarantee > Guarantee.NONE and count > 1 and checks[0].result == "passed":
        held = all(check.result != "failed" for check in checks[1:])
        notes.append(f"{guarantee.name} {'held' if held else 'did not hold'} on this device.")
    return Report(title, checks, None, notes)


def _as_option(name: str, value: Any) -> Any:
    """Return a solver option's value. Text means what it does in a file, as `"elliptic"` does."""
    if not isinstance(value, str):
        return value
    text = f"<mujoco><option {name}={quoteattr(value)}/></mujoco>"
    return np.copy(getattr(mujoco.MjSpec.from_string(text).option, name)).tolist()


def _check_finite(last: Quantities, count: int) -> Check:
    """Fail if every env has diverged. Such an env repeats like any other, but shows nothing."""
    diverged = 0
    if "engine/qpos" in last:
        diverged = int((~np.isfinite(last["engine/qpos"])).any(axis=1).sum())
    detail = f"{diverged} of {count} envs diverged" if diverged else ""
    return Check("stays finite", "failed" if diverged == count else "passed", detail)
