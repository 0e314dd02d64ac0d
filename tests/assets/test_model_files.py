"""Files as people save them, and files that are wrong."""

import re

import numpy as np
import pytest

import simstate as ss
from helpers import MODELS, assert_close
from model_files import (
    GLTF_BUFFER,
    MESHES,
    SIDES,
    URDF,
    VOLUME,
    assert_same_model,
    gltf,
    model_of,
    package,
    write_digger,
    write_files,
)
from simstate.assets.files import MOST_BYTES

MJCF = {
    "scene.xml": '<mujoco>\n<compiler meshdir="meshes"/>\n<include file="parts/a.xml"/></mujoco>',
    "parts/a.xml": "<mujoco>\n<asset>\n"
    + "".join(f'<mesh name="m{i}" file="{name}"/>\n' for i, name in enumerate(MESHES))
    + "</asset>\n<worldbody>\n"
    + "".join(f'<body><joint/><geom type="mesh" mesh="m{i}"/></body>\n' for i in range(len(MESHES)))
    + "</worldbody>\n</mujoco>\n",
    **{f"meshes/{name}": mesh for name, mesh in MESHES.items()},
}


def upper_suffixes(text):
    return re.sub(r"\.(xml|urdf|stl|obj|dae)\b", lambda match: match[0].upper(), text)


def each_text(change):
    def apply(name, content):
        is_text = not name.endswith(("block.stl", "block.ply", "block.glb"))
        return name, change(
            content if isinstance(content, str) else content.decode()
        ) if is_text else content

    return apply


VARIANTS = {
    "bom": each_text(lambda text: "\ufeff" + text),
    "crlf": each_text(lambda text: text.replace("\n", "\r\n")),
    "utf-16": lambda name, x: (name, x.encode("utf-16") if isinstance(x, str) else x),
    "latin-1 in meshes": lambda name, x: (
        name,
        x.replace(b"block\n", b"gr\xf6\xdfe\n").replace(b"missing.mtl", b"gr\xf6\xdfe.mtl")
        if isinstance(x, bytes)
        else x,
    ),
    "upper-case": lambda name, x: (
        upper_suffixes(name),
        upper_suffixes(x) if isinstance(x, str) else x,
    ),
    "upper-case meshes on disk only": lambda name, x: (
        name if isinstance(x, str) else upper_suffixes(name),
        x,
    ),
    "odd folders": lambda name, x: (
        name.replace("meshes", "Meine Maße"),
        x.replace("meshes", "Meine Maße") if isinstance(x, str) else x,
    ),
    "loose comments": lambda name, x: (
        name,
        f"\n<!-- größe -- 2 -->\n{x}".replace('<?xml version="1.0"?>', "").encode("latin-1")
        if isinstance(x, str)
        else x,
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("files", [package(), MJCF], ids=["urdf", "mjcf"])
def test_a_file_saved_another_way_gives_the_same_model(tmp_path, files, variant):
    clean = model_of(write_files(tmp_path / "digger", files))
    changed = dict(VARIANTS[variant](*file) for file in files.items())
    assert changed != files
    assert_same_model(model_of(write_files(tmp_path / "ロボット é (2)" / "digger", changed)), clean)


def test_mjcf_takes_every_mesh_format(tmp_path):
    masses = model_of(write_files(tmp_path, MJCF)).body_mass
    assert_close(masses[masses > 0], [1000 * VOLUME] * len(MESHES))


@pytest.mark.parametrize("name", ["text.ply", "block.glb"])
def test_a_urdf_takes_them_too(tmp_path, name):
    model = model_of(write_digger(tmp_path, URDF.replace("block.stl", name)))
    assert_close(sorted(2 * model.geom_size[1]), SIDES)


def test_a_gltf_file_finds_its_buffer(tmp_path):
    path = write_files(tmp_path, {"a.gltf": gltf(uri="a%20b.bin"), "a b.bin": GLTF_BUFFER})
    builder = ss.SceneBuilder()
    block = builder.add_mesh("block", path)
    builder.build(1, device="cpu")
    assert_close(block.mass, 1000 * VOLUME)


@pytest.mark.parametrize(
    ("name", "declared", "encoding"),
    [
        ("träger", "ISO-8859-1", "latin-1"),
        ("cœur", "windows-1252", "cp1252"),
        ("腕", "Shift_JIS", "shift_jis"),
        ("träger", "UTF-8", "utf-16"),
        ("träger", "utf-16", "utf-8"),
        ("träger", "ISO-8859-1", "utf-8"),
    ],
)
@pytest.mark.parametrize(
    "model",
    [
        '<robot><link name="{}"/></robot>',
        '<mujoco><worldbody><body name="{}"/></worldbody></mujoco>',
    ],
    ids=["urdf", "mjcf"],
)
def test_a_name_is_read_in_the_files_encoding(tmp_path, model, name, declared, encoding):
    text = f'<?xml version="1.0" encoding="{declared}"?>\r\n{model.format(name)}'
    path = write_files(tmp_path, {"model.xml": text.encode(encoding)})
    assert list(ss.SceneBuilder().add_articulation("robot", path).links_map) == [name]


def test_text_may_come_before_a_urdfs_declaration(tmp_path):
    expected = model_of(write_digger(tmp_path))
    assert_same_model(model_of(write_digger(tmp_path, f"done\n<!-- a --->\n{URDF}\0")), expected)


def test_a_urdf_that_is_cut_off_anywhere_is_refused(tmp_path):
    path = write_digger(tmp_path)
    for end in range(0, len(URDF.rstrip()), 29):
        path.write_text(URDF[:end])
        with pytest.raises(ValueError, match="digger.urdf.*its XML is malformed"):
            model_of(path)


@pytest.mark.parametrize("name", MESHES)
def test_add_mesh(tmp_path, name):
    builder, path = ss.SceneBuilder(), write_files(tmp_path, {name: MESHES[name]})
    builder.add_ground()
    plain = builder.add_mesh("plain", path, pose=ss.Pose([0, 0, 0.3]))
    flat = builder.add_mesh("flat", str(path), scale=[4, 2, 0.2], mass=3, pose=ss.Pose([2, 0, 0.1]))
    builder.build(1, device="cpu").step(200)
    assert_close(plain.mass, 1000 * VOLUME)
    assert_close(plain.inertia[0].diag(), 1000 * VOLUME * (SIDES @ SIDES - SIDES**2) / 12)
    assert_close(plain.pose.p, [0, 0, 0.25], atol=1e-3)
    assert_close(flat.pose.p, [2, 0, 0.05], atol=1e-3)
    assert_close(flat.mass, 3)


def test_a_mesh_rests_on_every_engine(tmp_path, physics):
    builder = ss.SceneBuilder()
    builder.add_ground()
    block = builder.add_mesh("block", write_files(tmp_path, MESHES), pose=ss.Pose([0, 0, 0.26]))
    contact = builder.add_contact("contact", block)
    builder.build(2, **physics).step(200)
    assert_close(contact.force / block.mass[:, None], [0, 0, 9.81], atol=0.01)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.stl", b"", "a.stl is not a valid STL mesh"),
        ("a.stl", MESHES["block.stl"][:300], "a.stl is not a valid STL mesh"),
        ("a.obj", b"v 0 0 0\nf 1 2 3\n", "a.obj is not a valid OBJ mesh"),
        ("a.obj", MESHES["block.obj"].replace(b"-0.25", b"nan"), "not finite"),
        ("a.dae", MESHES["block.dae"][:500], "a.dae is not a valid DAE mesh"),
        ("a.stl", (2 * MESHES["text.stl"])[:-40], "a.stl is not a valid STL mesh: it is cut off"),
        ("a.ply", MESHES["text.ply"][:-20], "a.ply is not a valid PLY mesh: it is cut off"),
        ("a.ply", MESHES["block.ply"][:-17], "a.ply is not a valid PLY mesh"),
        ("a.glb", MESHES["block.glb"][:-36], "a.glb is not a valid GLB mesh"),
        ("a.gltf", gltf(uri="gone.bin"), "its buffer 'gone.bin' is missing"),
        ("a.gltf", gltf(extensions={"KHR_draco_mesh_compression": {}}), "it is compressed"),
        ("a.gltf", gltf()[:-1], "a.gltf is not a valid GLTF mesh: Expecting .* line 1"),
        ("a.fbx", b"fbx", "a.fbx is not an STL, OBJ, DAE, GLB, glTF or PLY"),
        ("a.obj", MESHES["block.obj"].replace(b"-0.25", b"0.25"), "'thing' is too small, flat"),
    ],
    ids=range(14),
)
def test_a_bad_mesh_is_named(tmp_path, name, content, cause):
    builder = ss.SceneBuilder()
    with pytest.raises(ValueError, match=cause):
        builder.add_mesh("thing", write_files(tmp_path, {name: content}))
    with pytest.raises(FileNotFoundError, match="no mesh file at .*none.stl"):
        builder.add_mesh("thing", tmp_path / "none.stl")
    assert builder.build(1, device="cpu").num_bodies == 0


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (URDF, "", "malformed"),
        ("</robot>", "", "malformed.*cut off"),
        ('<link name="boom">', "<link name=boom>", "malformed.*line 31"),
        ('<mass value="2"/>', '<mass value="-2"/>', "link 'cab' has a negative mass, -2"),
        ('<mass value="2"/>', '<mass value="2,5"/>', "link 'cab' has mass value='2,5'"),
        ('<child link="cab"/>', '<child link="cap"/>', "joint 'slew' is the unknown link 'cap'"),
        ('<mimic joint="left"', '<mimic joint="lift"', "'right' mimics the unknown joint 'lift'"),
        ('<child link="tool"/>', '<child link="cab"/>', "'cab' is the child of two joints"),
        ('<parent link="base"/>', '<parent link="tool"/>', "form a loop"),
        ('type="continuous"', 'type="screw"', "type.*joint 'slew'"),
        ('xyz="0.5 0 0"', 'xyz="0.5, 0, 0"', "'xyz'.*joint 'tool'"),
        (
            '<link name="tool"/>',
            '<link name="tool"/><link name="tool"/>',
            "link 'tool' is repeated",
        ),
        ("../meshes/block.obj", "../meshes/gone.obj", "gone.obj' of link 'cab' is missing"),
        ('xyz="0.5 0 0"', 'xyz="${reach} 0 0"', "xacro template.*`xacro '"),
        ('<link name="tool"/>', '<xacro:tool name="tool"/>', "xacro template"),
        ('<link name="tool"/>', '</robot><robot><link name="tool"/>', "root's end, line 50"),
        ('<link name="tool"/>', '<link name="tool" name="b"/>', "name= is repeated, line 50"),
        ('<box size="0.1 0.1 0.1"/>', "<box/>", "link 'cab' has a box with no size"),
        ("<robot ", '<!DOCTYPE r [<!ENTITY a "b">]><robot ', "declares an XML entity"),
    ],
    ids=range(19),
)
def test_a_bad_urdf_names_its_file_and_fault(tmp_path, old, new, cause):
    assert old in URDF
    builder = ss.SceneBuilder()
    with pytest.raises((ValueError, FileNotFoundError), match=f"digger.urdf.*{cause}"):
        builder.add_articulation("robot", write_digger(tmp_path, URDF.replace(old, new)))
    builder.add_articulation("robot", write_digger(tmp_path))
    assert builder.build(1, device="cpu").num_bodies == 6


def mjcf(inside):
    return f"<mujoco>{inside}</mujoco>"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (
            {"a.xml": mjcf('<include file="b.xml"/>'), "b.xml": mjcf("<include file='a.xml'/>")},
            "cycle: a.xml includes b.xml includes a.xml",
        ),
        ({"a.xml": mjcf('<asset><model name="m" file="./a.xml"/></asset>')}, "cycle"),
        ({"a.xml": mjcf('<include file="gone.xml"/>')}, "gone.xml"),
        ({"a.xml": mjcf('<asset><mesh file="gone.stl"/></asset>')}, "gone.stl"),
        (
            {
                "a.xml": mjcf(
                    '<worldbody><body name="b"><geom size="1" mass="-1"/></body></worldbody>'
                )
            },
            "body 'b' has a negative mass",
        ),
        ({"a.urdf.xacro": "<robot/>"}, "xacro template"),
        ({"a.stl": MESHES["block.stl"]}, "add_mesh"),
        ({"a.xml": mjcf('<include file="b.xml"/>'), "b.xml": "<mujoco><a>"}, "b.xml.*cut off"),
        ({"a.sdf": "<sdf/>"}, "sdf"),
    ],
    ids=range(9),
)
def test_a_bad_model_file_names_itself_and_its_fault(tmp_path, files, cause):
    with pytest.raises(ValueError, match=f"{next(iter(files))}.*{cause}"):
        model_of(write_files(tmp_path, files))


@pytest.mark.parametrize(
    ("files", "large"),
    [
        (package(), "urdf/digger.urdf"),
        (package(), "meshes/block.dae"),
        (MJCF, "scene.xml"),
        (MJCF, "parts/a.xml"),
        (MJCF, "meshes/block.obj"),
    ],
    ids=range(5),
)
def test_a_file_over_the_size_limit_is_refused(tmp_path, files, large):
    path = write_files(tmp_path / "digger", files)
    with (tmp_path / "digger" / large).open("r+b") as file:
        file.truncate(MOST_BYTES + 1)  # sparse
    with pytest.raises(ValueError, match=f"{large.split('/')[-1]} is too large.*128 MiB"):
        model_of(path)


def test_loading_leaves_nothing_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = model_of(MODELS / "kitchen_sink" / "scene.xml")
    assert np.isfinite(model.body_mass).all() and not list(tmp_path.iterdir())


@pytest.mark.parametrize("own", ["block.stl", "text.stl"])
def test_an_attached_model_keeps_its_own_meshes(tmp_path, own):
    arm = '<body name="arm"><joint/><geom type="mesh" mesh="a"/></body>'
    table = '<body name="table"><geom size="1"/></body>'
    files = {
        "scene.xml": mjcf(
            '<asset><model name="m" file="sub/arm.xml"/></asset>'
            f'<worldbody>{table}<attach model="m" body="arm" prefix="left_"/></worldbody>'
        ),
        "sub/arm.xml": mjcf(f'<asset><mesh file="a.stl"/></asset><worldbody>{arm}</worldbody>'),
        "sub/a.stl": MESHES[own],
        "a.stl": MESHES["text.stl"].replace(b"0.25", b"0.75"),
    }
    assert_close(model_of(write_files(tmp_path, files)).body("robot/left_arm").mass, 1000 * VOLUME)


def test_strippath(tmp_path):
    xml = mjcf(
        '<compiler meshdir="sub" strippath="true"/><asset><mesh name="a" file="x/y/a.stl"/></asset>'
        '<worldbody><body name="b"><geom type="mesh" mesh="a"/></body></worldbody>'
    )
    path = write_files(tmp_path, {"a.xml": xml, "sub/a.stl": MESHES["block.stl"]})
    assert_close(model_of(path).body("robot/b").mass, 1000 * VOLUME)
