"""What an integration says without its simulator. ManiSkill's own tests are in `tests/peers/`."""

import importlib
import sys

import pytest


def test_without_maniskill_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mani_skill", None)
    monkeypatch.delitem(sys.modules, "simstate.integrations.maniskill", raising=False)
    with pytest.raises(ImportError, match=r"pip install 'simstate\[maniskill\]'"):
        importlib.import_module("simstate.integrations.maniskill")
