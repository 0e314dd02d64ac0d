"""An actor with a size or a variant of its own behaves as one that was built with that shape."""

import math

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch
import trimesh

import simstate as ss
from helpers import MODELS, assert_close, assert_same_bits, make
from promise import check_the_promise
from simstate.shapes import Box, Capsule, Cylinder, Mesh, Sphere
from simstate.terrain import Terrain

WEDGE = MODELS / "kitchen_sink" / "meshes" / "wedge.obj"
TILTED = ss.Pose.from_euler([0, 0, 0.3], [0.3, 0.2, 0.1])
SIZES = {
    "box": [[0.02, 0.03, 0.04], [0.1, 0.15, 0.2], [0.01, 0.05, 0.02]],
    "sphere": [0.03, 0.15, 0.01],
    "capsule": [[0.02, 0.04], [0.1, 0.2], [0.03, 0.005]],
    "cylinder": [[1 / 64, 1 / 32], [5 / 64, 5 / 32], [1 / 16, 1 / 64]],
}


def variants():
    return [
        Box([0.02, 0.03, 0.04]),
        Sphere(0.1, pose=ss.Pose([0.05, 0, 0])),
        Mesh(WEDGE, scale=0.5),
        [Box(0.05), Box([0.1, 0.01, 0.02], pose=ss.Pose.from_euler([0.1, 0.1, 0], [0, 0, 1]))],
        [Mesh(WEDGE, scale=[1, 2, 1]), Sphere(0.03, pose=ss.Pose([0, 0, 0.2]))],
    ]


def add_primitive(builder, kind, size, **options):
    sizes = size if kind in ("capsule", "cylinder") else [size]
    return getattr(builder, f"add_{kind}")("thing", *sizes, **options)


def table(add, num_envs, physics, enable=()):
    """A thing above a table of several geoms, which its bounding volumes must meet."""
    builder = ss.SceneBuilder()
    halves = [Box([0.5, 1, 0.1], pose=ss.Pose([x, 0, -0.1])) for x in (-0.8, 0.2)]
    builder.add_compound("table", halves, kinematic=True)
    thing = add(builder, pose=TILTED, density=500)
    builder.enable(list(enable), thing)
    return builder.build(num_envs, **physics), thing


def facts(scene, thing):
    """Its mass and inertia, and its state as it tumbles, lands and rolls."""
    thing.set_angular_velocity([1, 2, 3])
    found = [
        thing.mass[:, None],
        thing.center_of_mass,
        thing.inertia.flatten(1) / thing.mass[:, None],
    ]
    for steps in (20, 35):
        scene.step(steps)
        found.append(thing.pose.raw_pose)
    return torch.cat(found, dim=1).cpu()


def assert_as_if_built(changed, built, exact):
    torch.testing.assert_close(changed[:, :13], built[:, :13], rtol=1e-5, atol=1e-8)
    assert_close(changed[:, 13:], built[:, 13:], atol=1e-5 if exact else 0.02)


@pytest.mark.parametrize("kind", SIZES)
def test_a_resized_primitive_is_as_one_built_at_that_size(kind, physics):
    sizes = SIZES[kind]  # the second is five times the first

    def add(size):
        return lambda builder, **options: add_primitive(builder, kind, size, **options)

    scene, thing = table(add(sizes[0]), 3, physics, ["size"])
    thing.set_size(sizes)
    assert_close(thing.size, sizes)
    built = [facts(*table(add(size), 1, physics)) for size in sizes]
    exact = physics["engine"] == "mujoco" and kind != "cylinder"  # whose contacts are iterated
    assert_as_if_built(facts(scene, thing), torch.cat(built), exact)


def test_a_variant_is_as_an_actor_built_with_that_shape(physics):
    def add(shapes):
        return lambda builder, **options: builder.add_compound("thing", shapes, **options)

    scene, thing = table(lambda x, **more: x.add_variants("thing", variants(), **more), 5, physics)
    built = torch.cat([facts(*table(add(shapes), 1, physics)) for shapes in variants()])
    for order in ([0, 1, 2, 3, 4], [4, 3, 0, 2, 1]):
        scene.reset()
        thing.set_variant(order)
        assert thing.variant.tolist() == order
        assert_as_if_built(facts(scene, thing), built[order], physics["engine"] == "mujoco")


def test_the_masses_are_those_of_geometry():
    builder = ss.SceneBuilder()
    shapes = [Box([0.1, 0.2, 0.3]), Sphere(0.1), Capsule(0.1, 0.2), Cylinder(0.1, 0.2), Mesh(WEDGE)]
    thing = builder.add_variants("thing", shapes, density=500)
    same = builder.add_variants("same", [shapes[0], shapes[1:3]], mass=2)
    builder.build(5, device="cpu")
    thing.set_variant(range(5))
    same.set_variant([0, 1, 0, 1, 0])
    ball, tube = 4 / 3 * math.pi * 1e-3, math.pi * 0.01 * 0.4
    volumes = [0.048, ball, ball + tube, tube, abs(trimesh.load_mesh(WEDGE).volume)]
    assert_close(thing.mass, 500 * np.array(volumes))
    assert_close(same.mass, 2)


def shelf(num_envs, physics, declare=None):
    builder = ss.SceneBuilder()
    builder.add_ground()
    box = builder.add_box("box", 0.02, density=500, pose=ss.Pose([0, 0, 0.1]), color=(1, 0, 0))
    thing = builder.add_variants("thing", variants(), pose=ss.Pose([1, 0, 0.3]), color=(0, 1, 0))
    builder.enable(["size", "inertia"], box)
    if declare:
        declare(builder)
    return builder.build(num_envs, **physics), box, thing


def test_a_mass_keeps_its_density_and_only_the_selected_envs_change(setup):
    scene, box, thing = shelf(4, setup)
    box.set_mass(3 * box.mass[1], env_ids=[1])
    box.set_size(0.04, mask=torch.tensor([False, True, True, False]))
    box.set_mass(1.0, env_ids=[2])
    box.set_inertia_scale(2.0, env_ids=[2])
    assert_close(box.mass, [0.032, 3 * 0.256, 1.0, 0.032])
    assert_close(box.inertia[2], 2 * 2 / 3 * 0.04**2 * torch.eye(3))
    first = thing.mass
    with scene.only(torch.tensor([True, False, False, False])):
        thing.set_variant(1)
    assert thing.variant.tolist() == [1, 0, 0, 0]
    assert_close(thing.center_of_mass[:, 0], [0.05, 0, 0, 0])
    thing.set_variant(0)
    assert_same_bits(thing.mass, first)


def test_shapes_are_in_snapshots_and_a_reset_takes_them_back(physics, tmp_path):
    scene, box, thing = shelf(5, physics)

    def run():
        scene.step(60)
        return box.state, thing.state, box.mass, thing.mass, thing.inertia

    new = run()
    scene.reset()
    box.set_size(torch.linspace(0.01, 0.09, 15).view(5, 3))
    thing.set_variant(range(5))
    scene.snapshot().save(tmp_path / "shapes")
    changed = run()
    scene.reset()
    assert_same_bits(run(), new)
    scene, box, thing = shelf(5, physics)
    scene.restore(ss.Snapshot.load(tmp_path / "shapes"))
    assert_same_bits(run(), changed)


def test_a_snapshot_is_refused_once_any_variant_has_changed():
    def build(radius):
        builder = ss.SceneBuilder()
        builder.add_variants("thing", [Box(0.1), Sphere(0.1), Sphere(radius)])
        return builder.build(1, device="cpu")

    with pytest.raises(ValueError, match="differs in variants of thing"):
        build(0.2).restore(build(0.3).snapshot())


def test_rays_hit_each_envs_own_shape(device):
    rays = []

    def declare(builder):
        for name, x in (("box", 0), ("thing", 1)):
            eye = builder.add_sphere(f"{name} eye", 0.01, kinematic=True, pose=ss.Pose([x, 0, 1]))
            rays.append(builder.add_rays(f"to {name}", eye, [[0, 0, -1], [0.09, 0, -1]]))

    _, box, thing = shelf(3, {"device": device}, declare)
    box.set_size([[0.02] * 3, [0.1] * 3, [0.01, 0.01, 0.2]])
    thing.set_variant([0, 1, 3])
    assert_close(rays[0].points[..., 2], [[0.12, 0], [0.2, 0.2], [0.3, 0]])
    assert_close(rays[1].points[:, 0, 2], [0.34, 0.3 + math.sqrt(0.1**2 - 0.05**2), 0.35])


def test_pictures_show_each_envs_own_shape(device):
    def declare(builder):
        builder.set_camera([0.5, -0.001, 20], [0.5, 0, 0], fov=3, size=(160, 80))

    scene, box, thing = shelf(3, {"device": device}, declare)
    box.set_size([[0.05] * 3, [0.2, 0.1, 0.05], [0.05] * 3])
    thing.set_variant([0, 0, 1])
    pixel = (2 * 19.8 * math.tan(math.radians(1.5)) / 80) ** 2  # m²
    areas = []
    for env in range(3):
        red, green, _ = scene.render(env).astype(int).transpose(2, 0, 1)
        areas.append([(red > 2 * green).sum() * pixel, (green > 2 * red).sum() * pixel])
    expected = [[0.01, 0.0024], [0.08, 0.0024], [0.01, math.pi * 0.01]]
    np.testing.assert_allclose(areas, expected, rtol=0.15, atol=0.0012)


def test_shapes_rest_on_a_terrain(physics):
    builder = ss.SceneBuilder()
    builder.add_terrain(Terrain.from_heights(np.full((20, 20), 0.5), cell=0.1))
    ball = builder.add_sphere("ball", 0.02, pose=ss.Pose([0.5, 0.5, 0.7]))
    thing = builder.add_variants("thing", [Box(0.02), Sphere(0.15)], pose=ss.Pose([1, 1, 0.7]))
    builder.enable("size", ball)
    scene = builder.build(2, **physics)
    ball.set_size([0.02, 0.15])
    thing.set_variant([0, 1])
    scene.step(200)
    assert_close([ball.pose.p[:, 2].tolist(), thing.pose.p[:, 2].tolist()], [0.52, 0.65], atol=1e-3)


def test_an_actor_of_a_model_file_can_be_resized():
    xml = """<mujoco><worldbody><body><geom size="1"/><body><joint/><geom size="1"/></body></body>
      <body name="egg" pos="5 0 0"><freejoint/><geom type="ellipsoid" size="0.1 0.2 0.3"/></body>
    </worldbody></mujoco>"""
    builder = ss.SceneBuilder()
    egg = builder.add_articulation("file", mujoco.MjSpec.from_string(xml)).actors_map["egg"]
    builder.enable("size", egg)
    builder.build(1, device="cpu")
    egg.set_size([0.3, 0.1, 0.1])
    mass = 1000 * 4 / 3 * math.pi * 0.003
    assert_close(egg.inertia[0].diagonal(), mass / 5 * np.array([0.02, 0.1, 0.1]))


class Lottery(ss.Task):
    """Draws a size, a variant and masses at each reset."""

    substeps, episode_length = 4, 8
    action_space = gym.spaces.Box(-1, 1, (3,))

    def build(self, builder):
        builder.add_ground()
        self.box = builder.add_box("box", 0.02, density=500, pose=ss.Pose([0, 0, 0.05]))
        self.thing = builder.add_variants("thing", variants(), pose=ss.Pose([0.1, 0, 0.1]))
        builder.enable(["size", "inertia"], self.box)
        self.drawn = builder.add_field("drawn")

    def reset(self):
        self.drawn.set(self.rng.uniform("factor", 0.5, 2))
        self.box.set_mass(self.box.mass * self.drawn.value)
        self.box.set_size(self.rng.uniform("size", 0.01, 0.05, shape=3))
        self.thing.set_variant(self.rng.integers("variant", 0, 5))

    def act(self, action):
        self.box.set_linear_velocity(action)

    def evaluate(self):
        return ss.Outcome(self.thing.inertia[:, 0, 0])

    def observe(self):
        return torch.cat([self.box.state, self.thing.state, self.box.size], dim=1)


def test_a_thousand_resets_compound_nothing():
    env = make(Lottery, 4, device="cpu", episode_length=1, autoreset_mode="SameStep")
    env.reset(seed=0)
    for _ in range(1000):
        env.step(torch.zeros(4, 3))
    task = env.task
    assert_close(task.box.mass / task.drawn.value / (8 * task.box.size.prod(dim=1)), 500, atol=1e-3)


def test_an_env_with_its_own_shapes_replays_alone(physics):
    count, steps = (4096, 40) if physics["device"] == "cuda" else (9, 12)
    check_the_promise(Lottery, count, steps, alone=(0, 5, count - 1), stagger=True, **physics)


@pytest.mark.parametrize("bad", [0, -0.1, 1e14, math.nan, math.inf])
@pytest.mark.parametrize("what", ["size", "variant"])
def test_a_bad_size_or_variant_changes_nothing(what, bad, device):
    scene, box, thing = shelf(2, {"device": device})
    before = box.mass, box.size, thing.mass, thing.variant
    message = (
        "box.size must be positive, from 0.0001 to|thing.variant must be a whole .* from 0 to 4"
    )
    setter, value = (box.set_size, [1, bad, 1]) if what == "size" else (thing.set_variant, bad or 5)
    with pytest.raises(ValueError, match=message):
        setter(torch.tensor(value, dtype=torch.float32, device=device))
        scene.close()  # a GPU has seen it by now
    assert_same_bits((box.mass, box.size, thing.mass, thing.variant), before)


def test_mistakes_are_named():
    builder = ss.SceneBuilder()
    box = builder.add_box("box", 0.1)
    tray = builder.add_compound("tray", [Box(0.1), Sphere(0.1)])
    thing = builder.add_variants("thing", [Box(0.1), Box(0.2)])
    for other in (tray, thing, "ground"):
        with pytest.raises(ValueError, match="has no size: only an actor that is a single"):
            builder.enable("size", other)
    with pytest.raises(ValueError, match="at least one shape"):
        builder.add_variants("none", [])
    with pytest.raises(
        TypeError, match=r"takes shapes such as ss.shapes.Box\(0.02\), got 'mug.obj'"
    ):
        builder.add_variants("none", ["mug.obj"])
    with pytest.raises(ValueError, match="variant 1 of 'none' is too small"):
        builder.add_variants("none", [Box(0.1), Box(1e-12)])
    builder.build(2, device="cpu")
    assert_close(box.size, 0.1)
    with pytest.raises(ValueError, match=r"call builder.enable\('size', 'box'\)"):
        box.set_size(0.2)
    with pytest.raises(TypeError, match="only an actor from add_variants has"):
        box.set_variant(0)
    with pytest.raises(TypeError, match="only an actor that is a single primitive"):
        thing.set_size(0.2)
