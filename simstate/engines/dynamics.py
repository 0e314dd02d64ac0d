"""An articulation's mass matrix and Jacobians, from either engine's arrays."""

from collections.abc import Callable, Sequence
from functools import cached_property

import mujoco
import numpy as np
import torch
from torch import Tensor

from simstate.compute.unfused import Access, unfused
from simstate.engines.protocol import Engine
from simstate.geometry.rotations import cross


class Dynamics:
    """The mass matrix and Jacobians of one articulation, whose columns are the model's `dofs`.

    The layouts are worked out at the first read, since a scene may hold hundreds of robots.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        dofs: Sequence[int],
        engine: Callable[[], Engine],
        device: torch.device,
    ) -> None:
        self._engine = engine
        self._device = device
        self._dofs = list(dofs)
        self._model = model
        self._still: dict[int, Tensor] = {}  # for a body, the columns that do not move it

    @unfused(Access.READS)
    def mass_matrix(self) -> Tensor:
        """Return the dense mass matrix, as float32 of shape `(num_envs, n, n)`."""
        places, is_zero = self._matrix_layout
        stored = self._engine().sparse_mass_matrix().index_select(1, places).float()
        return stored.view(len(stored), *is_zero.shape).masked_fill_(is_zero, 0)

    def jacobian(self, body: int, points: Tensor) -> Tensor:
        """Return the `(num_envs, 6, n)` Jacobian of each env's world point on `body`.

        Its rows are linear and then angular, in world axes. The links must be current.
        """
        if body not in self._still:
            self._still[body] = self._upload(~np.isin(self._dofs, chain(self._model, body)))
        axes, centres = self._engine().motion_axes()
        # An axis is (angular, linear), taken about the centre of mass of its whole tree.
        angular, linear = axes.index_select(1, self._columns).split(3, dim=2)
        arm = points - centres[:, int(self._model.body_rootid[body])]
        columns = torch.cat([linear + cross(angular, arm[:, None]), angular], dim=2).float()
        return columns.transpose(1, 2).contiguous().masked_fill_(self._still[body], 0)

    @cached_property
    def _matrix_layout(self) -> tuple[Tensor, Tensor]:
        """The place of each entry in MuJoCo's `M`, and a mask of those that are always zero.

        `M` holds the lower triangle, row by row.
        """
        model = self._model
        count = len(self._dofs)
        own = np.full(model.nv, -1)
        own[self._dofs] = range(count)
        rows = own[np.repeat(np.arange(model.nv), model.M_rownnz)]
        columns = own[model.M_colind]
        (entries,) = np.nonzero((rows >= 0) & (columns >= 0))
        places = np.full((count, count), -1)
        places[rows[entries], columns[entries]] = places[columns[entries], rows[entries]] = entries
        return self._upload(places.clip(min=0).ravel()), self._upload(places < 0)

    @cached_property
    def _columns(self) -> Tensor:
        return self._upload(np.array(self._dofs, np.int64))

    def _upload(self, array: np.ndarray) -> Tensor:
        with torch.inference_mode(False):
            return torch.from_numpy(array).to(self._device)


def chain(model: mujoco.MjModel, body: int) -> list[int]:
    """Return the degrees of freedom that move a body, from its own up to its root's."""
    weld = model.body_weldid[body]
    dofs = []
    dof = model.body_dofadr[weld] + model.body_dofnum[weld] - 1 if model.body_dofnum[weld] else -1
    while dof >= 0:
        dofs.append(int(dof))
        dof = model.dof_parentid[dof]
    return dofs
