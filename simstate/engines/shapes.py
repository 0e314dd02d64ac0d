"""Actors whose size or variant differs between envs, and all that follows from that.

An env's shape is a few numbers among its per-env quantities. A write of them also changes its mass
there. Each push then gives the engine the geoms, the bounds and the inertia that they stand for.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import mujoco
import numpy as np
import torch
import warp as wp
from torch import Tensor

from simstate.compute.launch import EXACT_MODULE, Launcher, in_both_precisions, shared_launcher
from simstate.compute.unfused import Access, unfused
from simstate.engines.physics import PhysicsBuffer
from simstate.engines.primitives import half_extents, proportions, radius_around, sized_geom
from simstate.geometry import rotations
from simstate.geometry.fused import vector_at

wp.set_module_options(EXACT_MODULE)

GEOM_FIELDS = ("geom_dataid", "geom_size", "geom_pos", "geom_quat", "geom_aabb", "geom_rbound")
# An actor's whole numbers: its geom's type, or -1 if it has variants; its first row of inertials;
# the first column of each of its quantities in the buffer, or -1; and its ids in the model.
_TYPE, _FIRST, _SHAPE, _MASS, _CENTER, _SCALE, _BODY, _GEOM = range(8)
# A row of inertials has a mass and three moments, and then these. A variant has no size.
_POSITION, _AXES, _SIZE = 4, 7, 11
_LANES = 8  # threads that share the copy of one variant
# The values in some of an engine's arrays with which a geom is as good as absent.
Hiding = Mapping[str, Any]


@dataclass(frozen=True)
class Variants:
    """The shapes among which one actor can change. Each is spread over the geoms of its body.

    Attributes:
        body: The id of that body.
        geoms: The ids of its geoms.
        present: Which of them each variant has, of shape `(variants, geoms)`.
        fields: Each of `GEOM_FIELDS`, of shape `(variants, geoms, ...)`.
        inertials: Each variant's mass, principal moments, centre of mass and axes of inertia, of
            shape `(variants, 11)`.
    """

    body: int
    geoms: np.ndarray
    present: np.ndarray
    fields: Mapping[str, np.ndarray]
    inertials: np.ndarray


@wp.func
def _inertial(actor: wp.array[int], rows: wp.array2d[float], shape: wp.array[float]) -> wp.vec4:
    """Return the mass and the principal moments of a shape, at the density of the build."""
    if actor[_TYPE] < 0:
        row = rows[actor[_FIRST] + int(shape[0])]
        return wp.vec4(row[0], row[1], row[2], row[3])
    row = rows[actor[_FIRST]]
    now = proportions(actor[_TYPE], vector_at(shape, 0))
    built = proportions(actor[_TYPE], vector_at(row, _SIZE))
    return wp.cw_mul(wp.vec4(row[0], row[1], row[2], row[3]), wp.cw_div(now, built))


@wp.kernel
def _keep_density(
    before_in: wp.array2d[float],
    after_in: wp.array2d[float],
    actor: wp.array[int],
    rows_in: wp.array2d[float],
    buffer_out: wp.array2d[float],
) -> None:
    """Give each env whose shape has changed the mass and the centre of mass of the new one."""
    env = wp.tid()
    old = _inertial(actor, rows_in, before_in[env])
    new = _inertial(actor, rows_in, after_in[env])
    if old[0] != new[0]:
        buffer_out[env, actor[_MASS]] = buffer_out[env, actor[_MASS]] / old[0] * new[0]
    if actor[_TYPE] < 0 and before_in[env, 0] != after_in[env, 0]:
        row = rows_in[actor[_FIRST] + int(after_in[env, 0])]
        for i in range(3):
            buffer_out[env, actor[_CENTER] + i] = row[_POSITION + i]


@wp.kernel
def _moments_per_kg(
    shapes_in: wp.array2d[float],
    actor: wp.array[int],
    rows_in: wp.array2d[float],
    out: wp.array2d[float],
) -> None:
    env = wp.tid()
    inertial = _inertial(actor, rows_in, shapes_in[env])
    for i in range(3):
        out[env, i] = inertial[1 + i] / inertial[0]


@wp.kernel
def _push_inertias(
    actors_in: wp.array2d[int],
    rows_in: wp.array2d[float],
    buffer_in: wp.array2d[float],
    inertia_out: wp.array3d[Any],
    aabb_out: wp.array3d[Any],
    rbound_out: wp.array2d[Any],
) -> None:
    """Set an actor's inertia, and the bounds of its geom if that has a size."""
    env, index = wp.tid()
    actor = actors_in[index]
    shape = buffer_in[env, actor[_SHAPE] :]
    inertial = _inertial(actor, rows_in, shape)
    factor = buffer_in[env, actor[_MASS]] / inertial[0]
    if actor[_SCALE] >= 0:
        factor *= buffer_in[env, actor[_SCALE]]
    for i in range(3):
        inertia_out[env, actor[_BODY], i] = inertia_out.dtype(factor * inertial[1 + i])
    if actor[_TYPE] >= 0 and aabb_out:
        size = vector_at(shape, 0)
        extents = half_extents(actor[_TYPE], size)
        rbound_out[env, actor[_GEOM]] = rbound_out.dtype(radius_around(actor[_TYPE], size))
        for i in range(3):
            aabb_out[env, actor[_GEOM], 3 + i] = aabb_out.dtype(extents[i])


_PUSH_INERTIAS = in_both_precisions(_push_inertias)


@wp.kernel
def _push_variants(
    spans_in: wp.array2d[int],
    places_in: wp.array2d[wp.int64],
    words_in: wp.array2d[int],
    buffer_in: wp.array2d[float],
    pushed_out: wp.array3d[int],
) -> None:
    """Copy the words of an actor's variant into the engine, unless they are there already.

    An actor's span is its column in the buffer, its first word and the one after its last. A word's
    places are its address in env 0 and the bytes to the next env's.
    """
    env, actor, lane = wp.tid()
    variant = int(buffer_in[env, spans_in[actor, 0]])
    if variant == pushed_out[env, actor, lane]:
        return
    pushed_out[env, actor, lane] = variant
    for word in range(spans_in[actor, 1] + lane, spans_in[actor, 2], _LANES):
        address = wp.uint64(places_in[word, 0] + wp.int64(env) * places_in[word, 1])
        target = wp.array(ptr=address, shape=(1,), dtype=int)
        target[0] = words_in[variant, word]


class Shapes:
    """All the actors of a scene whose shapes can change.

    Args:
        model: The scene's model.
        sized: The ids of the bodies whose size can be set.
        variants: The actors that have variants.
        buffer: The scene's per-env quantities.

    Attributes:
        variants: Those, by their bodies' ids.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        sized: Sequence[int],
        variants: Sequence[Variants],
        buffer: PhysicsBuffer,
    ) -> None:
        self.variants = {each.body: each for each in variants}
        self._model = model
        self._buffer = buffer
        self._sized = list(sized)
        self._bodies = [*sized, *self.variants]
        actors = []
        rows = np.zeros((0, _SIZE + 3))
        for body in self._bodies:
            geom = sized_geom(model, body) if body in sized else None
            others = (("mass", 1), ("center_of_mass", 3), ("inertia_scale", 1))
            columns = [buffer.starts[x] + n * body if x in buffer.starts else -1 for x, n in others]
            kind = -1 if geom is None else model.geom_type[geom]
            actors.append((kind, len(rows), self.column(body), *columns, body, geom or 0))
            if geom is None:
                own = np.pad(self.variants[body].inertials, ((0, 0), (0, 3)))
            else:
                own = np.append(inertial_of(model, body), model.geom_size[geom])
            rows = np.vstack([rows, own])
        self._actors = self._tensor(np.array(actors, np.int32))
        self._rows = self._tensor(rows.astype(np.float32))

    def __len__(self) -> int:
        return len(self._bodies)

    def __contains__(self, body: int) -> bool:
        return body in self._bodies

    def column(self, body: int) -> int:
        """Return the first column of a body's size or variant in the buffer's `matrix`."""
        starts = self._buffer.starts
        return starts["variant"] + body if body in self.variants else starts["size"] + 3 * body

    def forms(self, geom: int) -> Iterator[tuple[tuple[int, int, int], dict[str, Any]]]:
        """List the forms that a geom of the model can have, each with its `GEOM_FIELDS`.

        Three numbers come first: the column of its size, that of its variant, and that variant. A
        column is -1 if there is none.
        """
        model = self._model
        body = int(model.geom_bodyid[geom])
        if (variants := self.variants.get(body)) is None:
            sized = self.column(body) if body in self else -1
            yield (sized, -1, 0), {name: getattr(model, name)[geom] for name in GEOM_FIELDS}
            return
        slot = geom - variants.geoms[0]
        for index in np.flatnonzero(variants.present[:, slot]):
            fields = {name: values[index, slot] for name, values in variants.fields.items()}
            yield (-1, self.column(body), int(index)), fields

    @contextmanager
    def keeping_density(self, body: int) -> Iterator[None]:
        """Let a body's mass follow the writes of its shape inside the block."""
        before = self.values(body).clone()
        yield
        launch = shared_launcher(_keep_density, before.device)
        launch((len(before),), before, self.values(body), *self._tables(body), self._buffer.matrix)

    def values(self, body: int) -> Tensor:
        """Return a live view of a body's size `(num_envs, 3)` or variant `(num_envs, 1)`."""
        return self._buffer.matrix.narrow(1, self.column(body), 1 if body in self.variants else 3)

    @unfused(Access.READS)
    def inertia_per_kg(self, body: int) -> Tensor:
        """Return a body's inertia over its mass, in its own axes, of shape `(num_envs, 3, 3)`."""
        shapes = self.values(body)
        moments = shapes.new_empty(len(shapes), 3)
        actor, rows = self._tables(body)
        shared_launcher(_moments_per_kg, rows.device)((len(shapes),), shapes, actor, rows, moments)
        index = actor[_FIRST] + shapes[:, 0].long() * (body in self.variants)
        axes = rotations.to_matrix(rows[index, _AXES:_SIZE])
        return rotations.dot(axes[:, :, None] * axes[:, None], moments[:, None, None])[..., 0]

    def fields(self, hide: Hiding) -> list[str]:
        """Return the arrays of an engine's model that it writes."""
        names = ["body_inertia"] if self._bodies else []
        names += ["geom_aabb", "geom_rbound"] if self._sized else []
        for each in self.variants.values():
            names += [name for name, _, _ in self._contents(each, hide)]
        return list(dict.fromkeys(names))

    def pusher(self, per_env: Callable[[str], Tensor], hide: Hiding) -> Callable[[], None]:
        """Return what carries the shapes into the live `(num_envs, ...)` arrays from `per_env`.

        It must run after the push of the other quantities, whose inertias it overwrites.
        """
        matrix = self._buffer.matrix
        count = len(matrix)
        launches = []
        if self._bodies:
            inertia = per_env("body_inertia")
            bounds: Any = (None, None)
            if self._sized:
                bounds = per_env("geom_aabb").view(count, -1, 6), per_env("geom_rbound")
            fixed = (self._actors, self._rows, matrix, inertia, *bounds)
            launcher = Launcher(_PUSH_INERTIAS[inertia.element_size()], matrix.device, fixed)
            launches.append(partial(launcher, (count, len(self._bodies))))
        if self.variants:
            pushed = matrix.new_full((count, len(self.variants), _LANES), -1, dtype=torch.int32)
            tables = map(self._tensor, self._words(per_env, hide))
            launcher = Launcher(_push_variants, matrix.device, (*tables, matrix, pushed))
            launches.append(partial(launcher, tuple(pushed.shape)))

        def push() -> None:
            for launch in launches:
                launch()

        return push

    def _contents(self, each: Variants, hide: Hiding) -> list[tuple[str, Any, np.ndarray]]:
        """List the arrays that hold an actor's shape, its ids there, and each variant's values."""
        fields = dict(each.fields)
        for name, absent in hide.items():
            built = getattr(self._model, name)[each.geoms]
            values = fields.get(name, built[None])
            present = each.present.reshape(*each.present.shape, *[1] * (built.ndim - 1))
            fields[name] = np.where(present, values, absent)
        axes = ("body_iquat", [each.body], each.inertials[:, None, _AXES:_SIZE])
        return [axes, *((name, each.geoms, values) for name, values in fields.items())]

    def _words(self, per_env: Callable[[str], Tensor], hide: Hiding) -> list[np.ndarray]:
        """Return the spans, places and words that `_push_variants` takes."""
        most = max(len(each.present) for each in self.variants.values())
        spans = []
        places: list[tuple[int, int]] = []
        words = []
        for body, each in self.variants.items():
            start = len(places)
            for name, ids, values in self._contents(each, hide):
                field = per_env(name)
                own = (
                    torch.tensor(values, device="cpu").to(field.dtype).flatten(1).view(torch.int32)
                )
                words.append(np.pad(own.numpy(), ((0, most - len(own)), (0, 0))))
                offsets = range(0, field[0, 0].nbytes, 4)
                stride = field.stride(0) * field.element_size()
                places += [(field[0, i].data_ptr() + k, stride) for i in ids for k in offsets]
            spans.append((self.column(body), start, len(places)))
        return [np.array(spans, np.int32), np.array(places, np.int64), np.hstack(words)]

    def _tables(self, body: int) -> tuple[Tensor, Tensor]:
        return self._actors[self._bodies.index(body)], self._rows

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._buffer.matrix.device)


def inertial_of(model: mujoco.MjModel, body: int) -> np.ndarray:
    """Return a body's row of `Variants.inertials`."""
    own = model.body(body)
    return np.concatenate([own.mass, own.inertia, own.ipos, own.iquat])
