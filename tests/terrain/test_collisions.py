"""Every type of shape rests, slides and collides on a terrain as geometry and MuJoCo C say."""

import mujoco
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import assert_close, assert_same_bits, state_of
from simstate.terrain import Flat, Stairs, Terrain
from terrains import (
    HEIGHTS,
    SHAPES,
    TERRAIN,
    above,
    in_mujoco,
    middle_of,
    random_points,
    shapes_on,
    shapes_spec,
)

ROOM = {"njmax": 400}


def is_level(xy, reach=0.16):
    around = xy[:, None] + reach * torch.cartesian_prod(*[torch.linspace(-1, 1, 9)] * 2)
    return (TERRAIN.height(around) == TERRAIN.height(xy)[:, None]).all(dim=1)


def drop_everywhere(num_envs, physics, envs=slice(None), seed=1):
    builder, shapes = shapes_on()
    rng = ss.Random(seed, num_envs, device="cpu")
    scene = builder.build(len(range(num_envs)[envs]), **ROOM, **physics)
    for i, (name, shape) in enumerate(shapes.items()):
        xy = random_points(num_envs, seed + i)
        shape.set_pose(ss.Pose(above(xy, 0.32), rng.quaternion(name))[envs])
    return builder, scene, shapes


def test_what_is_put_on_level_ground_stays_put(physics):
    num_envs = 4096 if physics["device"] == "cuda" else 48
    xy = random_points(8 * num_envs)
    xy[::2] = (xy[::2] / 0.05).round() * 0.05  # on the lines between cells and tiles
    xy = xy[is_level(xy)]
    if physics["engine"] == "mujoco":  # whose boxes have edges in the level ground
        xy = xy[(abs(xy[:, 0]) < 3.8) & (abs(xy[:, 1]) < 15.8) & (TERRAIN.height(xy) >= 0)]
    xy = xy[:num_envs]
    builder, shapes = shapes_on()
    scene = builder.build(num_envs, **ROOM, **physics)
    yaw = ss.Random(0, num_envs, device="cpu").yaw("yaw")
    for name, shape in shapes.items():
        shape.set_pose(ss.Pose(above(xy, HEIGHTS[name]), yaw))
    scene.step(100)
    for name in ("sphere", "capsule", "box", "cylinder", "mesh"):
        assert_close(shapes[name].pose.p, above(xy, HEIGHTS[name]), atol=6e-4)
        assert_close(shapes[name].linear_velocity, 0, atol=2e-3)


def test_sliding_and_rolling_over_the_joins_of_tiles_is_as_on_a_plane(physics):
    def travel(add_ground, **options):
        builder = ss.SceneBuilder()
        add_ground(builder)
        shapes = builder.add_articulation("shapes", shapes_spec()).actors_map
        scene = builder.build(8, **options, **ROOM)
        angles = torch.arange(8) * np.pi / 4 + 0.1
        direction = torch.stack([angles.cos(), angles.sin(), 0 * angles], dim=1)
        for name, shape in shapes.items():
            shape.set_pose(ss.Pose(torch.tensor([0, 0, HEIGHTS[name]]) - 0.13 * direction))
        scene.step(40)
        for name in ("sphere", "box"):
            shapes[name].set_linear_velocity(direction)
        rows = []
        for _ in range(30):
            scene.step(2)
            rows.append(torch.stack([shapes[name].pose.p for name in ("sphere", "box")]))
        assert ((rows[-1].cpu() * direction).sum(dim=2) > 0.1).all()
        return torch.stack(rows)[..., 2]

    tiles = Terrain([Flat(), Flat()], levels=2, tile_size=2.0)
    rough = travel(lambda builder: builder.add_terrain(tiles, friction=0.05), **physics)
    plane = travel(lambda builder: builder.add_ground(friction=0.05), engine="mujoco")
    assert_close(rough, plane, atol=3e-5)


def test_contacts_are_as_deep_as_those_of_mujoco_on_the_same_solids(device):
    builder, scene, shapes = drop_everywhere(64, {"device": device, "engine": "mujoco_warp"})
    model, data = in_mujoco(builder)
    first = model.body("shapes/sphere").id
    engine = scene.simulation.engine.data
    ours = np.zeros((10, 64, len(SHAPES)))
    theirs = np.zeros_like(ours)
    scene.step(40)
    for moment in range(10):
        scene.step(9)
        for env, qpos in enumerate(engine.qpos.numpy()):
            data.qpos = qpos
            mujoco.mj_fwdPosition(model, data)
            np.minimum.at(
                theirs[moment, env],
                model.geom_bodyid[data.contact.geom].max(axis=1) - first,
                data.contact.dist,
            )
        scene.step()
        used = slice(engine.nacon.numpy()[0])
        places = (engine.contact.worldid.numpy()[used], engine.contact.geom.numpy()[used, 1] - 1)
        np.minimum.at(ours[moment], places, engine.contact.dist.numpy()[used])
    assert (theirs < 0).mean() > 0.6 and theirs.min() < -0.01
    assert (abs(ours - theirs) < 1e-3).mean() > 0.99
    for shape in shapes.values():
        assert (shape.pose.p[:, 2] > TERRAIN.height(shape.pose.p[:, :2]) + 0.01).all()


def test_a_sole_rests_on_the_edge_of_a_step_until_its_middle_is_past_it(physics):
    builder, shapes = shapes_on()
    scene = builder.build(4, **ROOM, **physics)
    x, y, top = middle_of("stairs").tolist()
    edge = x + 0.7
    assert_close(TERRAIN.height([[edge - 0.01, y], [edge + 0.01, y]]), [top, top - 0.2])
    places = [[edge + past, y + 0.03, top + 0.02] for past in (-0.03, -0.03, 0.03, 0.03)]
    start = ss.Pose.from_euler(places, [[0, 0, yaw] for yaw in (0, 0.6, 0, 0.6)])
    soles = [shapes[name] for name in ("capsule", "box", "cylinder", "mesh")]
    for sole in soles:
        sole.set_pose(start)
    scene.step(120)
    for sole in soles:
        assert_close(sole.pose.p[:2], start.p[:2], atol=1.5e-3)
        assert (sole.pose.p[2:, 2] < top - 0.03).all()


def test_a_riser_and_the_corner_of_a_pit_stop_what_slides_into_them(physics):
    builder, shapes = shapes_on(friction=0.05)
    scene = builder.build(2, **ROOM, **physics)
    middle = middle_of("pit")
    for name in ("sphere", "box"):
        shapes[name].set_pose(ss.Pose(middle + torch.tensor([0.3, 0.3, HEIGHTS[name]])))
    for _ in range(120):
        for name in ("sphere", "box"):
            shapes[name].set_linear_velocity(torch.tensor([[0.3, 0, 0], [0.3, 0.3, 0]]))
        scene.step(3)
    for name, half in (("sphere", (0.05, 0.05)), ("box", (0.1, 0.04))):
        ends = [[0.7 - half[0], y, HEIGHTS[name]] for y in (0.3, 0.7 - half[1])]
        assert_close(shapes[name].pose.p.cpu() - middle, ends, atol=0.012)


def test_a_box_slides_down_a_slope_as_its_friction_says(physics):
    builder, shapes = shapes_on(friction=0.1)
    scene = builder.build(1, **ROOM, **physics)
    angle = np.arctan(0.4)
    xy = middle_of("hill")[None, :2] + torch.tensor([0.7, 0.02])
    start = ss.Pose.from_euler(above(xy, 0.02 / np.cos(angle)), [0, angle, 0])
    shapes["box"].set_pose(start)
    scene.step(100)
    speed = 0.5 * 9.81 * (np.sin(angle) - 0.1 * np.cos(angle))
    moved = shapes["box"].pose.p[0].cpu().numpy() - start.p[0].numpy()
    assert moved[0] > 0.3 and abs(moved[1]) < 2e-3
    assert abs(moved[2] + 0.4 * moved[0]) < 2e-3  # MuJoCo's sliding contacts hop a little
    assert_close(shapes["box"].linear_velocity.norm(dim=1), speed, atol=0.02)


@pytest.mark.cuda
def test_an_env_tumbles_alone_as_it_does_among_4096():
    def tumble(envs, seed=1):
        _, scene, _ = drop_everywhere(4096, {"device": "cuda"}, envs, seed)
        scene.step(300)
        scene.check()
        return state_of(scene)

    batch = tumble(slice(None))
    assert batch[0].isfinite().all()
    for env in (0, 3071):
        assert_same_bits(tumble(slice(env, env + 1)), batch, slice(None), slice(env, env + 1))
    assert_same_bits(tumble(slice(5, None, 3)), batch, slice(None), slice(5, None, 3))
    assert (tumble(slice(8), seed=2)[0] != batch[0][:8]).any(dim=1).all()


def on_terrain(terrain, physics, num_envs):
    builder, shapes = shapes_on(terrain)
    return builder.build(num_envs, **ROOM, **physics), shapes


def test_a_sole_rests_on_the_corner_of_a_step(physics):
    scene, shapes = on_terrain(TERRAIN, physics, 40)
    rng = ss.Random(0, 40, device="cpu")
    places = middle_of("stairs") + rng.uniform("xy", [0.62, 0.62, 0.02], [0.67, 0.67, 0.02])
    soles = [shapes[name] for name in ("box", "cylinder", "mesh")]
    for sole in soles:
        sole.set_pose(ss.Pose(places, rng.yaw("yaw")))
    scene.step(80)
    for sole in soles:
        assert_close(sole.pose.p, places, atol=2e-3)


def test_what_hits_a_riser_hard_comes_back_and_is_not_thrown_up(physics):
    pit = Stairs(0.5, step_width=1.0, platform=1.0, inverted=True)
    terrain = Terrain([pit], levels=1, tile_size=4.0, cell=0.02)
    scene, shapes = on_terrain(terrain, physics, 4)
    floor = float(terrain.origins[0, 0, 2])
    for name in ("sphere", "box", "cylinder"):
        shapes[name].set_pose(ss.Pose([0.103, 0.013, floor + 0.1]))
        shapes[name].set_linear_velocity([[speed, 0, 0] for speed in (3, 5, 8, 14)])
    for _ in range(12):
        scene.step(5)
        assert all((shapes[x].pose.p[:, 2] < floor + 0.4).all() for x in ("sphere", "box"))
    assert all((shapes[x].pose.p[:, 0] < 0.6).all() for x in ("sphere", "box", "cylinder"))


def test_a_peak_that_has_gone_through_a_flat_geom_comes_out_again(physics):
    heights = np.zeros((9, 9))
    heights[4, 4] = 0.3
    scene, shapes = on_terrain(Terrain.from_heights(heights, 0.5), physics, 2)
    for name in ("box", "cylinder", "mesh"):
        shapes[name].set_pose(ss.Pose([[2, 2, 0.3 + 0.02 - depth] for depth in (0.025, 0.035)]))
    scene.step(20)
    for name in ("box", "cylinder", "mesh"):
        assert (shapes[name].pose.p[:, 2] > 0.315).all()
