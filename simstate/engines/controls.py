"""What a model's actuators can take as a control, and what they remember of earlier ones."""

import mujoco
import numpy as np
import torch
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.view import View

_FILTERS = (mujoco.mjtDyn.mjDYN_FILTER.value, mujoco.mjtDyn.mjDYN_FILTEREXACT.value)


def control_ranges(model: mujoco.MjModel) -> np.ndarray:
    """Return the `(nu, 2)` ranges to which the engine clamps controls, infinite if it does not."""
    clamps = not model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL
    is_clamped = model.actuator_ctrllimited[:, None] & clamps
    return np.where(is_clamped, model.actuator_ctrlrange, [-np.inf, np.inf])


def may_be_huge(model: mujoco.MjModel) -> np.ndarray:
    """Return a mask of the controls that no clamp keeps below MuJoCo's largest value.

    If one of them goes past it, MuJoCo's C engine takes all of that env's controls for zero.
    """
    return (abs(control_ranges(model)) >= mujoco.mjMAXVAL).any(axis=1)


def remembers_controls(model: mujoco.MjModel) -> bool:
    """Tell whether any actuator has a delay or a filter."""
    return bool((model.actuator_historyadr >= 0).any() or len(_filtered(model)))


class ControlMemory:
    """The state of the actuators' delays and filters, which depends on earlier controls.

    Make it while the scene is new. `history` and `act` are the engine's fields of those names.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        context: WriteContext,
        ctrl: Tensor,
        history: Tensor,
        act: Tensor,
    ) -> None:
        def tensor(values: np.ndarray) -> Tensor:
            return torch.tensor(values, device=ctrl.device)

        self._ctrl = ctrl
        samples, sources = _history_columns(model)
        self._history = View(context, "history", history, columns=samples) if samples else None
        self._sources = tensor(np.array(sources, np.int64))

        filtered = _filtered(model)
        inputs = model.actuator_ctrladr[filtered].astype(np.int64)
        states = (model.actuator_actadr + model.actuator_actnum - 1)[filtered].tolist()
        self._filters = View(context, "act", act, columns=states) if states else None
        self._inputs = tensor(inputs)
        self._defaults = ctrl[0, self._inputs]
        self._low, self._high = tensor(control_ranges(model)[inputs].T.astype(np.float32))

    def restart(self, mask: Tensor | None = None) -> None:
        """Set each delay and filter as if its present control had always been held.

        It acts on the envs in `mask`, or all. A filter whose control is the default keeps its
        state, which may come from a keyframe.
        """
        if self._history is not None:
            self._history.write(self._ctrl.index_select(1, self._sources), mask)
        if self._filters is not None:
            controls = self._ctrl.index_select(1, self._inputs)
            settled = controls.clamp(self._low, self._high)
            states = torch.where(controls == self._defaults, self._filters.read(), settled)
            self._filters.write(states, mask)


def _filtered(model: mujoco.MjModel) -> np.ndarray:
    """Return the ids of the actuators that filter a single control."""
    return np.flatnonzero(np.isin(model.actuator_dyntype, _FILTERS) & (model.actuator_ctrlnum == 1))


def _history_columns(model: mujoco.MjModel) -> tuple[list[int], list[int]]:
    """Return the history's columns that hold past controls, and the control that each is of."""
    samples: list[int] = []
    sources: list[int] = []
    for actuator in np.flatnonzero(model.actuator_historyadr >= 0):
        count = model.actuator_history[actuator, 0]
        first = model.actuator_ctrladr[actuator]
        controls = list(range(first, first + model.actuator_ctrlnum[actuator])) * count
        start = model.actuator_historyadr[actuator] + 2 + count  # after a header, and the times
        samples += range(start, start + len(controls))
        sources += controls
    return samples, sources
