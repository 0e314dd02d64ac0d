"""Which file a URDF's mesh path stands for."""

import pytest

from helpers import assert_close
from model_files import CORNERS, MESHES, QUADS, SIDES, model_of, words, write_files

pytestmark = pytest.mark.filterwarnings("error")
PATH = "package://arm/meshes/link.obj"


def urdf(name):
    inertial = '<inertial><mass value="1"/><inertia ixx="1" iyy="1" izz="1"/></inertial>'
    shape = f'<collision><geometry><mesh filename="{name}"/></geometry></collision>'
    return f'<robot><link name="a">{inertial}{shape}</link></robot>'


def package(folder, name, scale):
    """Its block is `scale` times the usual one. It may lack the block, or a package.xml."""
    lines = [f"v {words(corner * (scale or 1))}" for corner in CORNERS]
    lines += [f"f {words([i + 1 for i in quad])}" for quad in QUADS]
    manifest = f"<!-- a -- b --><package><name>\n{name} </name></package>"
    return {
        **({f"{folder}/meshes/link.obj": "\n".join(lines)} if scale else {}),
        **({f"{folder}/package.xml": manifest} if name else {}),
    }


def load(root, packages, dirs=(), name=PATH):
    files = {"src/home/urdf/r.urdf": urdf(name)}
    for each in packages:
        files |= package(*each)
    return model_of(write_files(root, files), package_dirs=[root / each for each in dirs])


TOOL = ("src/home", "tool", 1)


@pytest.mark.parametrize(
    ("packages", "dirs"),
    [
        ([TOOL, ("far/arm-main", "arm", 2)], ["far"]),
        ([TOOL, ("far/arm-main", "arm", 2)], ["src/home", "far/arm-main"]),
        ([TOOL, ("far/arm", None, 2)], ["far"]),
        ([TOOL, ("far/renamed", None, 2)], ["far/renamed"]),
        ([("src/home", None, 1), ("src/arm-main", "arm", 2)], []),
        ([("src/home", "arm", 2), ("src/backup", "arm", 1)], []),
        ([("src/home", "arm", 1), ("far/arm", "arm", 2)], ["far"]),
        ([("far/arm", "other", 1), ("far/arm-main", "arm", 2)], ["far"]),
        ([("far/arm", "arm", 2), ("far/copy", "arm", 2)], ["far"]),
    ],
    ids=range(9),
)
def test_a_package_is_found_by_its_folders_name_or_its_manifest(tmp_path, packages, dirs):
    assert_close(sorted(load(tmp_path, packages, dirs).geom_size[0]), SIDES)


def test_a_file_may_call_its_own_package_by_its_folders_name(tmp_path):
    model = load(tmp_path, [("src/home", "tool", 2)], name="package://home/meshes/link.obj")
    assert_close(sorted(model.geom_size[0]), SIDES)


def test_a_meshdir_in_another_package_does_not_stand_in(tmp_path):
    compiler = '<mujoco><compiler meshdir="../meshes"/></mujoco></robot>'
    files = {"tool/urdf/r.urdf": urdf(PATH).replace("</robot>", compiler)}
    with pytest.raises(FileNotFoundError, match="pass package_dirs= .*names 'tool'"):
        model_of(write_files(tmp_path, files | package("tool", "tool", 1)))


def test_a_folder_that_is_taken_for_the_package_is_named(tmp_path):
    with pytest.warns(UserWarning, match="taken for a package.*home for ho$"):
        load(tmp_path / "a", [("src/home", None, 2)], name="package://ho/meshes/link.obj")
    with pytest.warns(UserWarning, match="taken for a package.*home for arm$"):
        assert_close(sorted(load(tmp_path, [("src/home", None, 2)]).geom_size[0]), SIDES)


@pytest.mark.parametrize(
    ("packages", "dirs", "name", "cause"),
    [
        ([TOOL, ("far/arm", "arm", 2)], [], PATH, "missing; pass package_dirs= .*'arm'"),
        ([TOOL, ("far/arm", "leg", 2)], ["far"], PATH, "far/arm has such a file, .* names .leg"),
        ([TOOL], ["src/home"], PATH, "home has such a file, but its package.xml names .tool"),
        ([("src/home", None, 1), ("src/x", "arm", 0)], [], PATH, "src/x, which has no meshes/"),
        ([("src/a", "arm", 1), ("src/b", "arm", 2)], [], PATH, "could be .*src/a/.* or .*src/b/"),
        ([("a/arm", None, 1), ("b/x", "arm", 2)], ["a", "b"], PATH, "could be .*a/arm.* or .*b/x"),
        ([TOOL, ("far", "arm", 2)], ["far"], "meshes/link.obj", "could be .*far.* or .*home"),
        ([("src/Arm", None, 1)], [], PATH, "src/Arm/meshes/link.obj, whose letter case"),
        ([TOOL], [], "../Meshes/link.obj", "home/meshes/link.obj, whose letter case"),
        ([TOOL], ["SRC"], PATH, "not a folder; there is .*src, whose letter case"),
    ],
    ids=range(10),
)
def test_a_mesh_that_is_missing_or_ambiguous_is_refused(tmp_path, packages, dirs, name, cause):
    with pytest.raises((FileNotFoundError, ValueError), match=cause):
        load(tmp_path, packages, dirs, name)


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("my größe", "file://{root}/my%20gr%C3%B6%C3%9Fe/meshes/link.obj"),
        ("my arm", "file://localhost{root}/my%20arm/meshes/link.obj"),
        ("my%20arm", "file://{root}/my%20arm/meshes/link.obj"),
        ("arm/a b", "package://arm/a%20b/meshes/link.obj"),
        ("arm", "package:///arm/meshes/link.obj"),
    ],
    ids=range(5),
)
def test_a_uri_may_be_escaped(tmp_path, folder, name):
    model = load(tmp_path, [(folder, None, 2)], name=name.format(root=tmp_path))
    assert_close(sorted(model.geom_size[0]), SIDES)


@pytest.mark.parametrize(
    "inside",
    [
        '<asset><mesh file="Parts/a.stl"/></asset>',
        '<asset><texture name="t" file="Parts/a.stl"/></asset>',
        '<include file="Parts/a.stl"/>',
    ],
    ids=range(3),
)
def test_mjcf_names_a_folder_whose_case_differs(tmp_path, inside):
    files = {"a.xml": f"<mujoco>{inside}</mujoco>", "parts/a.stl": MESHES["block.stl"]}
    with pytest.raises(ValueError, match="there is .*/parts/a.stl, whose letter case differs"):
        model_of(write_files(tmp_path, files))
