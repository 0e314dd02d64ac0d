"""Recordings of scenes with cameras, and pictures that are drawn from a recording afterwards."""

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
