"""What is not convex keeps its hollows."""

import shutil
import sys

import numpy as np
import pytest
import trimesh

import simstate as ss
from helpers import assert_close

PROFILE = [[0, 0], [0.04, 0], [0.04, 0.08], [0.033, 0.08], [0.033, 0.01], [0, 0.01]]


@pytest.fixture(scope="module")
def mug(tmp_path_factory):
    """A mug's file, and a cache that holds its parts."""
    folder = tmp_path_factory.mktemp("mug")
    trimesh.creation.revolve(np.array(PROFILE), sections=6).export(folder / "mug.obj")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("platformdirs.user_cache_path", lambda name: folder / "cache")
        ss.shapes.Mesh(folder / "mug.obj", decompose=True)
        yield folder / "mug.obj"


def drop_into(add, physics, num_envs=1):
    builder = ss.SceneBuilder()
    builder.add_ground()
    vessel = add(builder)
    ball = builder.add_sphere("ball", 0.012, pose=ss.Pose([0.005, 0, 0.15]))
    return builder.build(num_envs, **physics), vessel, ball


def assert_inside(ball, vessel):
    offset = (vessel.pose.inv() * ball.pose).p[-1]
    assert offset[:2].norm() < 0.03 and 0.018 < offset[2] < 0.03


def test_a_ball_stays_in_a_mug_and_not_in_its_hull(mug, physics):
    shapes = [ss.shapes.Mesh(mug), ss.shapes.Mesh(mug, decompose=True)]
    scene, vessel, ball = drop_into(lambda x: x.add_variants("mug", shapes), physics, 2)
    vessel.set_variant([0, 1])
    scene.step(100)
    assert_close(ball.pose.p[0, 2], 0.092, atol=0.002)
    ball.set_linear_velocity([0.3, 0, 0])
    scene.step(200)
    assert_inside(ball, vessel)
    assert float(vessel.mass[1]) == pytest.approx(1000 * trimesh.load_mesh(mug).volume, rel=0.3)


def test_a_ball_stays_in_a_tray(physics):
    sides = [([0.003, 0.03, 0.02], [0.03, 0]), ([0.03, 0.003, 0.02], [0, 0.03])]
    shapes = [ss.shapes.Box([0.03, 0.03, 0.005], pose=ss.Pose([0, 0, 0.005]))]
    for size, (x, y) in sides:
        shapes += [ss.shapes.Box(size, pose=ss.Pose([k * x, k * y, 0.03])) for k in (-1, 1)]
    scene, tray, ball = drop_into(lambda x: x.add_compound("tray", shapes, mass=0.2), physics)
    scene.step(100)
    ball.set_linear_velocity([0.3, 0.2, 0])
    scene.step(200)
    assert_inside(ball, tray)
    assert_close(tray.mass, 0.2)


def test_parts_are_cached_by_content_and_a_damaged_cache_is_made_anew(mug, monkeypatch, tmp_path):
    import coacd

    calls = []
    cube = trimesh.creation.box([0.1] * 3)
    monkeypatch.setattr(
        coacd, "run_coacd", lambda *_, **__: calls.append(1) or [(cube.vertices, cube.faces)]
    )
    copy = shutil.copy(mug, tmp_path / "cup.obj")
    scene, vessel, ball = drop_into(
        lambda x: x.add_mesh("mug", copy, decompose=True), {"device": "cpu"}
    )
    scene.step(100)
    assert_inside(ball, vessel)
    assert not calls

    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    for expected in (1, 1):
        ss.shapes.Mesh(copy, decompose=True)
        assert len(calls) == expected
    (cached,) = (tmp_path / "cache").rglob("*.safetensors")
    cached.write_bytes(cached.read_bytes()[:-9])
    ss.shapes.Mesh(copy, decompose=True)
    cube.export(copy)  # the same path, with another mesh
    ss.shapes.Mesh(copy, decompose=True)
    assert len(calls) == 3

    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: mug)  # not a folder
    with pytest.warns(UserWarning, match="are not cached"):
        assert len(ss.shapes.Mesh(copy, decompose=True).pieces) == 1


def test_a_flat_mesh_and_a_missing_extra_are_named(mug, monkeypatch, tmp_path):
    square = trimesh.Trimesh([[0, 0, 0], [1, 0, 1], [0, 1, 0], [1, 1, 1]], [[0, 1, 2], [1, 3, 2]])
    square.export(tmp_path / "flat.stl")
    with pytest.raises(ValueError, match="flat.stl is flat"):
        ss.shapes.Mesh(tmp_path / "flat.stl", decompose=True)
    monkeypatch.setitem(sys.modules, "coacd", None)
    with pytest.raises(ImportError, match=r"pip install 'simstate\[decompose\]'"):
        ss.SceneBuilder().add_mesh("mug", mug, decompose=True)
