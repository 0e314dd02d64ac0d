"""A user's installed package is found as the shipped tasks are, with no module named."""

import sys

from forks import python_for
from helpers import in_new_process

PLUGIN = '''
import simstate as ss
from simstate_envs import Cartpole

class Brief(Cartpole):
    """Three steps of Cartpole."""
    episode_length = 3

ss.register("own/Brief-v0", Brief)

def register_more():
    ss.register("own/Later-v0", Brief)
'''
ENTRY_POINTS = """[simstate.tasks]
broken = absent_module
module = own_robots
function = own_robots:register_more
"""
COMMANDS = """
import sys
sys.path.insert(0, "site")
from simstate.cli.main import main
assert main(sys.argv[1:]) == 0
"""
RECORD_AND_VERIFY = """
assert main(["run", "own/Brief-v0", "--num-envs=2", "--steps=4", "--device=cpu"]) == 0
import gymnasium as gym, simstate as ss, simstate.verification.fresh as fresh
fresh._PROCESSES = 1
assert main(["verify", "own/Brief-v0", "--num-envs=2", "--steps=4", "--device=cpu"]) == 0
env = ss.Recorder(gym.make_vec("own/Brief-v0", 2, device="cpu"), "run")
env.reset(seed=0)
for _ in range(3):
    env.step([[1.0], [-1.0]])
env.close()
"""


def test_the_commands_find_an_installed_packages_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", python_for("cpu"))
    metadata = tmp_path / "site" / "own_robots-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: own-robots\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "site" / "own_robots.py").write_text(PLUGIN)
    options = {"cwd": tmp_path, "capture_output": True, "text": True}

    first = in_new_process(COMMANDS + RECORD_AND_VERIFY, "list", **options)
    assert first.returncode == 0, first.stdout + first.stderr
    for listed in ("own/Brief-v0", "own/Later-v0", "simstate/Ant-v0", "state hash: "):
        assert listed in first.stdout
    assert first.stderr.count("broken = 'absent_module' in the group simstate.tasks") == 1

    second = in_new_process(COMMANDS, "replay", "run", "--env=1", "--episode=0", **options)
    assert "\nmatched" in second.stdout, second.stderr
