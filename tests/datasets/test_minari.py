"""An exported data set, as Minari itself reads it."""

from unittest.mock import Mock

import minari
import numpy as np
import pytest

from simstate.cli.main import main
from simstate.recording import replayer
from sketched import Sketch, assert_equal, watch


def test_minari_loads_what_the_policy_would_have_seen(tmp_path, monkeypatch, device):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))
    monkeypatch.setattr(replayer, "_MOST_ENVS", 4)
    watch(tmp_path / "run", autoreset_mode="SameStep", device=device)
    met = watch(autoreset_mode="SameStep", device=device, obs_mode="all", size=(33, 32))
    paths = [str(tmp_path / name) for name in ("run", "sets/sketch-v2")]
    options = ["--option=obs_mode=all", "--option=size=33,32"]
    assert main(["export", *paths, "--format=minari", *options]) == 0

    assert list(minari.list_local_datasets()) == ["sketch-v2"]
    dataset = minari.load_dataset("sketch-v2")
    assert dataset.spec.total_steps == 3 * 16 and dataset.total_episodes == len(met) > 4
    origins = dataset.storage.get_episode_metadata(range(len(met)))
    assert [(each["env_id"], each["episode"]) for each in origins] == list(met)
    for episode, expected in zip(dataset, met.values(), strict=True):
        for name in ("observations", "actions", "rewards"):
            assert_equal(getattr(episode, name), expected[name])
        assert_equal(episode.terminations, expected["terminated"])
        assert_equal(episode.infos["success"][1:], expected["success"])
        ends = episode.terminations | episode.truncations  # also of those that were unfinished
        assert np.flatnonzero(ends).tolist() == [len(episode) - 1]

    env = dataset.recover_environment(device=device)
    assert env.observation_space == dataset.observation_space
    assert_equal(env.reset(seed=3)[0]["front_rgb"], dataset[0].observations["front_rgb"][0])


def test_an_export_stops_before_the_disk_is_full(tmp_path, monkeypatch, capsys):
    watch(tmp_path / "run", steps=1)
    monkeypatch.setattr("shutil.disk_usage", Mock(side_effect=[Mock(free=2**30), Mock(free=2**20)]))
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--format=minari"]) == 1
    assert "nearly full. No part of it was written" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [tmp_path / "run"]


@pytest.mark.parametrize("key", ["a/b", 3])
def test_a_key_that_minari_cannot_hold_is_refused(tmp_path, monkeypatch, capsys, key):
    watch(tmp_path / "run", steps=1)
    monkeypatch.setattr(Sketch, "observe", lambda self: {"in": {key: self.puck.state}})
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--format=minari"]) == 1
    assert f"cannot hold the observation's key {key!r}" in capsys.readouterr().err
