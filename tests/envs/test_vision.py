"""The arm tasks observe through cameras, and their pixels are part of the guarantee."""

import gymnasium as gym
import pytest
import torch

import robots
import simstate as ss
from helpers import MODES, TABLETOP, assert_same_bits, make, play, random_actions
from promise import assert_no_env_differs, check_the_promise, trajectory
from simstate.engines.mjwarp.raytracer import RayTracer
from simstate.engines.optics import DEPTH, RGB
from simstate_envs import PickCube, PushCube, StackCube
from simstate_envs.vision import CHANNELS

pytestmark = pytest.mark.filterwarnings("ignore:.* was mended")
PICK = "simstate/PickCube-v0"
ARMS = ["simstate/PushCube-v0", PICK, *TABLETOP]
VISUAL = ["rgb", "depth", "rgbd", "rgb+segmentation", "rgb"]
SMALL = {"camera_size": (64, 48)}


class Dressed(PickCube):
    """Draws all that only pictures show."""

    def build(self, builder):
        super().build(builder)
        builder.enable("color", [self.cube, self.arm])
        self.sun = builder.add_light("sun", direction=[0, 0, -1])

    def reset(self):
        super().reset()
        rng = self.rng
        self.cube.set_color(rng.uniform("red", shape=3))
        self.arm.links_map["gripper_palm"].set_color(rng.uniform("palm", shape=3))
        self.sun.set_direction(rng.normal("sun", mean=[0, 0, -1], std=0.3))
        self.cameras[0].look_at(rng.normal("eye", mean=[0.4, 0, 0.3], std=0.03), [0, 0, 0.1])


@pytest.mark.parametrize(("task", "mode"), list(zip(ARMS, VISUAL, strict=True)))
def test_a_visual_mode_has_its_spaces_and_the_physics_of_the_state_mode(task, mode, device):
    options = {"device": device, "episode_length": 3}
    env = make(task, 2, obs_mode=mode, cameras=["front", "wrist"], **SMALL, **options)
    plain = make(task, 2, **options)
    pictures = {f"{x}_{channel}" for x in ("front", "wrist") for channel in CHANNELS[mode]}
    assert set(env.single_observation_space) == {"proprioception", "critic", *pictures}
    assert_same_bits(env.reset(seed=0)[0]["critic"], plain.reset(seed=0)[0])
    actions = random_actions(env, 5)
    for (obs, *rest), (state, *others) in zip(
        play(env, actions), play(plain, actions), strict=True
    ):
        assert_same_bits((obs["critic"], *rest[:3]), (state, *others[:3]))
        assert env.observation_space.contains({key: x.cpu().numpy() for key, x in obs.items()})
    for key in pictures:
        assert obs[key].shape == (2, 48, 64, 3 if key.endswith("rgb") else 1)
        assert not torch.equal(*obs[key])


@pytest.mark.parametrize("task", ARMS)
def test_only_the_pictures_and_the_critic_know_of_the_objects(task):
    env = make(task, 2, device="cpu", obs_mode="rgb", **SMALL)
    before, _ = env.reset(seed=0)
    for actor in env.scene.actors.values():
        actor.set_pose(ss.Pose([0, 0.1, 0]) * actor.pose)
    after = env.task.observe()
    assert {key for key in before if torch.equal(before[key], after[key])} == {"proprioception"}
    assert env.task.critic_groups == ("critic",)


@pytest.mark.parametrize("mode", MODES[:2])
def test_an_observation_shows_its_own_episode(mode, physics):
    options = {"obs_mode": "rgbd", **SMALL, **physics}
    env = make(Dressed, 3, autoreset_mode=mode, episode_length=3, stagger=True, **options)
    mirror = make(Dressed, 3, autoreset_mode="Disabled", episode_length=None, **options)
    for each in (env, mirror):
        each.reset(seed=1)
    ended = torch.zeros(3, dtype=torch.bool, device=env.device)
    for action in random_actions(env, 6):
        obs, _, _, truncated, info = env.step(action)
        expected = mirror.step(action)[0]
        if "final_obs" in info:
            assert_same_bits(info["final_obs"], expected)
            ended = truncated
        if ended.any():
            expected = mirror.reset(options={"reset_mask": ended})[0]
        assert_same_bits(obs, expected)
        ended = truncated
    assert (env.episode > 0).all()


def test_a_step_draws_what_is_read_once_and_again_only_after_a_reset(monkeypatch):
    class Twice(PickCube):
        def evaluate(self):
            outcome = super().evaluate()
            return ss.Outcome(outcome.reward + 0 * self.cameras[0].depth[:, 0, 0])

    options = {"autoreset_mode": "SameStep", "episode_length": 3, "stagger": True, **SMALL}
    env = make(Twice, 8, device="cpu", obs_mode="rgb", **options)
    env.reset(seed=0)
    drawn, draw = [], RayTracer.draw

    def note(tracer, channels, *more):
        drawn.append(channels.clone())
        draw(tracer, channels, *more)

    monkeypatch.setattr(RayTracer, "draw", note)
    *_, truncated, _ = env.step(torch.ones(8, 8))
    assert env.task.cameras[0].rgb.any() and 0 < truncated.sum() < 8
    assert set(torch.stack(drawn).flatten().tolist()) == {0, RGB | DEPTH}
    assert torch.stack(drawn).bool().sum(dim=0).tolist() == (1 + truncated).tolist()


def test_a_nan_in_a_picture_is_a_fault_that_blanks_its_env(device):
    class Spoiled(PickCube):
        def observe(self):
            groups = super().observe()
            is_spoiled = (self.episode_step == 1) & (torch.arange(2, device=self.device) == 1)
            groups["front_depth"][:, 5, 5, 0] *= torch.where(is_spoiled, torch.nan, 1)
            return groups

    env = make(Spoiled, 2, device=device, obs_mode="rgbd", **SMALL)
    env.reset(seed=0)
    with pytest.warns(RuntimeWarning, match=r"NaN as observation\['front_depth'\]"):
        obs, *_, info = env.step(torch.zeros(2, 8))
        env.close()
    assert info["fault"].tolist() == [0, ss.Fault.TASK]
    assert all(each[0].any() and not each[1].any() for each in obs.values())


def test_any_envs_pixels_replay_alone(physics):
    count, length = (1024, 6) if physics["device"] == "cuda" else (3, 3)
    options = {"obs_mode": "rgbd", "cameras": ["front", "wrist"], **SMALL, **physics}
    check_the_promise(Dressed, count, length + 2, (count - 1,), episode_length=length, **options)


@pytest.mark.cuda
@pytest.mark.parametrize("task", ARMS)
def test_every_arm_tasks_pixels_replay_alone_at_their_full_size(task):
    options = {"obs_mode": "rgbd", "episode_length": 2, "device": "cuda"}
    batch = trajectory(task, 1024, 4, **options)
    assert batch.shape[2] > 4 * 128 * 128 and (batch[0] != batch[1]).any()
    for first, count in ((1023, 1), (500, 100)):
        part = trajectory(task, count, 4, env_offset=first, **options)
        assert_no_env_differs(part, batch[first : first + count])


@pytest.mark.cuda
@pytest.mark.parametrize("compiles", [False, True])
def test_the_pixels_of_a_pandas_meshes_and_shadows_replay_alone(compiles):
    cameras = {"front": {"shadows": True}, "wrist": {}}
    options = {"obs_mode": "rgb+segmentation", "cameras": cameras, "episode_length": 4, **SMALL}
    options |= {"robot": robots.installed("panda"), "device": "cuda", "compile": compiles}
    options |= {"autoreset_mode": "SameStep", "stagger": True}
    batch = trajectory(TABLETOP[0], 1024, 6, **options)
    assert_no_env_differs(trajectory(TABLETOP[0], 1, 6, env_offset=777, **options), batch[777:778])
    assert (batch[0] != batch[1]).any()


def test_a_single_env_and_a_camera_of_ones_own():
    side = {"side": {"position": [0, 1, 0.5], "size": (20, 10)}}
    env = gym.make(PICK, device="cpu", obs_mode="depth", cameras=side)
    obs, _ = env.reset(seed=0)
    assert env.observation_space.contains(obs) and obs["side_depth"].shape == (10, 20, 1)


def test_a_calibration_replaces_the_defaults_of_a_shipped_camera():
    matrix, pose = [[9.0, 0, 4], [0, 8, 3], [0, 0, 1]], [0.0, 0, 1, 0, 1, 0, 0]
    cameras = {"wrist": {"intrinsics": matrix}, "front": {"pose": pose}}
    cameras = make(PICK, 1, device="cpu", obs_mode="rgb", cameras=cameras, **SMALL).scene.cameras
    assert cameras["wrist"].intrinsics.tolist() == [matrix]
    assert cameras["front"].pose.raw_pose.tolist() == [pose]


@pytest.mark.parametrize("task", [PickCube, PushCube, StackCube])
def test_a_subclass_keeps_its_own_critic_groups(task):
    own = type("Own", (task,), {"critic_groups": ("a",)})
    assert own().critic_groups == own(obs_mode="rgb").critic_groups == ("a",)


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="obs_mode must be one of state, rgb, .* got 'pixels'"):
        make(PICK, 1, obs_mode="pixels")
    with pytest.raises(ValueError, match="cameras must name 'front' or 'wrist'"):
        make(PICK, 1, device="cpu", obs_mode="rgb", cameras=["top"])
