"""A model or scene over a limit is refused by name, and one within them builds."""

import mujoco
import pytest

import simstate as ss
from helpers import assert_close
from model_files import write_files
from simstate.assets import limits

BALL = '<body><freejoint/><geom size="0.1"/></body>'


def world(inside, more=""):
    return f"<mujoco>{more}<worldbody>{inside}</worldbody></mujoco>"


def copies(count, inside):
    return f'<replicate count="{count}" offset="1 0 0">{inside}</replicate>'


def chain(count):
    joint = '<joint name="j{1}" type="fixed"><parent link="l{0}"/><child link="l{1}"/></joint>'
    inside = "".join(f'<link name="l{i}"/>{joint.format(i - 1, i)}' for i in range(1, count))
    return f'<robot><link name="l0"/>{inside}</robot>'


ATTACHED = world(
    copies(2000, '<attach model="ball" prefix="a"/>'),
    '<asset><model name="ball" file="b.xml"/></asset>',
)
TOO_LARGE = {
    "replicate": ({"a.xml": world(copies(100_000, "<light/>"))}, "20,000 copies in a <replicate>"),
    "nested": ({"a.xml": world(copies(80, copies(80, "<body/>")))}, "5,000 bodies"),
    "geoms": ({"a.xml": world(copies(9000, '<geom size="1"/>' * 3))}, "20,000 geoms"),
    "sites": ({"a.xml": world(copies(9000, "<site/>" * 3))}, "20,000 sites"),
    "include": (
        {
            "a.xml": world(copies(2000, '<include file="b.xml"/>')),
            "b.xml": f"<mujoco>{BALL}</mujoco>",
        },
        "8,000 degrees of freedom",
    ),
    "attach": ({"a.xml": ATTACHED, "b.xml": world(BALL)}, "8,000 degrees of freedom"),
    "written out": ({"a.xml": world(BALL * 2000)}, "8,000 degrees of freedom"),
    "urdf": ({"a.urdf": chain(5001)}, "5,000 bodies"),
    "chain": ({"a.urdf": chain(501)}, "500 bodies in one chain"),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_a_file_is_refused_before_mujoco_parses_it(tmp_path, monkeypatch, case):
    files, limit = TOO_LARGE[case]
    builder = ss.SceneBuilder()
    monkeypatch.setattr(mujoco.MjSpec, "from_file", None)
    monkeypatch.setattr(mujoco.MjSpec, "from_string", None)
    with pytest.raises(ValueError, match=f"a.(xml|urdf) is too large: it has more than {limit}"):
        builder.add_articulation("a", write_files(tmp_path, files))


def test_only_the_attached_part_of_a_library_counts(tmp_path):
    library = world("".join(BALL.replace("<body", f'<body name="b{i}"') for i in range(40)))
    parts = "".join(f'<attach model="parts" body="b{i}" prefix="p{i}"/>' for i in range(40))
    scene = world(parts, '<asset><model name="parts" file="b.xml"/></asset>')
    path = write_files(tmp_path, {"a.xml": scene, "b.xml": library})
    assert len(ss.SceneBuilder().add_articulation("a", path).actors_map) == 40


def test_a_large_flex_is_refused_before_mujoco_expands_it(tmp_path, monkeypatch):
    path = write_files(tmp_path, {"a.xml": world('<flexcomp name="f" count="60 60 60" dim="3"/>')})
    monkeypatch.setattr(mujoco.MjSpec, "from_file", None)
    with pytest.raises(ValueError, match="deformable bodies are not supported"):
        ss.SceneBuilder().add_articulation("a", path)


def test_a_spec_is_refused_before_mujoco_compiles_it():
    spec = mujoco.MjSpec()
    for _ in range(1400):
        spec.worldbody.add_body().add_freejoint()  # with no mass, so it would not compile
    with pytest.raises(ValueError, match="the MjSpec is too large: .* 8,000 degrees of freedom"):
        ss.SceneBuilder().add_articulation("a", spec)


def test_the_call_that_passes_a_limit_is_refused_and_the_scene_still_builds(monkeypatch):
    monkeypatch.setitem(limits.LIMITS, limits.DOFS, 18)
    builder = ss.SceneBuilder()
    builder.add_articulation("two", mujoco.MjSpec.from_string(world(BALL * 2)))
    builder.add_box("third", 0.1)
    with pytest.raises(ValueError, match="with 'fourth', the scene would have more than 18 deg"):
        builder.add_box("fourth", 0.1)
    builder.add_box("fourth", 0.1, kinematic=True)
    assert builder.build(1, device="cpu").actors["fourth"].kinematic


def test_each_of_many_robots_has_its_own_dynamics():
    builder, robots = ss.SceneBuilder(), []
    for i in range(100):
        slider = (
            f'<body pos="{i} 0 0"><joint type="slide"/><geom size="0.1" mass="{i + 1}"/></body>'
        )
        robots.append(builder.add_articulation(f"r{i}", mujoco.MjSpec.from_string(world(slider))))
    builder.build(1, device="cpu")
    for i, robot in enumerate(robots):
        assert_close(robot.mass_matrix, i + 1)
        assert_close(robot.find_links(None)[-1].jacobian[0, :, 0], [0, 0, 1, 0, 0, 0])
