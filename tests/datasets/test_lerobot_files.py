"""The files of a LeRobot data set. `tests/peers/test_lerobot.py` has LeRobot itself read them."""

import json

import av
import numpy as np
from pyarrow import parquet

from simstate.cli.main import main
from simstate.datasets import lerobot_files
from sketched import Sketch, assert_equal, watch


def export(folder, *flags):
    return main(["export", str(folder / "run"), str(folder / "out"), "--format=lerobot", *flags])


def rows(folder):
    return [row for x in sorted(folder.glob("*/*")) for row in parquet.read_table(x).to_pylist()]


def test_each_frame_has_an_action_and_what_was_seen_before_it(tmp_path, monkeypatch):
    monkeypatch.setattr(lerobot_files, "_MOST_SECONDS", 0.6)
    monkeypatch.setattr(lerobot_files, "FILES_PER_CHUNK", 2)
    watch(tmp_path / "run")
    met = watch(obs_mode="all")
    words = 'Schieb {ihn} "nach" rechts\n100%'
    assert export(tmp_path, "--option=obs_mode=all", f"--instruction={words}") == 0
    out = tmp_path / "out"
    info, stats = (json.loads((out / f"meta/{x}.json").read_text()) for x in ("info", "stats"))
    frames, episodes = rows(out / "data"), rows(out / "meta/episodes")
    assert (info["fps"], info["total_episodes"], info["total_frames"]) == (
        20,
        len(met),
        len(frames),
    )
    assert [row["index"] for row in frames] == list(range(len(frames)))
    assert episodes[-1]["data/chunk_index"] > 0 and episodes[0]["tasks"] == [words]
    names = info["features"]["observation.state"]["names"]
    assert names == ["proprioception.0", "proprioception.1", "step.0"]

    video = "observation.images.front"
    for about, expected in zip(episodes, met.values(), strict=True):
        own = frames[about["dataset_from_index"] : about["dataset_to_index"]]
        seen = {name: x[:-1] for name, x in expected["observations"].items()}
        for key, values in {
            "observation.state": np.column_stack([seen["proprioception"], seen["step"]]),
            "observation.front_depth": seen["front_depth"][..., 0],
            "observation.front_segmentation": seen["front_segmentation"][..., 0],
            "privileged.critic": seen["critic"],
            "action": expected["actions"],
            "next.reward": expected["rewards"],
            "next.success": expected["success"],
            "next.done": np.arange(len(own)) == len(own) - 1,
        }.items():
            assert_equal(np.array([row[key] for row in own], values.dtype), values)
        place = {name: about[f"videos/{video}/{name}"] for name in ("chunk_index", "file_index")}
        with av.open(out / info["video_path"].format(video_key=video, **place)) as file:
            shown = {round(x.time, 4): x.to_ndarray(format="rgb24") for x in file.decode()}
        start = about[f"videos/{video}/from_timestamp"]
        pictures = np.stack([shown[round(start + row["timestamp"], 4)] for row in own])
        errors = abs(pictures - seen["front_rgb"].astype(int)).mean(axis=(1, 2, 3))
        assert errors.max() < 5  # the next step's picture differs by 10

    actions = np.concatenate([each["actions"] for each in met.values()])
    colours = np.concatenate([each["observations"]["front_rgb"][:-1] for each in met.values()])
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(stats["action"][name], getattr(actions, name)(0), atol=1e-6)
        expected = getattr(colours / 255, name)((0, 1, 2)).reshape(3, 1, 1)
        np.testing.assert_allclose(stats[video][name], expected, strict=True)


def test_two_groups_cannot_become_one_feature(tmp_path, monkeypatch, capsys):
    def observe(self, own=Sketch.observe):
        return dict.fromkeys(("front", "front_rgb"), own(self)["front_rgb"])

    watch(tmp_path / "run", steps=1, obs_mode="rgb")
    monkeypatch.setattr(Sketch, "observe", observe)
    assert export(tmp_path) == 1
    assert "would be LeRobot's observation.images.front" in capsys.readouterr().err
