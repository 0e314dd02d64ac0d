"""Every public name says what it is, for the generated reference."""

import inspect
import re

import pytest

import simstate
import simstate.control
import simstate.rl
import simstate.shapes
import simstate.terrain
import simstate.train
import simstate.wrappers
import simstate_envs
from simstate.vector.env import TaskVectorEnv
from simstate.vector.single import TaskEnv

MODULES = (
    simstate,
    simstate.control,
    simstate.shapes,
    simstate.rl,
    simstate.terrain,
    simstate.train,
    simstate.wrappers,
    simstate_envs,
)
PUBLIC = [getattr(module, name) for module in MODULES for name in module.__all__]


def own_members(public):
    """A class's methods and properties, but for those that only a library's base class has."""
    if not inspect.isclass(public):
        return []
    bases = [base for base in public.__mro__ if base.__module__.startswith("simstate")]
    names = {name for base in bases for name in vars(base) if not name.startswith("_")}
    members = {name: inspect.getattr_static(public, name) for name in names}
    kinds = (property, classmethod, staticmethod)
    return [name for name, x in members.items() if inspect.isfunction(x) or isinstance(x, kinds)]


@pytest.mark.parametrize("public", [*PUBLIC, TaskVectorEnv, TaskEnv], ids=lambda x: x.__name__)
def test_a_public_name_and_its_members_start_with_a_sentence(public):
    docs = {name: inspect.getdoc(getattr(public, name)) for name in own_members(public)}
    docs[public.__name__] = public.__doc__
    first_lines = {name: (doc or "").partition("\n")[0] for name, doc in docs.items()}
    assert not {k: x for k, x in first_lines.items() if not re.fullmatch(r"[A-Z].* .*\.", x)}
