"""A terrain has the shape that was asked for, and is the same to MuJoCo's own rays."""

import mujoco
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import MODELS, assert_close, assert_same_bits, compiled
from simstate.terrain import Blocks, Flat, Rough, Slope, Stairs, Stones, Terrain
from terrains import TERRAIN, TILES, in_mujoco, middle_of, random_points, shapes_on


def profile(tile, level, y=0.03):
    """The heights in the middle of each cell along x, from a tile's rim to its middle."""
    terrain = Terrain([tile], levels=3)
    x = terrain.origins[level, 0, 0] - 3.95 + 0.1 * torch.arange(40)
    return terrain.height(torch.stack([x, torch.full_like(x, y)], dim=1))


def heights_by_mujoco(builder, xy, top=1.9):
    model, data = in_mujoco(builder)
    down = np.array([0.0, 0.0, -1.0])
    rays = (mujoco.mj_ray(model, data, [*p, top], down, None, 1, -1, None) for p in xy.tolist())
    return [top - distance for distance in rays]


def test_heights_are_those_that_mujoco_finds(device):
    xy = random_points(2000)
    heights = TERRAIN.height(xy.to(device).view(40, 50, 2))
    assert heights.shape == (40, 50) and heights.device.type == device
    assert_close(heights.flatten(), heights_by_mujoco(shapes_on()[0], xy))
    assert_same_bits(heights.flatten(), TERRAIN.height(xy))
    assert len(heights.unique()) > 300


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("level", "rise"), [(0, 0.05), (1, 0.125), (2, 0.2)])
def test_stairs_have_level_treads_and_grow_with_the_level(level, rise, sign):
    heights = profile(Stairs((0.05, 0.2), inverted=sign < 0), level)
    assert_close(heights, sign * rise * ((np.arange(40) - 1) // 3).clip(0, 9))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_slope_has_its_gradient(sign):
    heights = profile(Slope((0.1, 0.3), inverted=sign < 0), 1)
    assert_close(heights, sign * 0.2 * (0.05 + 0.1 * np.arange(40)).clip(0.4, 3.0) - sign * 0.08)


def test_stones_have_gaps_that_widen():
    for level, cells in ((0, 0), (1, 2), (2, 4)):
        heights = profile(Stones((0, 0.4), size=0.5, depth=0.7), level, y=3.05)
        assert set(heights.numpy().round(4)) <= {0, np.float32(-0.7)}
        gaps = "".join("_" if z < 0 else " " for z in heights).rstrip("_").split()
        assert {len(gap) for gap in gaps} == ({cells} if cells else set())


@pytest.mark.parametrize(("kind", "low", "high"), [(Blocks, 0, 0.2), (Rough, -0.1, 0.1)])
def test_random_tiles_fill_their_range_and_follow_the_seed(kind, low, high):
    xy = random_points(5000, reach=(4, 4))
    first, again, other = (Terrain([kind(0.2)], levels=1, seed=x).height(xy) for x in (5, 5, 6))
    assert low <= first.min() < low + 0.02 and high - 0.02 < first.max() <= high
    assert_same_bits(first, again)
    assert (first != other).float().mean() > 0.5


def test_a_seed_keeps_its_terrain():
    heights = Terrain([Blocks(0.2), Rough(0.2)], levels=1, seed=7).height([[2, -2], [2, 2]])
    assert_close(heights, [0.0500922, 0.0602802], atol=1e-6)


def test_origins_lie_on_level_platforms_in_the_middles_of_the_tiles(device):
    builder = ss.SceneBuilder()
    terrain = builder.add_terrain(TERRAIN)
    builder.build(1, device=device)
    assert terrain.origins.shape == (2, 8, 3) and terrain.origins.device.type == device
    assert TERRAIN.origins.is_cpu and terrain.tile_size == (4, 4)
    assert_close(terrain.origins[1, 0], [2, -14, 0])
    for kind in TILES:
        origin = middle_of(kind)
        assert_close(terrain.height(origin[:2] + random_points(50, reach=(0.49, 0.49))), origin[2])


def test_a_height_map_lies_where_its_indices_say():
    heights = np.random.default_rng(0).uniform(0.2, 0.6, (7, 12))
    terrain = Terrain.from_heights(heights, cell=0.3)
    assert_close(terrain.height(0.3 * np.indices((7, 12)).transpose(1, 2, 0)), heights)
    xy = random_points(500, reach=(1.5, 2.5)) + torch.tensor([1.0, 2.0])
    assert_close(terrain.height(xy), heights_by_mujoco(shapes_on(terrain)[0], xy))
    assert_close(terrain.height([[-5, 0], [1e30, 0], [np.nan, 0]]), heights.min())
    assert terrain.origins.shape == (1, 1, 3)


def test_the_engine_on_a_gpu_gets_the_same_model_for_any_number_of_tiles():
    small, large = (compiled(shapes_on(Terrain(levels=levels))[0]) for levels in (1, 20))
    assert (small.ngeom, small.nbuffer) == (large.ngeom, large.nbuffer)


def test_a_robot_with_no_height_starts_just_above_the_terrain():
    for inverted in (False, True):
        builder = ss.SceneBuilder()
        terrain = builder.add_terrain(Terrain([Stairs(0.1, inverted=inverted)], levels=1))
        robot = builder.add_articulation("robot", MODELS / "hopper.urdf", fixed_base=False)
        floor = builder.add_contact("floor", robot, against="ground")
        scene = builder.build(1, device="cpu")
        scene.step()
        assert not floor.touched.any() and abs(robot.pose.p[0, 2] - terrain.origins[0, 0, 2]) < 0.7
        scene.step(6)
        assert floor.touched.all()


def with_floor(more=""):
    floor = '<geom name="floor" type="plane" size="0 0 1"/>'
    ball = '<body pos="0 0 0.1"><freejoint/><geom name="ball" size="0.1"/></body>'
    builder = ss.SceneBuilder()
    builder.add_terrain(Terrain([Stairs(0.05, inverted=True)], levels=1))
    text = f"<mujoco><worldbody>{floor}{ball}<site name='s'/></worldbody>{more}</mujoco>"
    return builder, builder.add_articulation("ball", mujoco.MjSpec.from_string(text))


def test_the_floor_of_a_model_file_does_not_fill_the_pits():
    builder, ball = with_floor()
    builder.build(1, device="cpu").step(300)
    assert_close(ball.pose.p[:, 2], 0.1 - 9 * 0.05, atol=0.002)


def test_what_a_file_cannot_have_on_a_terrain_is_refused():
    with pytest.raises(ValueError, match="takes the place of the floor 'ball/floor'"):
        with_floor('<contact><pair geom1="floor" geom2="ball"/></contact>')[0].build(1)
    with pytest.raises(ValueError, match="rangefinder cannot see a terrain.*add_rays"):
        with_floor('<sensor><rangefinder site="s"/></sensor>')[0].build(1, engine="mujoco_warp")


def test_a_snapshot_of_another_terrain_is_refused(physics):
    first, other = (
        shapes_on(Terrain([Rough()], levels=1, seed=seed))[0].build(1, **physics) for seed in (0, 1)
    )
    with pytest.raises(ValueError, match="the model has changed.*(hfield_data|terrain_heights)"):
        other.restore(first.snapshot())


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Terrain.from_heights([[0, 1], [np.nan, 0]], 0.1), ValueError, r"\[1, 0\] is nan"),
        (lambda: Terrain.from_heights([[0, np.inf], [0, 0]], 0.1), ValueError, r"\[0, 1\] is inf"),
        (lambda: Terrain.from_heights([0, 1, 2], 0.1), ValueError, "at least 2 x 2"),
        (lambda: Terrain.from_heights(np.eye(2), 0), ValueError, "cell must be finite and pos"),
        (lambda: Terrain([Stairs]), TypeError, r"a list such as \[Flat\(\)"),
        (lambda: Terrain([]), TypeError, "a list such as"),
        (lambda: Terrain(tile_size=4.05), ValueError, "whole number of cells"),
        (lambda: Terrain(cell=0.001), ValueError, "use a larger cell"),
        (lambda: Terrain([Stairs()], tile_size=2), ValueError, "platform of 2 m leaves no room"),
        (lambda: Terrain([Flat()], seed=-1), ValueError, "seed must be at least 0"),
        (lambda: Stairs((0.1, -0.1)), ValueError, "step_height of Stairs must be finite"),
        (lambda: Stones(size=(1, 2, 3)), TypeError, "size of Stones must be a number"),
        (lambda: TERRAIN.height([1, 2, 3]), ValueError, r"shape \(..., 2\)"),
        (lambda: ss.SceneBuilder().add_terrain(np.eye(2)), TypeError, "from_heights"),
        (lambda: shapes_on()[0].add_ground(), ValueError, "already has a ground"),
    ],
)
def test_bad_arguments_name_their_cause(make, error, message):
    with pytest.raises(error, match=message):
        make()
