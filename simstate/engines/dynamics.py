"""An articulation's mass matrix and Jacobians, from either engine's arrays."""

from collections.abc import Callable, Sequence
from functools import cached_property

import mujoco
import numpy as np
import torch
from torch import Tensor

from simstate.engines.protocol import Engine
from simstate.geometry.rotations import cross


class Dynamics:
    """`dofs` are the model's degrees of freedom that make the columns."""

    def __init__(
        self,
        model: mujoco.MjModel,
        dofs: Sequence[int],
        engine: Callable[[], Engine],
        device: torch.device,
    ) -> None:
        self._engine, self._device, self._dofs = engine, device, list(dofs)
        self._roots = model.body_rootid.tolist()
        self._moves = np.array([np.isin(dofs, chain(model, body)) for body in range(model.nbody)])
        # `M` stores the lower triangle's entries row by row. -1 stands for a zero.
        rows = np.repeat(np.arange(model.nv), model.M_rownnz)
        places = np.full((model.nv, model.nv), -1)
        places[rows, model.M_colind] = places[model.M_colind, rows] = np.arange(len(rows))
        self._places = places[np.ix_(self._dofs, self._dofs)]

    def mass_matrix(self) -> Tensor:
        places, is_zero = self._matrix_layout
        stored = self._engine().sparse_mass_matrix().index_select(1, places).float()
        return stored.view(len(stored), *is_zero.shape).masked_fill_(is_zero, 0)

    def jacobian(self, body: int, points: Tensor) -> Tensor:
        """Of one world point on `body` for each env. The links must be current."""
        dofs, is_zero = self._jacobian_layout
        axes, centres = self._engine().motion_axes()
        # An axis is (angular, linear), taken about the centre of mass of its whole tree.
        angular, linear = axes.index_select(1, dofs).split(3, dim=2)
        arm = points - centres[:, self._roots[body]]
        columns = torch.cat([linear + cross(angular, arm[:, None]), angular], dim=2).float()
        return columns.transpose(1, 2).contiguous().masked_fill_(is_zero[body], 0)

    @cached_property
    def _matrix_layout(self) -> tuple[Tensor, Tensor]:
        return self._upload(self._places.clip(min=0).ravel()), self._upload(self._places < 0)

    @cached_property
    def _jacobian_layout(self) -> tuple[Tensor, Tensor]:
        return self._upload(np.array(self._dofs, np.int64)), self._upload(~self._moves)

    def _upload(self, array: np.ndarray) -> Tensor:
        with torch.inference_mode(False):
            return torch.from_numpy(array).to(self._device)


def chain(model: mujoco.MjModel, body: int) -> list[int]:
    """The degrees of freedom that move a body."""
    weld, dofs = model.body_weldid[body], []
    dof = model.body_dofadr[weld] + model.body_dofnum[weld] - 1 if model.body_dofnum[weld] else -1
    while dof >= 0:
        dofs.append(int(dof))
        dof = model.dof_parentid[dof]
    return dofs
