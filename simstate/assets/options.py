"""Settles a scene's solver options: the user's choice, or else a model file's, or else ours."""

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
    """The options that a model's file names, and any others that differ from MuJoCo's defaults."""

    def is_named(key: _Key) -> bool:
        if key.bit:
            return bool(getattr(spec.authored, key.field) & key.bit)
        return bool(spec.authored.option >> FIELDS.index(key.field) & 1)

    values = _read(spec.option)
    defaults = _read(mujoco.MjOption())
    return {key: x for key, x in values.items() if is_named(key) or x != defaults[key]}


class Options:
    """It has the fields of `mujoco.MjOption`, and remembers which of them were assigned.

    A field that was not assigned reads as the model files added so far state it.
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
        """Adopts what a model file states or a shape needs, except for assigned options."""
        assigned = self._assigned_values()
        _write(self._spec.option, {key: x for key, x in stated.items() if key not in assigned})
        self._seen.update(_read(self._spec.option))
        self._files[owner] = stated

    def without_files(self) -> Options:
        """The options as they would be if no file stated any."""
        options = Options()
        _write(options._spec.option, self._assigned_values())
        return options

    def conflicts(self) -> dict[_Key, dict[Any, str]]:
        """The options on which files disagree, with a file's owner for each value."""
        files = self._files.items()
        owners = {k: {stated[k]: owner for owner, stated in files if k in stated} for k in _KEYS}
        return {key: each for key, each in owners.items() if len(each) > 1}

    def write_to(self, option: mujoco.MjOption) -> None:
        """Raises if two files disagree on an option that was not assigned."""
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
        values = _read(self._spec.option)
        self._assigned.update(key for key in _KEYS if values[key] != self._seen[key])
        return {key: values[key] for key in self._assigned}


class _Vector(np.ndarray):
    """It reports `option.gravity[2] = x`, even where that is the value which it had."""

    on_write: Callable[[], None] | None = None

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        if self.on_write is not None:
            self.on_write()


class _Flags(int):
    """It knows which bits `|` and `&` have decided, so that the others are left to the files."""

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
    values = {name: getattr(option, name) for name in FIELDS}
    values |= {name: tuple(x.tolist()) for name, x in values.items() if isinstance(x, np.ndarray)}
    return {key: values[key.field] & key.bit if key.bit else values[key.field] for key in _KEYS}


def _write(option: mujoco.MjOption, values: OptionValues) -> None:
    for (name, bit), value in values.items():
        setattr(option, name, getattr(option, name) & ~bit | value if bit else value)


def _describe(key: _Key, value: Any) -> str:
    if key.bit:
        kind = _FLAGS[key.field]
        flag = f"group {key.bit.bit_length() - 1}" if kind is None else kind(key.bit).name
        return f"{'with' if value else 'without'} {flag}"
    return _ENUMS[key.field](value).name if key.field in _ENUMS else str(value)
