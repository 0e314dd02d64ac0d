"""One env of either engine's batch, as MuJoCo's C engine would step it."""

from collections.abc import Mapping
from typing import NamedTuple

import mujoco
import numpy as np
import torch
from torch import Tensor

from simstate.engines.mujoco_c import MujocoEngine
from simstate.engines.protocol import Buffers, Declared, Settings

WHOLE_STATE = mujoco.mjtState.mjSTATE_INTEGRATION
_MARGIN = 1e-10  # s, which is more than a float64 clock's rounding within a day


class EnvCopy(NamedTuple):
    """A copy on the host of all that one env's next step depends on. No tensor has a batch axis.

    Attributes:
        buffers: Its rows of the scene's buffers.
        carried: Its rows of `Engine.carried`.
    """

    buffers: list[Tensor]
    carried: Mapping[str, Tensor]


def copy_env(buffers: Buffers, carried: Mapping[str, Tensor], env: int) -> EnvCopy:
    """Copy the env at the position `env` to the host, which waits for the device."""
    return EnvCopy(
        [x[env].to("cpu", copy=True) for x in _tensors(buffers)],
        {name: x[env].to("cpu", copy=True) for name, x in carried.items()},
    )


def in_c_engine(
    env: EnvCopy, model: mujoco.MjModel, declared: Declared, buffers: Buffers
) -> tuple[mujoco.MjModel, np.ndarray]:
    """Return the model and the `WHOLE_STATE` with which the C engine would take an env's next step.

    An engine of one env takes it over, so every per-env quantity arrives as it does in a step.

    Args:
        env: The env.
        model: The scene's model for the C engine.
        declared: What else was declared, in that model's ids.
        buffers: New buffers on the CPU for one env of that model.
    """
    engine = MujocoEngine(model, buffers, Settings(None, None, None, declared))
    for buffer, row in zip(_tensors(buffers), env.buffers, strict=True):
        buffer[0] = row
    for name, row in env.carried.items():
        engine.carried[name][0] = row
    engine.take_over()
    own, data = engine.batch.get_model(0), engine.batch.get_data(0)
    if env.carried["time"].dtype == torch.float32:
        _keep_delays(own, data)
    state = np.zeros(mujoco.mj_stateSize(own, WHOLE_STATE))
    mujoco.mj_getState(own, data, state, WHOLE_STATE)
    return own, state


def _keep_delays(model: mujoco.MjModel, data: mujoco.MjData) -> None:
    """Let the C engine find in a float32 history the samples that MuJoCo Warp would.

    Only that engine allows for rounding in their times. So each is put a whole number of timesteps
    before the present, and each delay ends just after one.
    """
    timestep = model.opt.timestep
    for kind in ("actuator", "sensor"):
        starts, sizes, delays = (
            getattr(model, f"{kind}_{x}") for x in ("historyadr", "history", "delay")
        )
        for start, count in zip(starts[starts >= 0], sizes[starts >= 0, 0], strict=True):
            times = data.history[start + 2 :][:count]  # after a header
            times[:] = data.time - np.round((data.time - times) / timestep) * timestep
        delays[delays > _MARGIN] -= _MARGIN


def _tensors(buffers: Buffers) -> list[Tensor]:
    return [buffers.bodies, buffers.qpos, buffers.qvel, buffers.ctrl, buffers.physics.matrix]
