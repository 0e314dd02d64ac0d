"""The package works when it is installed away from its source."""

import os
import re
import runpy
import shutil
import subprocess
import sys

import pytest

from helpers import ROOT, in_new_process
from simstate.compute import torch_private
from simstate.compute.installation import mujoco_clash

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


@pytest.fixture
def source(tmp_path):
    source = tmp_path / "source"
    for folder in ("simstate", "envs"):
        leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(ROOT / folder, source / folder, ignore=leftovers)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    return source


def wheel(source):
    subprocess.check_call([*PIP, "wheel", *OFFLINE, "--wheel-dir", source / "dist", source])
    return next((source / "dist").iterdir())


def git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        subprocess.check_call([*git, *command])
    return f"git+{source.as_uri()}"


def files_under(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_simstate_run_works_once_installed(tmp_path, source):
    """A wheel and a git URL install the same files, so one run serves for both."""
    site, from_git = tmp_path / "site", tmp_path / "from_git"
    for target, package in ((from_git, git_url), (site, wheel)):
        install = [*PIP, "install", *OFFLINE, "--no-compile", "--target", target]
        subprocess.check_call([*install, package(source)])
        # An editable install of the checkout would stand in for any file that is missing.
        for folder in (source / "simstate", source / "envs" / "simstate_envs"):
            assert files_under(target / folder.name) == files_under(folder)
    for name in ("bin/simstate", "*.dist-info/entry_points.txt", "*.dist-info/METADATA"):
        assert next(from_git.glob(name)).read_bytes() == next(site.glob(name)).read_bytes()
    shutil.rmtree(source)

    output = subprocess.check_output(
        [site / "bin" / "simstate", "run", "simstate/PushCube-v0", "--steps=3", "--device=cpu"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(site), *filter(None, sys.path)])},
        text=True,
    )
    assert output.splitlines()[-1].startswith("state hash: ")


def pretend_to_install(folder, name, version):
    (info := folder / f"{name}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


def test_an_old_mujoco_beside_ours_gets_the_commands_that_mend_it(tmp_path):
    pretend_to_install(tmp_path, "mujoco", "3.3.7")
    code = """
import sys, torch
sys.path.insert(0, sys.argv[1])
import simstate as ss
ss.RigidBodyBuffer(torch.zeros(2, 13))
print("a foreign buffer works")
import simstate_envs"""
    done = in_new_process(code, tmp_path, capture_output=True, text=True)
    assert "UserWarning: mujoco 3.3.7 is installed" in done.stderr and "works" in done.stdout
    error, first, second = done.stderr.splitlines()[-3:]
    assert error.startswith("ImportError: mujoco 3.3.7 is installed beside mujoco-core")
    assert first == "  pip uninstall -y mujoco"
    assert second.startswith("  pip install --force-reinstall --no-deps mujoco-core")


def test_mujoco_4_only_adds_to_ours(tmp_path, monkeypatch):
    pretend_to_install(tmp_path, "mujoco", "4.2.0")
    monkeypatch.syspath_prepend(tmp_path)
    assert mujoco_clash.__wrapped__() is None


def test_a_missing_private_part_of_torch_is_named_at_import(monkeypatch):
    monkeypatch.delattr("torch._C._has_storage")
    with pytest.raises(ImportError, match=r"torch \S+ lacks torch._C._has_storage.*from 2.11 to"):
        runpy.run_path(torch_private.__file__)


def test_no_other_module_names_a_private_part_of_torch():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|\._version\b")
    files = (ROOT / "simstate").rglob("*.py")
    assert [x.name for x in files if private.search(x.read_text())] == ["torch_private.py"]
