"""Exported data sets, as LeRobot itself reads them. `make test-peers` installs it."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from helpers import ROOT
from simstate.cli.main import main
from simstate.datasets import lerobot_files
from sketched import Sketch, assert_equal, watch

PYTHON = ROOT / ".venv-lerobot" / "bin" / "python"


def joined(met, *keys, drop=0):
    parts = list(met.values())
    for key in keys:
        parts = [each[key] for each in parts]
    return np.concatenate([each[: len(each) - drop] for each in parts])


@pytest.mark.parametrize(("obs_mode", "substeps"), [("state", 5), ("rgb", 5), ("all", 3)])
def test_lerobot_reads_what_the_policy_would_have_seen(tmp_path, monkeypatch, obs_mode, substeps):
    monkeypatch.setattr(lerobot_files, "_MOST_EPISODES", 4)
    monkeypatch.setattr(Sketch, "substeps", substeps)  # 3 makes 33.3 frames a second
    watch(tmp_path / "run")
    met = watch(obs_mode=obs_mode, size=(48, 32))
    options = [f"--option=obs_mode={obs_mode}", "--option=size=48,32", "--format=lerobot"]
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), *options]) == 0
    offline = {"PATH": os.environ["PATH"], "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")}
    reader = Path(__file__).with_name("lerobot_reader.py")
    subprocess.run([PYTHON, reader, tmp_path / "out"], env=offline, check=True)
    frames = np.load(tmp_path / "out.npz")
    about = json.loads((tmp_path / "out.json").read_text())

    actions = joined(met, "actions")
    first, second, *_ = (each["actions"] for each in met.values())
    assert about["episodes"] == len(met) > 4 and about["fps"] == pytest.approx(100 / substeps)
    assert set(about["tasks"]) == {"Slide the puck to the right."}
    assert_equal(frames["action"], actions)
    assert_equal(frames["next.reward"], joined(met, "rewards"))
    assert_equal(frames["next.success"], joined(met, "success"))
    assert about["chunk"] == second[:2].tolist()
    np.testing.assert_allclose(about["mean"], actions.mean(0), atol=1e-6)
    if obs_mode == "all":
        for name in ("front_depth", "front_segmentation"):
            exact = joined(met, "observations", name, drop=1)[..., 0]
            assert np.array_equal(frames[f"observation.{name}"], exact)
    else:
        rest = actions[len(first) :]
        np.testing.assert_allclose(about["mean_of_the_rest"], rest.mean(0), atol=1e-6)
    if obs_mode == "state":
        assert_equal(frames["observation.state"], joined(met, "observations", drop=1))
        return

    seen = {key: joined(met, "observations", key, drop=1) for key in met[0, 0]["observations"]}
    assert_equal(frames["observation.state"][:, :2], seen["proprioception"])
    assert_equal(frames["privileged.critic"], seen["critic"])
    assert about["cameras"] == ["observation.images.front"]
    assert about["policy"]["observation.images.front"] == [3, 32, 48]
    assert about["policy"]["observation.state"] == [3] and "critic" not in str(about["policy"])
    pictures = 255 * frames["observation.images.front"].transpose(0, 2, 3, 1)
    assert abs(pictures - seen["front_rgb"]).mean(axis=(1, 2, 3)).max() < 3
