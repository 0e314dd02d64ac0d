"""Resolves a scene's solver options: the user's choice, or else a model file's, or the default."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import mujoco
import numpy as np

DEFAULT_TIMESTEP = 0.005
# In the order of MuJoCo's struct, which is that of the bits of `MjSpec.authored.option`.
FIELDS = [name for name in vars(type(mujoco.MjSpec().option)) if not name.startswith("_")]
_FLAGS = {
    "disableflags": mujoco.mjtDisableBit,
    "enableflags": mujoco.mjtEnableBit,
    "disableactuator": None,
}
_ENUMS = {
    "integrator": mujoco.mjtIntegrator,
    "cone": mujoco.mjtCone,
    "jacobian": mujoco.mjtJacobian,
    "solver": mujoco.mjtSolver,
    "fricmix": mujoco.mjtFricMix,
    "solmix": mujoco.mjtSolMix,
}
_BITS = [1 << i for i in range(31)]


class _Key(NamedTuple):
    """One option: a field, or one bit of a field of flags."""

    field: str
    bit: int = 0


_KEYS = [_Key(name, bit) for name in FIELDS for bit in (_BITS if name in _FLAGS else [0])]
OptionValues = Mapping[_Key, Any]
ELLIPTIC_CONES: OptionValues = {_Key("cone"): int(mujoco.mjtCone.mjCONE_ELLIPTIC)}


def stated_options(spec: mujoco.MjSpec) -> OptionValues:
    """Return the options that a model's file names, and others that are not MuJoCo's defaults."""

    def is_named(key: _Key) -> bool:
        if key.bit:
            return bool(getattr(spec.authored, key.field) & key.bit)
        return bool(spec.authored.option >> FIELDS.index(key.field) & 1)

    values = _read(spec.option)
    defaults = _read(mujoco.MjOption())
    return {key: x for key, x in values.items() if is_named(key) or x != defaults[key]}


class Options:
    """MuJoCo's solver options for a whole scene, which `SceneBuilder.option` returns.

    It has every field of `mujoco.MjOption`, and those below are the usual ones. A field that you do
    not assign is as the model files added so far state it, or else at its default. If two files
    disagree on one, the build raises until you assign it. On a field of flags, `|=` and `&=` decide
    only the bits that they name.

    Attributes:
        timestep (float): The seconds in one substep, by default 0.005.
        gravity (numpy.ndarray): The acceleration of gravity in m/s² and world axes, of shape
            `(3,)`, by default `(0, 0, -9.81)`.
        wind (numpy.ndarray): The velocity of the medium in m/s and world axes, of shape `(3,)`, by
            default zero.
        density (float): The density of the medium in kg/m³, by default 0.
        viscosity (float): The viscosity of the medium in Pa s, by default 0.
        integrator (int): A `mujoco.mjtIntegrator`, by default implicitfast.
        solver (int): A `mujoco.mjtSolver`, by default Newton.
        cone (int): The friction cone as a `mujoco.mjtCone`, by default pyramidal. A shape or ground
            with a friction between 0 and 0.01 states elliptic, as a file would.
        impratio (float): The ratio of a contact's frictional to its normal impedance, by default 1.
        iterations (int): The most iterations of the solver, by default 100.
        tolerance (float): The threshold at which the solver stops early, by default 1e-8.
        ls_iterations (int): The most iterations of the solver's line search, by default 50.
        noslip_iterations (int): The most iterations of the no-slip solver, by default 0 for none.
        ccd_iterations (int): The most iterations of a convex collision, by default 35.
        disableflags (int): The `mujoco.mjtDisableBit` bits of the features to turn off.
        enableflags (int): The `mujoco.mjtEnableBit` bits of the features to turn on.
    """

    _spec: mujoco.MjSpec  # it holds the values
    _seen: dict[_Key, Any]  # those values, as they were when a file was last added
    _assigned: set[_Key]
    _files: dict[str, OptionValues]  # what each file states, by its owner

    def __init__(self) -> None:
        spec = mujoco.MjSpec()
        spec.option.timestep = DEFAULT_TIMESTEP
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        # `__setattr__` takes only options.
        vars(self).update(_spec=spec, _seen=_read(spec.option), _assigned=set(), _files={})

    def __getattr__(self, name: str) -> Any:
        if name not in FIELDS:
            raise AttributeError(f"there is no option {name!r}; there are {', '.join(FIELDS)}")
        value = getattr(self._spec.option, name)
        if isinstance(value, np.ndarray):
            vector = value.view(_Vector)
            vector.on_write = lambda: self._assigned.add(_Key(name))
            return vector
        return _Flags(value, 0) if name in _FLAGS else value

    def __setattr__(self, name: str, value: Any) -> None:
        getattr(self, name)  # raises for an unknown option
        setattr(self._spec.option, name, value)
        bits = value.touched if isinstance(value, _Flags) else -1
        self._assigned.update(k for k in _KEYS if k.field == name and (k.bit & bits or not k.bit))

    def add_file(self, owner: str, stated: OptionValues) -> None:
        """Adopt the options that a model file states or a shape needs, but for assigned ones.

        `owner` names that file or shape in the error for a conflict.
        """
        assigned = self._assigned_values()
        _write(self._spec.option, {key: x for key, x in stated.items() if key not in assigned})
        self._seen.update(_read(self._spec.option))
        self._files[owner] = stated

    def without_files(self) -> Options:
        """Return the options as they would be if no file stated any."""
        options = Options()
        _write(options._spec.option, self._assigned_values())
        return options

    def conflicts(self) -> dict[_Key, dict[Any, str]]:
        """Return the options on which files disagree, with the owner of a file for each value."""
        files = self._files.items()
        owners = {k: {stated[k]: owner for owner, stated in files if k in stated} for k in _KEYS}
        return {key: each for key, each in owners.items() if len(each) > 1}

    def write_to(self, option: mujoco.MjOption) -> None:
        """Copy all values into `option`, or raise if files disagree on an unassigned one."""
        assigned = self._assigned_values()
        problems = []
        for key, owners in self.conflicts().items():
            if key not in assigned:
                values = " and ".join(f"{_describe(key, x)} in {owners[x]}" for x in owners)
                problems.append(f"{key.field} is {values}")
        if problems:
            raise ValueError(
                f"a scene has one set of options, and its models disagree: {'; '.join(problems)}. "
                f"Choose by assigning builder.option.{problems[0].split()[0]}"
                + (", and the others too" if len(problems) > 1 else "")
            )
        _write(option, _read(self._spec.option))

    def __repr__(self) -> str:
        return f"Options({', '.join(f'{name}={getattr(self, name)}' for name in FIELDS)})"

    def _assigned_values(self) -> dict[_Key, Any]:
        """Return the options that the user assigned, or changed in place."""
        values = _read(self._spec.option)
        self._assigned.update(key for key in _KEYS if values[key] != self._seen[key])
        return {key: values[key] for key in self._assigned}


class _Vector(np.ndarray):
    """A vector option that reports `option.gravity[2] = x`, even if the value stays the same."""

    on_write: Callable[[], None] | None = None

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        if self.on_write is not None:
            self.on_write()


class _Flags(int):
    """A field of flags that knows which bits `|` and `&` decided, and leaves the rest to files."""

    touched: int

    def __new__(cls, value: int, touched: int) -> _Flags:
        flags = super().__new__(cls, value)
        flags.touched = touched
        return flags

    def __or__(self, other: Any) -> _Flags:
        return _Flags(int(self) | int(other), self.touched | int(other))

    def __and__(self, other: Any) -> _Flags:
        return _Flags(int(self) & int(other), self.touched | ~int(other))


def _read(option: mujoco.MjOption) -> dict[_Key, Any]:
    """Return the value of every option, with a tuple for a vector."""
    values = {name: getattr(option, name) for name in FIELDS}
    values |= {name: tuple(x.tolist()) for name, x in values.items() if isinstance(x, np.ndarray)}
    return {key: values[key.field] & key.bit if key.bit else values[key.field] for key in _KEYS}


def _write(option: mujoco.MjOption, values: OptionValues) -> None:
    for (name, bit), value in values.items():
        setattr(option, name, getattr(option, name) & ~bit | value if bit else value)


def _describe(key: _Key, value: Any) -> str:
    """Format an option's value for an error message."""
    if key.bit:
        kind = _FLAGS[key.field]
        flag = f"group {key.bit.bit_length() - 1}" if kind is None else kind(key.bit).name
        return f"{'with' if value else 'without'} {flag}"
    return _ENUMS[key.field](value).name if key.field in _ENUMS else str(value)
