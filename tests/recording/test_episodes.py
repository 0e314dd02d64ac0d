"""Reading a recording's episodes, and replaying them for their observations."""

import json
from math import nan
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest

import simstate as ss
from helpers import MODES, ROOT, make
from simstate.recording.contents import Contents
from sketched import SKETCH, Sketch, assert_equal, watch

YARD = "tests/Yard-v0"


def in_one_batch(path, **options):
    contents = Contents(path, None)
    rows = range(len(contents.lengths))
    replayer = contents.replayer(options, rows)
    assert replayer.env.num_envs == len(rows)
    return {(x.env_id, x.number): x.observations for x in replayer.rerun(contents.keys(rows))}


@pytest.mark.parametrize("mode", MODES)
def test_episodes_are_what_the_policy_met(tmp_path, monkeypatch, mode):
    met = watch(tmp_path, autoreset_mode=mode, env_offset=10)
    with monkeypatch.context() as patch:
        patch.setattr(ss.SceneBuilder, "build", Mock(side_effect=AssertionError))
        recording = ss.Recording(tmp_path)
        assert recording.task_id == SKETCH and recording.options["episode_length"] == 6
        assert [(x.env_id, x.number) for x in recording.episodes] == list(met)
        for episode, expected in zip(recording.episodes, met.values(), strict=True):
            assert_equal(episode.actions, expected["actions"])
            assert_equal(episode.rewards, expected["rewards"])
            assert episode.length == len(expected["actions"]) and not episode.fault
            assert (episode.global_id, episode.first_step) == (10 + episode.env_id, 0)
            for name in ("success", "terminated", "truncated"):
                assert getattr(episode, name) is bool(expected[name][-1])
    assert len({(x.success, x.truncated) for x in recording.episodes}) >= 3
    for episode, expected in zip(recording.episodes, met.values(), strict=True):
        assert_equal(episode.observations(), expected["observations"])


def test_a_replay_gives_the_observations_of_other_options(tmp_path):
    watch(tmp_path, steps=8)
    episodes = ss.Recording(tmp_path).episodes
    for size in ((4, 3), (5, 7)):
        met = watch(steps=8, obs_mode="rgb", size=size)
        for episode, expected in zip(episodes, met.values(), strict=True):
            assert_equal(episode.observations(obs_mode="rgb", size=size), expected["observations"])


def test_a_batch_replays_outside_writes_and_changing_parameters(tmp_path, physics):
    def meddle(env, time, action):
        if time in (4, 9):
            env.task.bonus.set(time)
        if time == 2:
            env.task.yard.box.set_linear_velocity([0, 1, 1], mask=env.episode_step > 0)

    met = watch(tmp_path, YARD, meddle=meddle, steps=12, autoreset_mode="SameStep", **physics)
    assert_equal(in_one_batch(tmp_path), {key: x["observations"] for key, x in met.items()})
    assert ss.Recording(tmp_path).episodes[0].success is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mass": 2.0}, "the option mass would change .* body_mass"),
        ({"gain": 0.5}, "the option gain would change .* step 1 in the state"),
        ({"pay": 2.0}, "the option pay would change .* reward"),
        ({"gain": 0.5, "pay": 2.0}, "the options gain and pay would change"),
        ({"episode_length": 1}, "the option episode_length would change .* truncated"),
        ({"num_envs": 2}, "num_envs is no option"),
    ],
    ids=range(6),
)
def test_an_option_that_changes_the_episode_is_refused_by_name(tmp_path, options, message):
    watch(tmp_path, steps=2)
    with pytest.raises(ValueError, match=message):
        ss.Recording(tmp_path).episodes[0].observations(obs_mode="rgb", **options)


def test_no_option_is_blamed_for_a_task_or_a_machine_that_changed(tmp_path, monkeypatch):
    watch(tmp_path, steps=2)
    monkeypatch.setattr(Sketch, "act", lambda self, action: None)
    with pytest.raises(ValueError, match="does not replay here: env 0, .* suspect the task"):
        ss.Recording(tmp_path).episodes[0].observations(obs_mode="rgb")
    manifest = json.loads((tmp_path / "recording.json").read_text())
    manifest["setup"]["conditions"]["the device"] = "an abacus"
    (tmp_path / "recording.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="Likely causes: the device was an abacus"):
        ss.Recording(tmp_path).episodes[0].observations()


def test_an_episode_whose_early_steps_were_dropped_starts_at_its_first_state(tmp_path, monkeypatch):
    def meddle(env, time, action):
        action[:, 0] = nan if time == 34 else -0.1

    monkeypatch.setattr("simstate.recording.recorder._PERIOD", 10)
    options = {"meddle": meddle, "episode_length": None, "recorder": {"faults_only": True}}
    (met,) = watch(tmp_path, num_envs=1, steps=35, **options).values()
    (episode,) = ss.Recording(tmp_path).episodes
    assert episode.fault is ss.Fault.ACTION and episode.success is False
    assert episode.first_step in (10, 20) and episode.first_step + episode.length == 35
    assert_equal(episode.actions, met["actions"][episode.first_step :])
    assert_equal(episode.observations(), met["observations"][episode.first_step :])


class Pushed(Sketch):
    action_space = gym.spaces.Discrete(3)

    def act(self, action):
        super().act((action - 1.0)[:, None].expand(-1, 2))


ss.register("tests/Pushed-v0", Pushed)


def test_discrete_actions_stay_integers(tmp_path):
    env = ss.Recorder(make("tests/Pushed-v0", 1, device="cpu"), tmp_path)
    seen = [env.reset(seed=0)[0][0], *(env.step([action])[0][0] for action in (0, 1, 2))]
    env.close()
    (episode,) = ss.Recording(tmp_path).episodes
    assert_equal(episode.actions, np.array([0, 1, 2]))
    assert_equal(episode.observations(), np.stack(seen))


def test_a_recording_without_steps_has_no_episodes(tmp_path):
    ss.Recorder(make(SKETCH, 1), tmp_path).close()
    assert ss.Recording(tmp_path).episodes == ()


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_recording_gives_the_observations_of_its_run(version):
    path = ROOT / "tests" / "stored" / f"recording-v{version}"
    episodes = ss.Recording(path, task="stored_task:stored/Ball-v0").episodes
    assert [(x.length, x.success) for x in episodes] == [(6, None)] * 2 + [(3, None)] * 2
    for episode in episodes:
        assert_equal(episode.observations()[1:, 2], episode.rewards)  # both are the ball's height


@pytest.mark.parametrize("version", [2, 3])
def test_success_is_stored_or_else_comes_from_a_replay(version):
    path = ROOT / "tests" / "stored" / f"recording-v{version}-target"
    episodes = ss.Recording(path, task="stored_task:stored/Target-v0").episodes
    assert [x.success for x in episodes] == [bool(x.actions[-1] > 0) for x in episodes]
    assert {x.success for x in episodes} == {False, True}
