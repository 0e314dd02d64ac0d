"""Runs the examples of the README and the docs, and the scripts that they name.

A page's Python blocks run in order, as one program. A block that starts with `# name.py` is saved
as that file instead, as is an XML block that starts with its name in a comment. Of the
shell blocks, the `simstate` commands run, after a short form of any training that they follow. So
do the training page's commands, before its `py` block.
"""

import os
import re
import subprocess

import pytest

from forks import python_for
from helpers import ROOT, TABLETOP, TASKS, WALKING
from learning import run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")]
# In one process, because each new one on a GPU spends seconds on imports.
RUN_COMMANDS = """
import os, shlex, sys
from simstate.cli.main import main
if any(command.startswith("view") for command in sys.argv):  # which ends at its first frame here
    from simstate.viewer import server, stage
    os.environ[server.PORT_VARIABLE] = "0"
    server.Server.has_tabs = True
    show = stage.Stage.show
    stage.Stage.show = lambda self, frame: (show(self, frame), self._server.close())
for command in sys.argv[1:]:
    print(end="\\0")
    assert main(shlex.split(command, comments=True)) == 0, command
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.fixture
def python(tmp_path, device):
    """Runs Python in an empty folder, where `device` is the default."""
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else None
    return lambda *arguments: subprocess.check_output(
        [python_for(device), *arguments], cwd=tmp_path, env=env, text=True
    )


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, python, tmp_path):
    for block in blocks(page, "xml"):
        (tmp_path / re.match(r"<!-- (\S+) -->", block)[1]).write_text(block, encoding="utf-8")
    program = ""
    for block in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            (tmp_path / named[1]).write_text(block, encoding="utf-8")
        else:
            program += block
    (tmp_path / "page.py").write_text(f"{program}\nprint('the end')", encoding="utf-8")
    assert python("page.py").endswith("the end\n")
    shell = "".join(blocks(page, "sh"))
    if commands := re.findall("^simstate (.*)", shell, re.M):
        for flags in re.findall("^python scripts/train.py (.*)", shell, re.M):
            python(ROOT / "scripts" / "train.py", *flags.split(), "--num-envs=2", "--iterations=1")
        outputs = python("-c", RUN_COMMANDS, *commands).split("\0")[1:]
        assert len(outputs) == len(commands) and all(outputs)


def test_the_training_pages_commands_run(tmp_path, monkeypatch):
    """Made small. `--check` and `torchrun` have tests of their own, so here they are one run."""
    monkeypatch.chdir(tmp_path)
    text = "".join(blocks(ROOT / "docs" / "training.md", "sh"))
    commands = re.findall(r" scripts/train\.py (.*)", text)
    assert len(commands) == text.count("\n")
    for i, command in enumerate(commands, 1):
        flags = command.replace("--check", "--out=checked").split()
        short = ["--video-steps=0"] if "--play" in flags else [f"--iterations={i}"]
        small = ["--num-envs=2", "--device=cpu", "--option=episode_length=5"]
        assert run_script(*flags, *short, *small) == 0
    (uses_a_run,) = blocks(ROOT / "docs" / "training.md", "py")
    exec(uses_a_run, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [x.lower().replace(" ", "-").replace("'", "") for x in headings]


def test_the_demo_replays_an_env_of_each_task(python, device, tmp_path):
    text, count = re.subn(
        "^STEPS = .*",
        "STEPS = 25" if device == "cpu" else r"\g<0>",
        (ROOT / "scripts" / "demo.py").read_text(encoding="utf-8"),
        flags=re.M,
    )
    (tmp_path / "demo.py").write_text(text, encoding="utf-8")
    assert count == 1 and python("demo.py").count("the same bits") == len(
        [*TASKS, *WALKING, *TABLETOP, "Handover"]
    )
