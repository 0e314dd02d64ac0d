"""A camera's pixels are where geometry and MuJoCo's own rays put them, and follow every write."""

import math
import weakref

import mujoco
import numpy as np
import pytest
import torch
import trimesh

import robots
import simstate as ss
from helpers import MODELS, ROOT, assert_close, assert_same_bits
from simstate.sensors.camera import Cameras
from simstate.terrain import Blocks, Slope, Terrain

RED, GREEN = (1, 0, 0), (0, 1, 0)
K = [[50.0, 0, 30.0], [0, 62.0, 14.0], [0, 0, 1]]  # off centre, with pixels that are not square
SIZE = (51, 37)  # no whole number of tiles
FILE = """
<mujoco>
  <worldbody>
    <camera name="fixed" pos="0.1 -1.5 0.6" xyaxes="1 0 0 0 0.4 1" resolution="48 32"
            sensorsize="0.006 0.004" focal="0.005 0.006" principal="0.0005 -0.0004"/>
    <body name="base" pos="0 0 0.1">
      <geom type="box" size="0.05 0.05 0.05"/>
      <body name="head" pos="0 0 0.3">
        <joint name="pan" axis="0 0 1"/>
        <geom size="0.05"/>
        <camera name="eye" pos="0.02 0 0" xyaxes="0 -1 0 0 0 1" fovy="70" resolution="40 30"/>
        <camera name="chaser" mode="trackcom" pos="0 -1 0"/>
      </body>
    </body>
    <site name="point" pos="0.5 0.1 0.3"/>
  </worldbody>
  <sensor>
    <camprojection site="point" camera="fixed"/>
    <camprojection site="point" camera="eye"/>
  </sensor>
</mujoco>
"""


def project(camera, points):
    """The pixel coordinates and depth of a world point in each env."""
    local = (camera.pose.inv() * ss.Pose(points)).p
    pixels = (camera.intrinsics @ local[..., None])[..., 0]
    return pixels[:, :2] / pixels[:, 2:], local[:, 2]


def at(picture, pixels):
    column, row = pixels.round().long().unbind(dim=1)
    return picture[torch.arange(len(picture)), row, column]


def ball_scene(num_envs=3, more=lambda builder: None, **options):
    """A red ball, seen from 2 m along -y."""
    builder = ss.SceneBuilder()
    ball = builder.add_sphere("ball", 0.1, color=RED)
    camera = builder.add_camera("front", SIZE, position=[0, -2, 0], intrinsics=K)
    more(builder)
    return builder.build(num_envs, **{"device": "cpu", **options}), ball, camera


def assert_as_mj_ray(camera, model, data, env=0):
    """Returns the id of the body that each of MuJoCo's rays hits, and where the two agree."""
    pose = camera.pose[env]
    rows, columns = np.indices(camera.size[::-1])
    pixels = np.dstack([columns, rows, np.ones_like(rows)])
    rays = (
        pose.rotate(pixels @ camera.intrinsics[env].inverse().T.cpu().numpy())
        .double()
        .cpu()
        .numpy()
    )
    eye, shown = pose.p.double().cpu().numpy(), np.uint8([1, 1, 1, 0, 0, 0])
    depth, bodies, geom = np.zeros(rows.shape), np.zeros(rows.shape, int), np.zeros(1, np.int32)
    for pixel in np.ndindex(rows.shape):
        distance = mujoco.mj_ray(model, data, eye, rays[pixel], shown, True, -1, geom)
        if 0 <= distance < 100:
            depth[pixel], bodies[pixel] = distance, model.geom_bodyid[geom[0]]
    agrees = np.isclose(camera.depth[env].cpu(), depth, rtol=2e-4, atol=2e-4)
    assert agrees.mean() > 0.998 and depth.any()  # a ray that grazes an edge may go either way
    return bodies, agrees


def test_a_projected_point_has_its_depth_id_and_colour(setup):
    scene, ball, camera = ball_scene(**setup)
    ball.set_pose(ss.Pose([[-0.9, 0, 0.3], [0.4, 1, -0.5], [0, -3, 0]]))  # the last is behind it
    rgb, depth, ids = camera.rgb, camera.depth, camera.segmentation
    assert (rgb.shape, rgb.dtype) == ((3, 37, 51, 3), torch.uint8)
    assert (depth.shape, depth.dtype, ids.dtype) == ((3, 37, 51), torch.float32, torch.int32)
    assert_close(camera.intrinsics, [K] * 3)
    pixels, distance = (each[:2] for each in project(camera, ball.pose.p))
    assert_close(pixels[0], [30 - 50 * 0.45, 14 - 62 * 0.15], atol=1e-4)  # at the top left
    assert_close(at(depth[:2], pixels), distance - 0.095, atol=0.012)
    assert at(ids[:2], pixels).tolist() == [ball.segmentation_id] * 2
    assert scene.body_names[ball.segmentation_id - 1] == "ball"
    assert (at(rgb[:2], pixels)[:, 0] > 150).all() and (at(rgb[:2], pixels)[:, 1:] < 40).all()
    assert torch.equal(ids > 0, depth > 0) and not depth[2].any()
    radii = (camera.points() - ball.pose.p[:, None, None]).norm(dim=3)
    assert_close(radii[depth > 0], 0.1, atol=1e-4)
    assert_close(camera.points()[2], camera.pose.p[2])


def test_every_shape_and_more_geoms_than_a_word_agree_with_mj_ray(device):
    builder = ss.SceneBuilder()
    builder.add_ground()
    random = np.random.RandomState(0)
    spec = mujoco.MjSpec()
    spec.add_mesh(name="wedge", uservert=random.uniform(-0.2, 0.2, 24))
    for i in range(70):
        body = spec.worldbody.add_body(name=f"b{i}", pos=random.uniform([-1, -1, 0], [1, 1, 2]))
        kind = mujoco.mjtGeom(2 + i % 6)
        mesh = {"meshname": "wedge"} if kind == mujoco.mjtGeom.mjGEOM_MESH else {}
        size, quat = random.uniform(0.03, 0.2, 3), random.normal(size=4)
        body.add_geom(type=kind, size=size, quat=quat, contype=0, conaffinity=0, **mesh)
        body.mocap = True
    builder.add_articulation("heap", spec, pose=ss.Pose([0, 0, 0]))
    camera = builder.add_camera(
        "wide", (90, 60), position=[0.5, -1.7, 1.6], target=[0, 0, 1], fov=95
    )
    scene = builder.build(2, device=device)
    model = scene.simulation.renderer.prepare()
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    bodies, agrees = assert_as_mj_ray(camera, model, data, env=1)
    names = np.array(["world", *scene.body_names])[camera.segmentation[1].cpu()]
    assert (names == np.vectorize(lambda i: model.body(i).name)(bodies))[agrees].all()
    assert len(np.unique(names)) > 50


def test_rays_along_a_primitives_axes_hit_it_and_one_inside_sees_out(device):
    shapes = [ss.shapes.Box([0.1, 0.2, 0.3]), ss.shapes.Sphere(0.1)]
    shapes += [ss.shapes.Cylinder(0.1, 0.3), ss.shapes.Capsule(0.1, 0.3)]
    builder = ss.SceneBuilder()
    thing = builder.add_variants("thing", shapes)
    camera = builder.add_camera("ray", (1, 1), position=[1, 0, 0])
    builder.build(4, device=device)
    thing.set_variant(torch.arange(4))
    for position, target, depths in [
        ([0, 0, 1], [0, 0, 0], [0.7, 0.9, 0.7, 0.6]),
        ([0.06, 0, -1], [0.06, 0, 0], [0.7, 0.92, 0.7, 0.62]),
        ([0, 0.15, 1], [0, 0.15, 0], [0.7, 0, 0, 0]),
        ([1, 0, 0], [0, 0, 0], [0.9] * 4),
        ([1, 0, 0.36], [0, 0, 0.36], [0, 0, 0, 0.92]),
        ([0, 0, 0], [0, 0, 1], [0] * 4),
        ([0, 0, 0.05], [1, 1, 0], [0] * 4),
    ]:
        camera.look_at(position, target)
        assert_close(camera.depth.flatten(), depths)


@pytest.mark.filterwarnings("ignore:.* was mended")
def test_a_pandas_visual_meshes_agree_with_mj_ray_from_its_own_wrist(device):
    builder = ss.SceneBuilder()
    builder.add_ground()
    arm = builder.add_articulation("arm", robots.installed("panda"))
    hand = arm.links_map["panda_hand"]
    cameras = [
        builder.add_camera("side", (32, 32), position=[0.8, 0.7, 0.7], target=[0.2, 0, 0.4]),
        builder.add_camera(
            "wrist", (24, 16), attach=hand, position=[0.1, 0, 0], target=[0, 0, 0.1]
        ),
    ]
    scene = builder.build(2, device=device)
    arm.set_qpos(robots.HOMES["panda"], env_ids=[1])
    model = scene.simulation.renderer.prepare()
    data = mujoco.MjData(model)
    data.qpos = robots.HOMES["panda"]
    mujoco.mj_kinematics(model, data)
    for camera in cameras:
        bodies, agrees = assert_as_mj_ray(camera, model, data, env=1)
        is_hand = camera.segmentation[1].cpu().numpy() == hand.segmentation_id
        assert is_hand.any() and (is_hand == (bodies == model.body(hand.name).id))[agrees].all()
    assert_close((hand.pose.inv() * cameras[1].pose).p, [0.1, 0, 0])


def test_the_point_cloud_of_a_terrain_lies_on_it(device):
    builder = ss.SceneBuilder()
    terrain = builder.add_terrain(Terrain(tiles=[Blocks(), Slope()], levels=2, tile_size=4.0))
    camera = builder.add_camera("down", (40, 40), position=[0.01, 0.02, 9], target=[0.01, 0.02, 0])
    builder.build(1, device=device, engine="mujoco_warp" if device == "cuda" else "mujoco")
    points = camera.points()
    on_top = (points[..., 2] - terrain.height(points[..., :2])).abs() < 1e-3  # or else on a wall
    assert on_top.float().mean() > 0.95 and points[..., 2].std() > 0.01
    assert not camera.segmentation.any()


def test_a_files_cameras_project_as_mujoco_does():
    builder = ss.SceneBuilder()
    robot = builder.add_articulation("robot", mujoco.MjSpec.from_string(FILE))
    fixed, eye = builder.add_camera("robot/fixed"), builder.add_camera("robot/eye", (80, 60))
    with pytest.raises(ValueError, match="no camera 'nose'; its cameras are: fixed, eye, chaser"):
        builder.add_camera("robot/nose")
    with pytest.raises(ValueError, match="tracks or aims"):
        builder.add_camera("robot/chaser")
    with pytest.raises(ValueError, match="already added"):
        builder.add_camera("robot/eye")
    scene = builder.build(1, device="cpu")
    robot.set_qpos([0.4])
    model = mujoco.MjModel.from_xml_string(FILE)
    data = mujoco.MjData(model)
    data.qpos = 0.4
    mujoco.mj_forward(model, data)
    point = torch.tensor([[0.5, 0.1, 0.3]])
    assert fixed.size == (48, 32) and scene.cameras["robot/eye"] is eye
    view, shot = mujoco.MjvScene(model, 0), mujoco.MjvCamera()
    shot.type, shot.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.camera("fixed").id
    mujoco.mjv_updateCamera(model, data, shot, view)
    gl = view.camera[0]  # its frustum has the principal point, which the sensor leaves out
    height = gl.frustum_top - gl.frustum_bottom
    shift = [-24 * gl.frustum_center / gl.frustum_width, 32 * gl.frustum_top / height - 16]
    assert_close(project(fixed, point)[0][0] + 0.5, data.sensordata[:2] + shift, atol=1e-3)
    assert_close(project(eye, point)[0][0] + 0.5, 2 * data.sensordata[2:], atol=1e-3)
    assert not eye.depth.any()  # it sees out of the head that it is in


def test_each_env_has_its_own_camera_pose(setup):
    scene, _, camera = ball_scene(**setup)
    before = camera.rgb
    camera.look_at([[3.0, 0, 0], [0, 0, 1]], [0, 0, 0], env_ids=[2, 1])
    assert_close(camera.depth[:, 14, 30], [1.9, 0.9, 2.9], atol=1e-4)
    assert_close(camera.pose.rotate([0, -1, 0]), [[0, 0, 1], [0, 1, 0], [0, 0, 1]])
    camera.set_pose(camera.pose[0], mask=torch.tensor([False, True, False]))
    assert_same_bits(camera.rgb[:2], before[:2])
    scene.reset(env_ids=[2])
    assert_same_bits(camera.rgb, before)


def test_sizes_variants_and_colours_show_in_their_env_alone(setup):
    def more(builder):
        builder.enable(["size", "color"], "ball")
        shapes = [ss.shapes.Box(0.1), ss.shapes.Sphere(0.2)]
        builder.add_variants("thing", shapes, pose=ss.Pose([-0.8, 0, 0]), collide=False)

    scene, ball, camera = ball_scene(4, more, **setup)
    before = camera.rgb
    ball.set_size(0.5, env_ids=[1])
    scene.actors["thing"].set_variant(1, env_ids=[1])
    ball.set_color([[*GREEN, 1], [1, 1, 1, 0]], env_ids=[2, 3])
    assert_close(camera.depth[:, 14, 30], [1.9, 1.5, 1.9, 0], atol=1e-4)
    assert_close(camera.depth[:2, 14, 10], [1.9, 2 - 0.4 / math.hypot(2, 0.8)], atol=1e-4)
    assert camera.rgb[[0, 2], 14, 30].argmax(dim=1).tolist() == [0, 1]
    assert scene.render(2, size=(40, 30))[..., 0].min() < 40 < scene.render(0)[..., 0].min()
    assert_close(ball.color[:3], [[*RED, 1], [*RED, 1], [*GREEN, 1]])
    assert_same_bits(camera.rgb[0], before[0])
    scene.reset()
    assert_same_bits(camera.rgb, before)


def test_an_actors_colour_is_that_of_its_variant_until_it_is_set(device):
    builder = ss.SceneBuilder()
    shapes = [ss.shapes.Box(0.1, color=RED), ss.shapes.Sphere(0.2, color=GREEN)]
    thing = builder.add_variants("thing", shapes)
    builder.enable("color", thing)
    builder.build(3, device=device)
    thing.set_variant([0, 1, 1])
    thing.set_color([0, 0, 1], env_ids=[2])
    assert_close(thing.color, [[*RED, 1], [*GREEN, 1], [0, 0, 1, 1]])


def test_an_articulation_paints_its_links_or_none_of_them(device):
    builder = ss.SceneBuilder()
    crane = builder.add_articulation("crane", MODELS / "crane.xml")
    other = builder.add_articulation("other", MODELS / "crane.xml")
    builder.enable("color", [crane, other.root_link])
    builder.build(2, device=device)
    crane.set_color([RED, GREEN])
    crane.set_color([0, 0, 1], links="hook", env_ids=[1])
    for name, link in crane.links_map.items():
        assert_close(link.color[:, :3], [RED, [0, 0, 1] if name == "hook" else GREEN])
    before = other.root_link.color
    with pytest.raises(TypeError, match=r"builder.enable\('color', 'other/"):
        other.set_color(RED)
    assert_same_bits(other.root_link.color, before)


def test_lights_follow_lamberts_law_and_cast_shadows(device):
    builder = ss.SceneBuilder()
    builder.add_box("slab", [2, 2, 0.1], kinematic=True, pose=ss.Pose([0, 0, -0.1]), color=[1] * 3)
    builder.add_box("roof", [0.1, 0.1, 0.01], kinematic=True, pose=ss.Pose([0, 0, 1]))
    fill = builder.add_light("fill", color=[0.1, 0, 0])
    sun = builder.add_light("sun", direction=[0, 0, -2], color=[0, 0.8, 0])
    lamp = builder.add_light("lamp", position=[3, 0, 4], color=[0, 0, 1])
    aim = {"position": [0, -1, 0.3], "fov": 5}
    plain = builder.add_camera("plain", (1, 1), **aim)
    shaded = builder.add_camera("shaded", (1, 1), shadows=True, **aim)
    builder.build(3, device=device)
    sun.set_direction([math.sqrt(3), 0, -1], env_ids=[1])
    lamp.set_position([4, 0, 3], env_ids=[1])
    fill.set_color([0.5, 0, 0], env_ids=[2])
    lit = torch.tensor([[0.1, 0.8, 0.8], [0.1, 0.4, 0.6], [0.5, 0.8, 0.8]])
    assert_close(plain.rgb[:, 0, 0].float(), 255 * lit, atol=1)
    lit[::2, 1] *= 0.3
    assert_close(shaded.rgb[:, 0, 0].float(), 255 * lit, atol=1)
    assert_close(sun.color, [[0, 0.8, 0]] * 3)


def test_near_far_markers_and_envs_that_are_not_finite(device):
    def more(builder):
        builder.add_camera("short", (1, 1), position=[0, -2, 0], near=1, far=2)
        builder.add_marker(builder.add_field("goal", 3), radius=0.5)

    scene, ball, camera = ball_scene(4, more, device=device)
    ball.set_pose(ss.Pose([[0, -1.5, 0], [0, 0, 0], [0, 0.2, 0], [math.nan, 0, 0]]))
    assert_close(scene.cameras["short"].depth.flatten(), [0, 1.9, 0, 0], atol=1e-4)
    camera.set_pose([math.nan, 0, 0, 1, 0, 0, 0], env_ids=[1])
    assert camera.depth.flatten(1).any(dim=1).tolist() == [True, False, True, False]


def test_a_read_is_a_copy_and_a_direct_write_shows(physics):
    scene, _, camera = ball_scene(**physics)
    first = camera.depth
    kept = first.clone()
    camera.depth.zero_()
    assert_same_bits(camera.depth, kept)
    scene.rigid_body_state[1, 1] = 1.0
    assert_close(camera.depth[:, 14, 30], [1.9, 2.9, 1.9], atol=1e-4)
    scene.step(50)
    assert (camera.depth != kept).flatten(1).any(dim=1).all()
    assert_same_bits(first, kept)


def test_snapshots_cover_pictures_and_fit_scenes_with_others(tmp_path):
    def dressed(builder):
        builder.enable("color", "ball")
        builder.add_light("sun", direction=[0, 1, -1])

    scene, ball, camera = ball_scene(2, dressed)
    ball.set_color(GREEN, env_ids=[1])
    ball.set_pose(ss.Pose([0.2, 0, 0]))
    camera.look_at([1, -1, 0], [0, 0, 0])
    scene.snapshot().save(tmp_path / "dressed")
    twin, _, seen = ball_scene(2, dressed)
    new = seen.rgb
    for path in (tmp_path / "dressed", ROOT / "tests/stored/snapshot-v2-pictures.safetensors"):
        twin.reset()
        twin.restore(ss.Snapshot.load(path))
        assert_same_bits(seen.rgb, camera.rgb)

    builder = ss.SceneBuilder()
    bare = builder.add_sphere("ball", 0.1)
    blind = builder.build(2, device="cpu")
    twin.restore(blind.snapshot())
    assert_same_bits(seen.rgb, new)
    blind.restore(scene.snapshot())
    assert_same_bits(bare.state, ball.state)


def test_a_snapshot_moves_no_camera_or_light_that_was_built_in_another_way():
    def build(light, **place):
        builder = ss.SceneBuilder()
        builder.add_sphere("ball", 0.1, pose=ss.Pose([0, 1, 0]))
        builder.add_light("light", **{light: [0, 0, -1]})
        camera = builder.add_camera("eye", (9, 9), **{"position": [0, -1, 0], **place})
        return builder.build(1, device="cpu"), camera

    first, camera = build("direction")
    camera.look_at([1, 0, 0], [0, 0, 0])
    for scene, camera in (build("position", attach="ball"), build("position", position=[0, -2, 0])):
        before = camera.rgb, camera.pose.raw_pose
        scene.restore(first.snapshot())
        assert_same_bits((camera.rgb, camera.pose.raw_pose), before)


def test_a_mesh_that_is_inside_out_shows_its_near_side():
    box = trimesh.creation.box([0.2] * 3)
    spec = mujoco.MjSpec()
    spec.add_mesh(name="m", uservert=box.vertices.ravel(), userface=box.faces[:, ::-1].ravel())
    spec.worldbody.add_body().add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname="m")
    builder = ss.SceneBuilder()
    builder.add_articulation("box", spec)
    camera = builder.add_camera("eye", (1, 1), position=[1, 0.01, 0], target=[0, 0.01, 0])
    builder.build(1, device="cpu")
    assert_close(camera.depth, 0.9)


def test_closing_frees_the_pictures():
    scene, _, camera = ball_scene()
    picture = weakref.ref(scene.simulation.sensors.of(Cameras)._films[0].tracer.pictures[1])
    scene.close()
    assert picture() is None
    with pytest.raises(RuntimeError, match="closed"):
        camera.points()


def test_a_files_texture_shows_until_a_colour_is_set(device):
    spec = mujoco.MjSpec.from_string(
        """<mujoco><asset>
        <texture name="t" type="2d" builtin="checker" rgb1="1 0 0" rgb2="0 0 1"
                 width="64" height="64"/>
        <material name="m" texture="t"/></asset>
        <worldbody><body><geom type="box" size="1 1 0.1" material="m"/></body></worldbody>
        </mujoco>"""
    )
    builder = ss.SceneBuilder()
    board = builder.add_articulation("board", spec)
    builder.enable("color", board)
    camera = builder.add_camera("down", (2, 2), position=[0, 0, 2])
    builder.build(2, device=device)
    board.root_link.set_color(GREEN, env_ids=[1])
    assert camera.rgb.argmax(dim=3).tolist() == [[[0, 2], [2, 0]], [[1, 1], [1, 1]]]


def test_pictures_that_cannot_fit_are_refused_with_their_size(device):
    builder = ss.SceneBuilder()
    builder.add_sphere("ball", 0.1)
    builder.add_camera("big", (4096, 4096), position=[1, 0, 0])
    with pytest.raises(MemoryError, match=r"1,408\.0 GiB for the 4096 x 4096 pictures of 'big'"):
        builder.build(4096, device=device)


def attached(builder):
    camera = builder.add_camera("c", attach=builder.add_sphere("b", 0.1))
    builder.build(1, device="cpu")
    return camera


def painted(_):
    return ball_scene(1, lambda builder: builder.enable("color", "ball"))[1]


def lit(builder):
    light = builder.add_light("sun", direction=[0, 0, -1])
    builder.add_sphere("b", 0.1)
    builder.build(1, device="cpu")
    return light


AT = {"position": [1, 0, 0]}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b: b.add_camera("c"), ValueError, "a position, a pose or a body"),
        (lambda b: b.add_camera("c", 64, **AT), TypeError, "width, height"),
        (lambda b: b.add_camera("c", pose=ss.Pose(), **AT), ValueError, "not both"),
        (lambda b: b.add_camera("c", fov=50, intrinsics=K, **AT), ValueError, "not both"),
        (lambda b: b.add_camera("c", intrinsics=np.transpose(K), **AT), ValueError, "fx, 0, cx"),
        (lambda b: b.add_camera("c", near=2, far=1, **AT), ValueError, "beyond near"),
        (lambda b: b.add_camera("c", target=[1, 0, 0], **AT), ValueError, "must differ"),
        (lambda b: b.add_camera("c", attach="hand"), ValueError, "no body name 'hand'"),
        (lambda b: b.add_camera("c", **AT).rgb, RuntimeError, "until its scene is built"),
        (lambda b: attached(b).set_pose(ss.Pose()), TypeError, "set_local_pose"),
        (lambda b: attached(b).look_at([1, 0, 0], [1, 0, 0]), ValueError, "not zero"),
        (lambda b: ball_scene()[1].set_color(RED), TypeError, r"enable\('color', 'ball'\)"),
        (lambda b: painted(b).set_color([255, 0, 0]), ValueError, "from 0 to 1, got 255"),
        (lambda b: b.enable("color", "ground"), ValueError, "ground has no color"),
        (lambda b: b.add_light("l", direction=[0, 0, 0]), ValueError, "not be zero"),
        (lambda b: [b.add_light("l"), b.add_light("l")], ValueError, "already used"),
        (lambda b: lit(b).set_position([0, 0, 1]), TypeError, "not given its position="),
        (lambda b: lit(b).set_color([-1, 0, 0]), ValueError, "not negative"),
    ],
    ids=range(18),
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(ss.SceneBuilder())
