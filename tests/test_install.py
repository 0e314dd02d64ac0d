"""The package works when it is installed away from its source."""

import os
import shutil
import subprocess
import sys

import pytest

from helpers import ROOT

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
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("package", [wheel, git_url])
def test_simstate_run_works_once_installed(tmp_path, source, package):
    site = tmp_path / "site"
    install = [*PIP, "install", *OFFLINE, "--no-compile", "--target", site]
    subprocess.check_call([*install, package(source)])
    # An editable install of the checkout would stand in for any file that is missing.
    for folder in (source / "simstate", source / "envs" / "simstate_envs"):
        assert files_under(site / folder.name) == files_under(folder)
    shutil.rmtree(source)

    output = subprocess.check_output(
        [site / "bin" / "simstate", "run", "simstate/PushCube-v0", "--steps=3", "--device=cpu"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(site), *filter(None, sys.path)])},
        text=True,
    )
    assert output.splitlines()[-1].startswith("state hash: ")
