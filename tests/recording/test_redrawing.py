"""Recordings of scenes with cameras, and pictures that are drawn from a recording afterwards."""

import multiprocessing
import pickle
import warnings
from types import MappingProxyType

import minari
import pytest

import simstate as ss
from simstate.cli.main import main
from simstate.recording.reader import Reader
from sketched import Sketch, assert_equal, watch

FILMED = "tests/Filmed-v0"


class Filmed(Sketch):
    """A camera that each reset moves, and a puck whose colour only its user sets."""

    def __init__(self, distance=0.5, films=True):
        super().__init__(gain=0.0)
        self.distance, self.films = distance, films

    def build(self, builder):
        super().build(builder)
        if self.films:
            place = {"position": [0, -self.distance, 0.1], "target": [0, 0, 0.1]}
            self.camera = builder.add_camera("front", (12, 8), **place)
            builder.enable("color", self.puck)

    def reset(self):
        super().reset()
        if self.films:
            p = self.camera.pose.p + self.rng.uniform("camera", -0.1, 0.1, shape=3)
            self.camera.set_pose(ss.Pose(p, self.camera.pose.q))

    def observe(self):
        return self.camera.rgb if self.films else self.puck.state


ss.register(FILMED, Filmed)


def paint(env, time, action):
    if time == 2:
        env.task.puck.set_color([0, 0, 1, 1], mask=env.episode_step > 0)


def test_cameras_and_colours_are_restored_but_not_hashed(tmp_path, device):
    met = watch(tmp_path / "filmed", FILMED, steps=5, meddle=paint, device=device)
    episodes = ss.Recording(tmp_path / "filmed").episodes
    for episode, expected in zip(episodes, met.values(), strict=True):
        assert_equal(episode.observations(), expected["observations"])
    longest = max(episodes, key=lambda episode: episode.length)
    seen = longest.observations()
    assert (seen[2] != seen[3]).any()
    assert main(["replay", str(tmp_path / "filmed"), f"--env={longest.env_id}", "--episode=0"]) == 0

    watch(tmp_path / "plain", FILMED, steps=5, films=False, device=device)
    filmed, plain = (Reader(tmp_path / x).read([(0, 0, 0)])[0] for x in ("filmed", "plain"))
    assert_equal(filmed["steps/state_hash"], plain["steps/state_hash"])


@pytest.mark.parametrize("recorded", [{"films": False}, {"distance": 1.0}])
def test_a_camera_that_an_option_adds_or_moves_is_as_its_reset_draws_it(tmp_path, device, recorded):
    def push(env, time, action):
        env.task.puck.set_angular_velocity([0, 0, time], mask=env.episode_step > 0)

    run = {"task": FILMED, "steps": 5, "episode_length": 2, "meddle": push, "device": device}
    watch(tmp_path, **run, **recorded)
    for episode, expected in zip(
        ss.Recording(tmp_path).episodes, watch(**run).values(), strict=True
    ):
        assert_equal(episode.observations(films=True, distance=0.5), expected["observations"])


def test_an_arm_recorded_from_states_is_exported_from_any_camera(tmp_path, device):
    side = {"position": [0, 1, 0.5], "target": [0, 0, 0]}
    vision = {"obs_mode": "rgbd", "camera_size": (16, 12), "cameras": {"wrist": {}, "side": side}}
    run = {"task": "simstate/PickCube-v0", "num_envs": 2, "steps": 5, "device": device}
    run |= {"episode_length": 3, "autoreset_mode": "SameStep"}
    watch(tmp_path / "run", **run)
    met = watch(**run, **vision)
    options = [f"--option={name}={value}" for name, value in vision.items()]
    paths = [str(tmp_path / name) for name in ("run", "out")]
    assert main(["export", *paths, "--format=minari", *options]) == 0
    dataset = minari.MinariDataset(tmp_path / "out" / "data")
    for episode, expected in zip(dataset, met.values(), strict=True):
        assert_equal(episode.observations, expected["observations"])
        assert episode.observations["side_rgb"].std() > 10
    assert dataset.recover_environment(device=device).observation_space == dataset.observation_space


def test_other_observations_than_the_policy_saw_give_a_warning(tmp_path, monkeypatch):
    watch(tmp_path, FILMED, steps=3, device="cpu")
    with warnings.catch_warnings(action="error"):
        seen = ss.Recording(tmp_path).episodes[0].observations()
        ss.Recording(tmp_path).episodes[0].observations(films=False)
    monkeypatch.setattr(Filmed, "observe", lambda task: task.camera.rgb // 2)
    with pytest.warns(UserWarning, match="other observations than its policy saw"):
        assert_equal(ss.Recording(tmp_path).episodes[0].observations(), seen // 2)


@pytest.mark.filterwarnings("error")
def test_a_recording_holds_a_cameras_pose(tmp_path):
    cameras = {"top": {"pose": ss.Pose([0, 0, 1], [0, 1, 0, 0]), "size": (1, 1)}}
    run = {"num_envs": 1, "steps": 1, "device": "cpu", "obs_mode": "depth"}
    watch(tmp_path, "simstate/PushCube-v0", cameras=cameras, **run)
    depths = ss.Recording(tmp_path).episodes[0].observations()["top_depth"]
    assert depths.shape == (2, 1, 1, 1) and ((depths > 0.9) & (depths < 1.001)).all()


def test_an_option_that_was_not_recorded_is_named_when_it_shows(tmp_path):
    run = {"num_envs": 1, "steps": 1, "device": "cpu", "obs_mode": "rgb"}
    with pytest.warns(UserWarning, match="cannot hold the option cameras"):
        watch(tmp_path, "simstate/PickCube-v0", cameras=MappingProxyType({"wrist": {}}), **run)
    with pytest.warns(UserWarning, match="the option cameras could not be recorded"):
        ss.Recording(tmp_path).episodes[0].observations(camera_size=(8, 8))


class Levelled(Filmed):
    def build(self, builder):
        super().build(builder)
        self.level = builder.add_field("level", persistent=True)

    def reset(self):
        super().reset()
        self.level.set(self.level.value + 0.1)
        if self.films:
            self.puck.set_color(self.level.value[:, None].expand(-1, 3))


def test_pictures_that_a_reset_cannot_make_again_are_refused(tmp_path):
    ss.register("tests/Levelled-v0", Levelled)
    watch(tmp_path, "tests/Levelled-v0", steps=2, films=False, device="cpu")
    with pytest.raises(ValueError, match="from a persistent field that it also changes"):
        ss.Recording(tmp_path).episodes[0].observations(films=True)


def test_an_episode_replays_in_a_worker_after_it_has_in_the_parent(tmp_path):
    watch(tmp_path, FILMED, steps=3, device="cpu")
    episode = ss.Recording(tmp_path).episodes[0]
    seen = episode.observations()
    assert_equal(pickle.loads(pickle.dumps(episode)).observations(), seen)
    context = multiprocessing.get_context("fork")
    child = context.Process(target=lambda: assert_equal(episode.observations(), seen), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
