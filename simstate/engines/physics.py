"""The buffer of per-env physics and applied forces."""

from collections.abc import Mapping, Sequence

import mujoco
import numpy as np
import torch
from torch import Tensor

# MuJoCo derives constants from these, which must follow them.
INERTIAL = ("mass", "center_of_mass", "armature")
# The kinds of servo that have each gain.
SERVOS_WITH = {"kp": ("position",), "kd": ("position", "velocity")}
# With less, MuJoCo's contacts are so stiff that float32 gives NaN.
LEAST_FRICTION = 0.01


class PhysicsBuffer:
    """A row per env, with a block for each enabled quantity. The others take no memory.

    A block has one or three columns for each body, dof or actuator of the model. `enabled` lists
    those of them that may be written.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        enabled: Mapping[str, Sequence[int]],
        num_envs: int,
        device: torch.device,
    ) -> None:
        self.defaults = {name: np.ravel(values) for name, values in _defaults(model).items()}
        for body in enabled.get("friction", ()):  # its pairs may have another body's
            own = colliding_geoms(model) & (model.geom_bodyid == body)
            self.defaults["friction"][body] = model.geom_friction[own, 0].max(initial=0)
        self.starts: dict[str, int] = {}
        row = np.zeros(0)
        for name in self.defaults:
            if name in enabled:
                self.starts[name] = len(row)
                row = np.append(row, self.defaults[name])
        # `INERTIAL` comes first.
        self.inertial_width = sum(len(self.defaults[name]) for name in INERTIAL if name in enabled)

        def tensor(values: np.ndarray) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device)

        self.default_row = tensor(row)
        self.matrix = self.default_row.repeat(num_envs, 1)
        self.blocks = {
            name: self.matrix[:, self.starts[name] : self.starts[name] + len(values)]
            if name in enabled
            else tensor(values).expand(num_envs, -1)
            for name, values in self.defaults.items()
        }


def servo_kind(model: mujoco.MjModel, actuator: int) -> str | None:
    """Whether an actuator is a "position" or a "velocity" servo."""
    gains = (mujoco.mjtGain.mjGAIN_FIXED.value, mujoco.mjtGain.mjGAIN_PID.value)
    affine = model.actuator_biastype[actuator] == mujoco.mjtBias.mjBIAS_AFFINE
    if not affine or model.actuator_gaintype[actuator] not in gains:
        return None
    _, stiffness, damping = -model.actuator_biasprm[actuator, :3]
    return "position" if stiffness > 0 else "velocity" if damping > 0 else None


def colliding_geoms(model: mujoco.MjModel) -> np.ndarray:
    """A mask over the geoms."""
    mask = (model.geom_contype | model.geom_conaffinity) != 0
    mask[model.pair_geom1] = mask[model.pair_geom2] = True
    return mask


def body_frictions(model: mujoco.MjModel) -> np.ndarray:
    """The largest sliding friction of each body's geoms. One in explicit pairs has theirs."""
    of_geoms = np.where(colliding_geoms(model), model.geom_friction[:, 0], 0)
    paired = np.append(model.pair_geom1, model.pair_geom2)
    of_geoms[paired] = 0
    np.maximum.at(of_geoms, paired, np.tile(model.pair_friction[:, 0], 2))
    frictions = np.zeros(model.nbody)
    np.maximum.at(frictions, model.geom_bodyid, of_geoms)
    return frictions


def _defaults(model: mujoco.MjModel) -> dict[str, np.ndarray]:
    is_servo = np.array([servo_kind(model, i) is not None for i in range(model.nactuator)], bool)
    return {
        "mass": model.body_mass,
        "center_of_mass": model.body_ipos,
        "armature": model.dof_armature,
        "friction": body_frictions(model),
        "damping": model.dof_damping,
        "kp": np.where(is_servo, abs(model.actuator_biasprm[:, 1]), 0),
        "kd": np.where(is_servo, abs(model.actuator_biasprm[:, 2]), 0),
        "gravity": model.opt.gravity,
        "force": np.zeros((model.nbody, 3)),
        "torque": np.zeros((model.nbody, 3)),
    }
