"""Rays and height scans agree with MuJoCo's `mj_ray`, and are never out of date."""

import mujoco
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import MODELS, assert_close, assert_same_bits, state_of
from terrains import TERRAIN, above, in_mujoco, middle_of, random_points, shapes_on

DIRECTIONS = np.vstack([np.eye(3), -np.eye(3), np.random.default_rng(0).normal(size=(120, 3))])
ROOM = """<mujoco>
  <asset><hfield name="dunes" nrow="3" ncol="4" size="1 0.7 0.4 0.1"
                 elevation="0 1 2 0  3 0 1 2  1 1 0 3"/></asset>
  <worldbody>
    <geom type="plane" size="2 2 1"/>
    <geom type="hfield" hfield="dunes" pos="0 2 0.1"/>
    <geom type="box" size="0.5 0.5 0.1" pos="3 0 0.1"/>
    <geom type="box" size="1 1 0.1" pos="3 0 2.5"/>
    <geom type="box" size="0.3 0.3 0.3" pos="-1 0 0.3" rgba="1 1 1 0" contype="0" conaffinity="0"/>
    <body name="post" pos="0 -2 0"><geom type="cylinder" size="0.3 0.5"/></body>
  </worldbody>
</mujoco>"""


def by_mujoco(model, data, pose, directions, reach, skipped):
    """`(rays,)` for one env, whose state `data` has."""
    mujoco.mj_kinematics(model, data)
    start = pose.p.double().cpu().numpy()
    turned = pose.rotate(directions / np.linalg.norm(directions, axis=1, keepdims=True))
    body = model.body(skipped).id
    found = np.array(
        [mujoco.mj_ray(model, data, start, x, None, 1, body, None) for x in turned.cpu().double()]
    )
    return np.where((found < 0) | (found > reach), reach, found)


def scattered(physics, num_envs=12, **options):
    """Every shape around a sphere with a lidar, somewhere over the terrain or beyond it."""
    builder, shapes = shapes_on()
    lidar = builder.add_rays("lidar", shapes["sphere"], DIRECTIONS, max_distance=6, **options)
    scan = builder.add_height_scan("scan", shapes["sphere"])
    scene = builder.build(num_envs, njmax=400, **physics)
    rng = ss.Random(0, num_envs, device="cpu")
    middle = above(random_points(num_envs, reach=(5, 17)), 0.4)
    for name, shape in shapes.items():
        offset = rng.uniform(f"{name} place", -0.2, 0.2, shape=3)
        shape.set_pose(ss.Pose(middle + offset, rng.quaternion(name)))
    return builder, scene, shapes, lidar, scan


def test_rays_hit_the_terrain_and_every_type_of_shape_as_in_mujoco(physics):
    builder, scene, shapes, lidar, _ = scattered(physics, 40)
    model, data = in_mujoco(builder)
    pose = shapes["sphere"].pose
    expected = []
    for env in range(scene.num_envs):
        data.qpos = torch.cat([x.pose.raw_pose[env] for x in shapes.values()]).cpu()
        expected.append(by_mujoco(model, data, pose[env], DIRECTIONS, 6, "shapes/sphere"))
    expected = np.array(expected)
    assert (expected == 6).mean() > 0.2 and (expected < 0.2).mean() > 0.03
    assert_close(lidar.distances, expected, atol=5e-4)
    ends = pose[:, None].rotate(DIRECTIONS / np.linalg.norm(DIRECTIONS, axis=1, keepdims=True))
    assert_close(lidar.points, pose.p[:, None] + lidar.distances[..., None] * ends, atol=2e-5)


def test_rays_against_the_ground_end_on_it(physics):
    *_, lidar, _ = scattered(physics, against="ground")
    points = lidar.points[lidar.distances < 6]
    around = points[:, None, :2] + 1e-4 * torch.tensor([[1, 1], [-1, -1]], device=points.device)
    heights = TERRAIN.height(around)
    assert len(points) > 400
    assert (points[:, 2] < heights.amax(dim=1) + 1e-3).all()
    assert (points[:, 2] > heights.amin(dim=1) - 1e-3).all()


def in_the_room(device):
    builder = ss.SceneBuilder()
    builder.add_articulation("room", mujoco.MjSpec.from_string(ROOM))
    drone = builder.add_sphere("drone", 0.05, kinematic=True)
    return builder, drone, {"device": device}


def test_rays_see_a_files_geoms_and_moving_links_from_a_site(device):
    builder, drone, options = in_the_room(device)
    crane = builder.add_articulation("crane", MODELS / "crane.xml", pose=ss.Pose([0.5, 0, 0]))
    site = builder.add_site("eye", drone, pose=ss.Pose.from_euler([0, 0, 0.02], [0.3, 0, 1]))
    lidar = builder.add_rays("lidar", "eye", DIRECTIONS)
    builder.build(30, **options)
    model, data = in_mujoco(builder)
    rng = ss.Random(1, 30, device=device)
    drone.set_pose(ss.Pose(rng.uniform("p", [-1, -2.5, 0.6], [3, 2.5, 1.2]), rng.quaternion("q")))
    crane.set_qpos(rng.uniform("swing", -1, 1, shape=1), joints="swing")
    for env, distances in enumerate(lidar.distances):
        data.qpos = crane.qpos[env].cpu()
        expected = by_mujoco(model, data, site.pose[env], DIRECTIONS, 10, "/drone")
        assert_close(distances, expected, atol=5e-4)


def test_a_ray_from_inside_a_geom_or_the_ground_or_from_nowhere_is_finite(device):
    builder, shapes = shapes_on()
    lidar = builder.add_rays("lidar", shapes["sphere"], [[0, 0, 2]], max_distance=3)
    builder.build(3, device=device, njmax=400)
    shapes["box"].set_pose(ss.Pose([0, 30, 1]))
    shapes["sphere"].set_pose(ss.Pose([[0, 30, 1], [0, 30, -1], [torch.nan, 0, 0]]))
    assert_close(lidar.distances[:, 0], [0.02, 0, 3])


def test_a_scan_is_level_and_turns_with_the_heading(physics):
    builder, _, shapes, _, scan = scattered(physics)
    angles = ss.Random(2, 12, device="cpu").uniform("angles", [-3, -1.4, -3], [3, 1.4, 3])
    position = shapes["sphere"].pose.p.cpu()
    shapes["sphere"].set_pose(ss.Pose.from_euler(position, angles))
    grid = torch.cartesian_prod(torch.linspace(-0.8, 0.8, 17), torch.linspace(-0.5, 0.5, 11))
    level = ss.Pose.from_euler(None, angles * torch.tensor([0, 0, 1]))[:, None]
    expected = position[:, None] + level.rotate(torch.nn.functional.pad(grid, (0, 1)))
    assert scan.shape == (17, 11) and scan.points.shape == (12, 187, 3)
    assert_close(scan.points[..., :2], expected[..., :2])

    model, data = in_mujoco(builder)
    down = np.array([0.0, 0.0, -1.0])
    points = scan.points.view(-1, 3).tolist()
    ground = [
        1.9 - mujoco.mj_ray(model, data, [x, y, 1.9], down, None, 1, -1, None) for x, y, _ in points
    ]
    assert_close(scan.points[..., 2].flatten(), ground)
    assert_close(scan.heights, position[:, 2:] - scan.points[..., 2].cpu())


def test_a_scan_takes_fixed_geoms_for_ground_but_no_roof(device):
    builder, drone, options = in_the_room(device)
    builder.add_box("crate", 0.2, pose=ss.Pose([9, 0, 0.2]))
    scan = builder.add_height_scan("scan", drone, size=(0, 0), max_distance=4)
    builder.build(7, **options)
    xs = [[3, 0, 1], [3, 0, 0.1], [3, 0, 2], [0, -2, 1], [9, 0, 1], [-1, 0, 1], [9, 0, 50]]
    drone.set_pose(ss.Pose(xs))
    assert_close(scan.heights[:, 0], [0.8, -0.1, -0.6, 0.5, 1, 1, 4])


def test_a_reset_or_a_write_shows_at_once_and_reads_change_nothing(physics):
    _, scene, shapes, lidar, scan = scattered(physics)
    _, unread, *_ = scattered(physics)
    for _ in range(5):
        scene.step(3)
        unread.step(3)
        before = lidar.distances, scan.heights
    assert_same_bits(state_of(scene), state_of(unread))
    scene.reset(env_ids=2)
    shapes["sphere"].set_pose(ss.Pose(middle_of("pit") + torch.tensor([0, 0, 0.3])), env_ids=2)
    assert_same_bits((lidar.distances, scan.heights), before, rows=np.arange(12) != 2)
    assert_close(lidar.distances[2, [0, 1, 5]], [1.0, 1.0, 0.3])
    assert_close(scan.heights[2].view(scan.shape)[[0, 8], 5], [0.1, 0.3])


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda b, x: b.add_rays("a", x, [1, 0, 0]), r"shape \(rays, 3\)"),
        (lambda b, x: b.add_rays("a", x, [[1, 0, 0], [0, 0, 0]]), r"number 1 is \[0.0"),
        (lambda b, x: b.add_rays("a", x, [[np.nan, 0, 0]]), "must be finite"),
        (lambda b, x: b.add_rays("a", x, DIRECTIONS, max_distance=np.inf), "max_distance must"),
        (lambda b, x: b.add_rays("a", x, DIRECTIONS, against="wall"), "no body name 'wall'"),
        (lambda b, x: b.add_rays("a", "ground", DIRECTIONS), "goes on a body or a site"),
        (lambda b, x: b.add_height_scan("a", x, size=1.0), "a length and a width"),
        (lambda b, x: b.add_height_scan("a", x, spacing=0), "spacing must be"),
        (lambda b, x: b.add_height_scan("a", x, spacing=1e-5), "too large"),
        (lambda b, x: b.add_height_scan("shapes", x), "already used"),
    ],
)
def test_bad_arguments_name_their_cause(add, message):
    builder, shapes = shapes_on()
    with pytest.raises(ValueError, match=message):
        add(builder, shapes["box"])
