"""Pictures show the state where geometry says they must, and change nothing."""

import math
from collections.abc import Sequence
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import RenderCollection
from PIL import Image

import simstate as ss
from helpers import MODELS, TASKS, Yard, assert_same_bits, make, random_actions, state_of
from simstate.cli.main import main
from simstate_envs import Cartpole, cartpole

RED, SIZE, FOV = (1, 0, 0), (96, 64), 40
FOCAL = SIZE[1] / 2 / math.tan(math.radians(FOV / 2))  # in pixels


def centre_of(picture, channel=0):
    """Of the pixels of one strong colour: to the right of the middle, and above it."""
    rows, columns = np.nonzero(
        picture[..., channel] > 2.0 * np.delete(picture, channel, 2).max(2) + 20
    )
    assert len(rows)
    return np.array([columns.mean() + 0.5 - SIZE[0] / 2, SIZE[1] / 2 - rows.mean() - 0.5])


def ball_scene(num_envs=2, camera=lambda builder: {}, **options):
    """Seen from 2 m along -y, with x to the right."""
    builder = ss.SceneBuilder()
    ball = builder.add_sphere("ball", 0.08, color=RED)
    builder.add_box("rig", 0.01, kinematic=True, pose=ss.Pose([0, 0, 0]), color=(0, 0, 0, 0))
    builder.set_camera([0, -2, 0], size=SIZE, fov=FOV, **camera(builder))
    return builder.build(num_envs, **options), ball


def test_a_ball_shows_where_a_pinhole_camera_puts_it(physics):
    scene, ball = ball_scene(**physics)
    ball.set_pose(ss.Pose([[0.5, 0, 0.2], [-0.3, 1, -0.6]]))
    picture = scene.render()
    assert picture.shape == (64, 96, 3) and picture.dtype == np.uint8
    np.testing.assert_allclose(centre_of(picture), [FOCAL * 0.5 / 2, FOCAL * 0.2 / 2], atol=0.5)
    np.testing.assert_allclose(centre_of(scene.render(1)), [FOCAL * -0.1, FOCAL * -0.2], atol=0.5)


def test_a_link_shows_where_its_joints_put_it(physics):
    builder = ss.SceneBuilder()
    robot = builder.add_articulation("robot", cartpole.MODEL, pose=ss.Pose([0, 0, 0]))
    builder.set_camera([0, -4.12, 0], size=SIZE, fov=FOV)
    scene = builder.build(1, **physics)
    robot.set_qpos([1.0, math.pi / 2])
    pole = scene.render(size=(384, 256)).astype(int)
    rows, columns = np.nonzero(pole[..., 0] > pole[..., 2] + 60)  # it is orange
    ends = np.array([columns.min(), columns.max() + 1]) / 4 - SIZE[0] / 2
    np.testing.assert_allclose(ends, [FOCAL / 4, 2 * FOCAL / 4], atol=0.7)
    assert abs(rows.mean() + 0.5 - 128) < 1


@pytest.mark.parametrize(("how", "right"), [("follow", 0.4), ("attach", -0.4)])
def test_a_camera_follows_or_turns_with_a_body(device, how, right):
    scene, ball = ball_scene(
        1, lambda builder: {how: builder.add_site("eye", "rig")}, device=device
    )
    scene.actors["rig"].set_pose([5, 5, 5, 0, 0, 0, 3])  # half a turn about z
    ball.set_pose(ss.Pose([5.4, 5, 5]))
    np.testing.assert_allclose(centre_of(scene.render()), [FOCAL * right / 2, 0], atol=0.5)


def test_a_marker_shows_a_field_and_is_no_body():
    def with_marker(builder):
        builder.add_marker(builder.add_field("goal", 3), radius=0.1, color=(0, 1, 0))
        return {}

    scene, _ = ball_scene(1, with_marker, device="cpu")
    scene.fields["goal"].set([-0.6, 0, 0.3])
    np.testing.assert_allclose(centre_of(scene.render(), 1), [FOCAL * -0.3, FOCAL * 0.15], atol=0.5)
    assert scene.body_names == ["ball", "rig"]


def test_a_grid_tiles_its_envs_row_by_row():
    scene, ball = ball_scene(5, device="cpu")
    ball.set_pose(ss.Pose([[0.2 * i, 0, 0] for i in range(5)]))
    grid = scene.render([4, 0, 2], size=SIZE)
    assert grid.shape == (128, 192, 3) and (grid[64:, 96:] == 255).all()
    for tile, env in ((grid[:64, :96], 4), (grid[:64, 96:], 0), (grid[64:, :96], 2)):
        assert_same_bits(tile[1:, 1:], scene.render(env)[1:, 1:])
    assert scene.render(slice(None)).shape == (64, 144, 3)


def test_the_default_view_is_lit_and_keeps_everything_in_sight(device):
    builder = ss.SceneBuilder()
    builder.add_ground()
    ball = builder.add_sphere("ball", 0.2, color=RED, pose=ss.Pose([0, 0, 0.2]))
    builder.add_articulation("sink", MODELS / "kitchen_sink" / "scene.xml")  # a mesh, tendons
    scene = (
        builder.build(3, engine="mujoco") if device == "cpu" else builder.build(3, guarantee="none")
    )
    ball.set_pose(ss.Pose([[0, 0, 0.2], [4, 3, 0.2], [math.nan, 0, 0]]))
    for env in (0, 1):
        assert (abs(centre_of(scene.render(env, size=SIZE))) < [44, 30]).all()
    assert 100 < scene.render(2, size=SIZE).mean() < 230


@pytest.mark.parametrize("radius", [0.002, 30])
def test_the_default_view_fits_a_lone_body_of_any_size_anywhere(radius):
    builder = ss.SceneBuilder()
    ball = builder.add_sphere("ball", radius, color=RED)
    scene = builder.build(2, device="cpu")
    ball.set_pose(ss.Pose([500 * radius, 0, 0]), env_ids=1)
    for env in (0, 1):
        red, green, _ = scene.render(env, size=SIZE).astype(int).transpose(2, 0, 1)
        assert 0.01 < (red > green + 50).mean() < 0.5


@pytest.mark.parametrize("task", [*TASKS, Yard])
def test_rendering_changes_no_result(task, physics):
    drawn, plain = (make(task, 2, episode_length=3, **physics) for _ in range(2))
    pictures = []
    for env in (drawn, plain):
        env.reset(seed=0)
    for action in random_actions(drawn, 5):
        pictures.append(drawn.scene.render(size=SIZE))
        assert_same_bits(drawn.step(action), plain.step(action))
    assert_same_bits(state_of(drawn.scene), state_of(plain.scene))
    assert pictures[0].std() > 10 and (pictures[0] != pictures[3]).any()


class Small(Cartpole):
    def build(self, builder):
        super().build(builder)
        builder.set_camera([0, -3, 1.5], [0, 0, 1.5], size=(49, 33))


ss.register("tests/Small-v0", Small)


def test_a_vector_env_renders_a_picture_for_each_env(device):
    for num_envs in (2, 4096):
        env = make(Small, num_envs, device=device, render_mode="rgb_array")
        env.reset(seed=0)
        frames, last = env.render(), env.scene.render(-1)
        env.step(torch.ones(num_envs, 1))
        assert isinstance(frames, Sequence) and len(frames) == num_envs
        assert_same_bits(frames[-1], last)
    with pytest.warns(UserWarning, match="render_mode"):
        assert make(Small, 1, device=device).render() is None


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_lists_of_pictures_are_those_that_gymnasium_collects(mode):
    options = {"device": "cpu", "episode_length": 3, "stagger": True}
    env = make("tests/Small-v0", 2, render_mode="rgb_array_list", autoreset_mode=mode, **options)
    single = partial(gym.make, "tests/Small-v0", render_mode="rgb_array", **options)
    sync = SyncVectorEnv([lambda: RenderCollection(single())] * 2, autoreset_mode=mode)
    alone, counts = single(render_mode="rgb_array_list"), set()
    for each in (env, sync):
        each.reset(seed=[0, 1])
    alone.reset(seed=0)
    assert_same_bits(alone.render(), env.render()[0])
    assert len(sync.render()[0]) == 1 and alone.render() == []
    for step in range(9):
        for each in (env, sync):
            each.step(np.ones((2, 1)))
            if step == 4:
                each.reset(options={"reset_mask": np.array([True, False])})
        if step % 3 == 2:
            lists = env.render()
            assert_same_bits(lists, sync.render())
            counts |= set(map(len, lists))
    assert len(counts) > 1 and all(type(each) is list for each in lists)


def frames_of(path):
    av = pytest.importorskip("av")
    with av.open(str(path)) as file:
        rate = file.streams.video[0].average_rate
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)], rate


@pytest.mark.parametrize("num_envs", [None, 4])
def test_gymnasiums_record_video_works(tmp_path, num_envs):
    size = {} if num_envs is None else {"num_envs": num_envs}
    env = gym.make("tests/Small-v0", render_mode="rgb_array", device="cpu", **size)
    wrapper = gym.wrappers.RecordVideo if num_envs is None else gym.wrappers.vector.RecordVideo
    env = wrapper(env, str(tmp_path / "videos"))
    env.reset(seed=0)
    for _ in range(5):
        env.step(np.ones(env.action_space.shape))
    env.close()
    frames, rate = frames_of(tmp_path / "videos" / "rl-video-episode-0.mp4")
    assert (
        len(frames) == 6 and rate == 50 and frames[0].shape[1] == (49 if num_envs is None else 98)
    )


def test_run_writes_a_video_and_keeps_its_hash(tmp_path, capsys):
    command = ["run", "tests/Small-v0", "--steps=6", "--num-envs=4", "--device=cpu"]
    hashes = set()
    for more in (
        [],
        [f"--video={tmp_path}/a.mp4"],
        [f"--video={tmp_path}/a.gif", "--video-envs=4"],
    ):
        assert main([*command, *more]) == 0
        hashes.add(capsys.readouterr().out.splitlines()[-1])
    frames, rate = frames_of(tmp_path / "a.mp4")
    assert len(hashes) == 1 and len(frames) == 7 and rate == 50 and frames[0].shape == (34, 50, 3)
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.size == (98, 66) and gif.n_frames > 1
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b: b.set_camera([0, 0, 0]), ValueError, "must differ"),
        (lambda b: b.set_camera([1, 0]), ValueError, "3 finite numbers"),
        (lambda b: b.set_camera([1, 0, 0], follow="x"), ValueError, "no body name 'x'"),
        (lambda b: b.set_camera([1, 0, 0], follow="x", attach="x"), ValueError, "not both"),
        (lambda b: b.set_camera([1, 0, 0], fov=180), ValueError, "degrees"),
        (lambda b: b.set_camera([1, 0, 0], size=64), TypeError, "width, height"),
        (lambda b: b.add_marker("goal"), TypeError, "add_field"),
        (lambda b: b.add_marker(b.add_field("x", 4)), ValueError, "shape 3 or 2"),
        (lambda b: ball_scene()[0].render(2), IndexError, "out of range"),
        (lambda b: ball_scene()[0].render([]), ValueError, "at least one env"),
    ],
    ids=range(10),
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(ss.SceneBuilder())
