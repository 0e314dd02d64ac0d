"""The colours and textures of files land where their texture coordinates put them."""

import base64
import io
import json
import warnings

import mujoco
import numpy as np
import pytest
from PIL import Image

import simstate as ss
from helpers import assert_close, compiled
from model_files import CORNERS, FACES, MESHES, assert_same_model, dae, words, write_files

pytestmark = pytest.mark.filterwarnings("error:in pictures")

RED, GREEN, BLUE, YELLOW = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)
GREY = (128, 128, 128)
QUADRANTS = np.array([[RED, GREEN], [BLUE, YELLOW]], np.uint8)  # as seen along y, with z up
UV = 0.5 + 0.4 * np.sign(CORNERS[:, [0, 2]])  # v points up
MTL = "newmtl a\nKd 0.2 0.2 0.2\nmap_Kd skin.png\n"


def image(pixels=QUADRANTS, form="PNG", mode="RGB", scale=16):
    file = io.BytesIO()
    large = Image.fromarray(pixels.repeat(scale, 0).repeat(scale, 1))
    (large if large.mode != "RGB" else large.convert(mode)).save(file, form, quality=100)
    return file.getvalue()


def obj(materials="a" * 12, uv=UV, library="block.mtl"):
    lines = [f"mtllib {library}", *(f"v {words(x)}" for x in CORNERS)]
    lines += [f"vt {words(x)}" for x in uv]
    for material, face in zip(materials, np.add(FACES, 1), strict=True):
        lines += [f"usemtl {material}", "f " + " ".join(f"{i}/{i}" for i in face)]
    return "\n".join([*lines, ""])


def painted_dae(diffuse='<texture texture="sampler" texcoord="UV"/>'):
    libraries = f"""<library_images><image id="i"><init_from>skin.png</init_from></image>
</library_images><library_effects><effect id="e"><profile_COMMON>
<newparam sid="surface"><surface type="2D"><init_from>i</init_from></surface></newparam>
<newparam sid="sampler"><sampler2D><source>surface</source></sampler2D></newparam>
<technique sid="t"><phong><diffuse>{diffuse}</diffuse></phong></technique></profile_COMMON></effect>
</library_effects><library_materials><material id="missing"><instance_effect url="#e"/></material>
</library_materials>"""
    source = f"""<source id="uv"><float_array id="b" count="16">{words(UV)}</float_array>
<technique_common><accessor source="#b" count="8" stride="2"><param name="S" type="float"/>
<param name="T" type="float"/></accessor></technique_common></source>"""
    text = dae().decode().replace("<library_geometries>", libraries + "<library_geometries>")
    text = text.replace("<vertices", source + "<vertices")
    return text.replace("<p>", '<input semantic="TEXCOORD" source="#uv" offset="0"/><p>')


def painted_gltf(picture=None, factor=(1, 1, 1, 1), mirror=1, colors=None):
    def inline(content):
        return f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"

    document = json.loads(MESHES["block.gltf"])
    values = ([0, 1] + UV * [1, -1] if colors is None else colors)[np.ravel(FACES)].astype("<f4")
    document["buffers"].append({"byteLength": values.nbytes, "uri": inline(values.tobytes())})
    document["bufferViews"].append({"buffer": 1, "byteLength": values.nbytes})
    accessor = {"bufferView": 1, "componentType": 5126, "count": 36}
    document["accessors"].append(accessor | {"type": f"VEC{values.shape[1]}"})
    primitive = document["meshes"][0]["primitives"][0]
    primitive["attributes"]["TEXCOORD_0" if colors is None else "COLOR_0"] = 1
    primitive["material"] = 0
    material = {"baseColorFactor": factor}
    if colors is None:
        material["baseColorTexture"] = {"index": 0}
        document |= {"textures": [{"source": 0}], "images": [{"uri": inline(picture or image())}]}
    document["materials"] = [{"pbrMetallicRoughness": material}]
    document["nodes"][0]["scale"][0] *= mirror
    return json.dumps(document)


def ply(kind, names, values):
    lines = ["ply", "format ascii 1.0", "element vertex 8"]
    lines += ["comment TextureFile skin.png"] if kind == "float" else []
    lines += [*(f"property float {x}" for x in "xyz"), *(f"property {kind} {x}" for x in names)]
    lines += ["element face 12", "property list uchar int vertex_indices", "end_header"]
    lines += [f"{words(p)} {words(x)}" for p, x in zip(CORNERS, values, strict=True)]
    return "\n".join([*lines, *(f"3 {words(x)}" for x in FACES), ""])


def glb(text):
    chunk = text.encode().ljust(-(-len(text) // 4) * 4)
    sizes = np.array([2, 20 + len(chunk), len(chunk)], "<u4").tobytes()
    return b"glTF" + sizes + b"JSON" + chunk


TEXTURED = {
    "obj": {"block.obj": obj(), "block.mtl": MTL, "skin.png": image()},
    "dae": {"block.dae": painted_dae(), "skin.png": image()},
    "ply": {"block.ply": ply("float", "st", UV), "skin.png": image()},
    "gltf": {"block.gltf": painted_gltf()},
    "glb": {"block.glb": glb(painted_gltf())},
}


def urdf(*visuals, top=""):
    listed = "".join(f"<visual>{x}</visual>" for x in visuals)
    solid = '<collision><geometry><sphere radius="0.01"/></geometry></collision>'
    inertial = '<inertial><mass value="1"/><inertia ixx="1" iyy="1" izz="1"/></inertial>'
    return f'<robot name="r">{top}<link name="a">{listed}{solid}{inertial}</link></robot>'


def mesh(name, scale="1 1 1"):
    return f'<geometry><mesh filename="{name}" scale="{scale}"/></geometry>'


def mjcf(name, assets="", geom=""):
    body = f'<body><joint/><geom type="mesh" mesh="m" {geom}/></body>'
    assets = f'<asset><mesh name="m" file="{name}"/>{assets}</asset>'
    return f'<mujoco><compiler texturedir="art"/>{assets}<worldbody>{body}</worldbody></mujoco>'


def builder_of(path, **options):
    builder = ss.SceneBuilder()
    if path.suffix in (".urdf", ".xml"):
        builder.add_articulation("thing", path, **options)
    else:
        builder.add_mesh("thing", path, **options)
    return builder


def drawn(builder):
    spec = mujoco.MjSpec()
    for part in (*builder.blueprint.robots.values(), *builder.blueprint.actors.values()):
        part.add_drawn_to(spec)
    return spec.compile()


def surface(model, geom=0):
    """Three points in each triangle of a geom, in its body's frame, and their colours."""
    geom = model.geom(geom)
    mesh = model.mesh(geom.dataid[0])
    faces = slice(mesh.faceadr[0], mesh.faceadr[0] + mesh.facenum[0])
    weights = np.array([[0.7, 0.2, 0.1], [0.1, 0.7, 0.2], [0.2, 0.1, 0.7]])
    corners = model.mesh_vert[mesh.vertadr[0] + model.mesh_face[faces]]
    assert np.linalg.det(corners).min() > 0  # they face outwards
    axes = np.zeros((3, 3))
    mujoco.mju_quat2Mat(axes.reshape(9), geom.quat)
    points = (weights @ corners).reshape(-1, 3) @ axes.T + geom.pos
    texture = model.mat_texid[geom.matid[0], 1] if geom.matid[0] >= 0 else -1
    if texture < 0:
        return points, np.tile(255 * geom.rgba[:3], (len(points), 1))
    assert model.tex_type[texture] == mujoco.mjtTexture.mjTEXTURE_2D
    pixels = mujoco.mj_loadTexture(model, texture)[0]
    uv = model.mesh_texcoord[model.mesh_texcoordadr[mesh.id] + model.mesh_facetexcoord[faces]]
    columns, rows = ((weights @ uv).reshape(-1, 2) % 1 * pixels.shape[1::-1]).astype(int).T
    tint = model.mat_rgba[geom.matid[0]] if (geom.rgba == [0.5, 0.5, 0.5, 1]).all() else geom.rgba
    return points, pixels[rows, columns] * tint[:3]


def quadrant(points, pixels=QUADRANTS):
    return pixels[(points[:, 2] < 0).astype(int), (points[:, 0] > 0).astype(int)]


def assert_quadrants(model, geom=0, pixels=QUADRANTS):
    points, colours = surface(model, geom)
    assert_close(colours, quadrant(points, pixels), atol=3)


def assert_plain(model, colour, geom=0):
    assert np.abs(surface(model, geom)[1] - colour).max() <= 1


@pytest.mark.parametrize("kind", TEXTURED)
@pytest.mark.parametrize("holder", ["actor", "urdf"])
def test_a_mesh_has_its_own_texture(tmp_path, kind, holder):
    path = write_files(tmp_path, TEXTURED[kind])
    if holder == "urdf":
        white = '<material name=""><color rgba="1 1 1 1"/></material>'
        path = write_files(tmp_path, {"a.urdf": urdf(mesh(path.name) + white)})
    assert_quadrants(drawn(builder_of(path)))


def test_a_picture_shows_a_texture_the_right_way_up(tmp_path):
    files = {"a.urdf": urdf(mesh("block.glb", "4 1 1")), **TEXTURED["glb"]}
    builder = builder_of(write_files(tmp_path, files))
    builder.set_camera([0, -1.125, 0], fov=28)  # its front fills the picture
    picture = builder.build(1, engine="mujoco").render(size=(16, 16))
    assert np.array_equal(picture[4::8, 4::8] > 60, QUADRANTS > 0)


@pytest.mark.parametrize(
    "files",
    [
        {"block.mtl": ("\ufeff" + MTL).replace("\n", "\r\n")},
        {"block.mtl": MTL.encode("utf-16")},
        {"block.mtl": MTL.replace("skin.png", "SKIN.PNG")},
        {"block.mtl": MTL.replace("skin.png", r"C:\Users\me\skin.png")},
        {"block.mtl": MTL.replace("skin", "-bm 0.5 -s 1 1 1 -clamp off skin")},
        {
            "block.mtl": MTL.replace("skin", r"art\my maß"),
            "art/my maß.png": image(),
            "skin.png": "",
        },
        {
            "block.obj": obj(library="a/b.mtl"),
            "a/b.mtl": MTL,
            "a/skin.png": image(),
            "skin.png": "",
        },
        {"block.mtl": MTL.replace("png", "jpg"), "skin.jpg": image(form="JPEG", scale=32)},
        {"skin.png": image(mode="P")},
        {"skin.png": image(mode="RGBA")},
    ],
    ids=range(10),
)
def test_a_texture_saved_another_way_looks_the_same(tmp_path, files):
    assert_quadrants(drawn(builder_of(write_files(tmp_path, TEXTURED["obj"] | files))))


def test_a_large_texture_of_16_bits_is_shrunk(tmp_path):
    shades = np.array([[0, 80], [160, 240]], np.uint16)
    files = TEXTURED["obj"] | {"skin.png": image(shades << 8, scale=600)}
    model = drawn(builder_of(write_files(tmp_path, files)))
    assert model.tex_width.tolist() == [1024]
    assert_quadrants(model, pixels=np.dstack([shades] * 3))


def test_a_mesh_of_many_materials_is_one_geom_with_them_all(tmp_path):
    library = f"{MTL}newmtl b\nmap_Kd other.png\nnewmtl c\nKd 1 0 1 # pink\nnewmtl d\nKd 0 1 1\n"
    other = QUADRANTS[::-1] // 2
    files = {
        "block.obj": obj("ccddaabbaaee", UV + np.array([3, -2]) + (UV > 0.5)),  # they repeat
        "block.mtl": library,
        "skin.png": image(),
        "other.png": image(other, scale=50),
    }
    path = write_files(tmp_path, files | {"a.urdf": urdf(mesh("block.obj"))}).with_name("a.urdf")
    model = drawn(builder_of(path))
    assert (model.ngeom, model.nmesh) == (2, 1)  # with the sphere that collides
    points, colours = surface(model)
    unit = points / CORNERS.max(0)
    at = (1 + 0.9 * unit) % 1 - 0.5  # in the texture, from its middle
    sides = [(255, 0, 255), (0, 255, 255), quadrant(at), quadrant(at, other), quadrant(at), GREY]
    faces = np.stack([-unit, unit], axis=-1).reshape(-1, 6).argmax(axis=1)
    expected = np.choose(faces[:, None], [np.broadcast_to(x, colours.shape) for x in sides])
    assert_close(colours, expected, atol=1)


def test_one_colour_needs_no_texture(tmp_path):
    path = write_files(tmp_path, {"block.dae": painted_dae("<color>0 0 1 1</color>")})
    model = drawn(builder_of(path))
    assert model.ntex == 0
    assert_plain(model, BLUE)


def test_a_gltf_tints_its_texture(tmp_path):
    path = write_files(tmp_path, {"block.gltf": painted_gltf(factor=[1, 0.2, 0, 1])})
    assert_quadrants(drawn(builder_of(path)), pixels=QUADRANTS * [1, 0.2, 0])


@pytest.mark.parametrize("name", ["block.obj", "block.ply", "block.gltf"])
def test_a_triangle_has_the_mean_of_its_vertex_colours(tmp_path, name):
    colours = (CORNERS > 0).astype(int)
    rows = zip(map(words, CORNERS), colours, strict=True)
    files = {
        "block.obj": "".join(f"v {p} {words(1.0 * x)}\n" for p, x in rows)
        + "".join(f"f {words(x)}\n" for x in np.add(FACES, 1)),
        "block.ply": ply("uchar", ["red", "green", "blue"], 255 * colours),
        "block.gltf": painted_gltf(colors=colours),
    }
    points, shown = surface(drawn(builder_of(write_files(tmp_path, {name: files[name]}))))
    centres = points.reshape(-1, 3, 3).mean(axis=1).repeat(3, axis=0)
    assert_close(shown, 255 * (0.5 + centres / np.ptp(CORNERS, axis=0)), atol=1)


def test_a_mirrored_mesh_has_a_mirrored_texture(tmp_path):
    files = {"a.urdf": urdf(mesh("a.gltf", "-1 1 1"), mesh("b.gltf"), mesh("a.gltf"))}
    files |= {"a.gltf": painted_gltf(), "b.gltf": painted_gltf(mirror=-1)}
    model = drawn(builder_of(write_files(tmp_path, files)))
    for geom, pixels in enumerate([QUADRANTS[:, ::-1], QUADRANTS[:, ::-1], QUADRANTS]):
        assert_quadrants(model, geom, pixels)
    assert model.ntex == 1


def test_a_color_replaces_the_files_and_variants_keep_one_geom_each(tmp_path):
    path = write_files(tmp_path, TEXTURED["obj"])
    builder = builder_of(path, color=(0, 0, 1))
    shapes = [ss.shapes.Mesh(path), ss.shapes.Mesh(path, color=(1, 0, 0)), ss.shapes.Mesh(path)]
    builder.add_variants("variants", shapes)
    model = drawn(builder)
    assert (model.ngeom, model.nmesh, model.ntex) == (4, 2, 1)
    assert_plain(model, BLUE)
    assert_quadrants(model, 1)
    assert_plain(model, RED, 2)
    assert_quadrants(model, 3)


def test_the_materials_of_a_urdf(tmp_path):
    texture = '<color rgba="1 0 0 1"/><texture filename="package://arm/art/a.jpg"/>'
    top = f'<material name="skin">{texture}</material>'
    top += '<material name="green"><color rgba="0 1 0 1"/><texture/></material>'
    visuals = [
        mesh("block.obj") + '<material name="skin"/>',
        mesh("bare.obj") + f"<material name='inline'>{texture}</material>",
        mesh("bare.obj") + '<material name="green"/>',
        mesh("bare.obj") + '<material name="unknown"/>',
        mesh("block.obj"),
        '<geometry><box size="1 1 1"/></geometry><material name="skin"/>',
    ]
    other = QUADRANTS[::-1]
    files = {"a.urdf": urdf(*visuals, top=top), "art/a.jpg": image(other, "JPEG", scale=32)}
    files |= TEXTURED["obj"] | {"bare.obj": obj().partition("\n")[2]}
    model = drawn(builder_of(write_files(tmp_path / "arm", files)))
    assert_quadrants(model, 0, other)
    assert_quadrants(model, 1, other)
    assert_plain(model, GREEN, 2)
    assert_plain(model, GREY, 3)
    assert_quadrants(model, 4)
    assert model.geom_matid[5] == model.geom_matid[0]


@pytest.mark.parametrize(
    ("name", "texture", "layer"),
    [
        ("block.obj", 'type="2d" file="t.png"', "rgb"),
        ("block.obj", 'file="t.png" mark="cross"', "rgba"),
        ("block.dae", 'type="2d" file="t.jpg"', "rgb"),
        ("block.glb", 'type="2d" name="t" file="flipped.png" vflip="true"', "rgb"),
    ],
)
def test_an_mjcf_texture_replaces_the_meshs_own(tmp_path, name, texture, layer):
    assets = f'<texture {texture}/><texture name="sky" type="skybox" file="t.png"/>'
    assets += f'<material name="a"><layer role="{layer}" texture="t"/></material>'
    other = QUADRANTS[:, ::-1]
    files = {"a.xml": mjcf(name, assets, 'material="a"'), "art/t.png": image(other)}
    files |= {"art/t.jpg": image(other, "JPEG", scale=32), "art/flipped.png": image(other[::-1])}
    path = write_files(tmp_path, files | TEXTURED[name[-3:]])
    assert_quadrants(drawn(builder_of(path)), pixels=other)


def test_an_mjcf_geom_has_its_meshs_looks_unless_it_has_a_colour(tmp_path):
    files = {"a.xml": mjcf("block.glb"), "b.xml": mjcf("block.glb", geom='rgba="1 0 0 1"')}
    path = write_files(tmp_path, files | TEXTURED["glb"])
    assert_quadrants(drawn(builder_of(path)))
    assert_plain(drawn(builder_of(path.with_name("b.xml"))), RED)


def test_an_attached_mjcf_model_keeps_its_own_texture(tmp_path):
    assets = '<texture type="2d" file="t.png"/><material name="a" texture="t"/>'
    files = {
        "a.xml": '<mujoco><asset><model name="b" file="b/b.xml"/></asset><worldbody>'
        '<attach model="b" body="c" prefix="b_"/></worldbody></mujoco>',
        "b/b.xml": mjcf("block.obj", assets, 'material="a"').replace("<body>", '<body name="c">'),
        "b/block.obj": obj(),
        "b/art/t.png": image(),
        "art/t.png": image(QUADRANTS[::-1]),
    }
    assert_quadrants(drawn(builder_of(write_files(tmp_path, files))))


SKIN = '<material name="a"><color rgba="1 0 0 1"/><texture filename="skin.png"/></material>'
SKINNED = {"a.urdf": urdf(mesh("block.stl") + SKIN), "block.stl": MESHES["block.stl"]}
IN_MJCF = mjcf("a.obj", '<texture file="t.png"/><material name="a" texture="t"/>', 'material="a"')


@pytest.mark.parametrize(
    ("files", "cause", "colour"),
    [
        ({"a.obj": obj()}, "'block.mtl' of .*a.obj is missing", GREY),
        ({"a.obj": obj(), "block.mtl": MTL}, "'skin.png' of .*a.obj is missing", 51),
        (TEXTURED["obj"] | {"skin.png": "version 1"}, "skin.png is not an image", 51),
        (TEXTURED["obj"] | {"skin.png": image()[:60]}, "block.obj cannot be read: .*trunc", GREY),
        ({"a.glb": glb(painted_gltf(b"words"))}, "inside .*a.glb is not an image", 255),
        ({"a.dae": dae()}, "a.dae has a broken material: Material #missing not found", GREY),
        (
            {"a.obj": b"usemtl a\n" + MESHES["block.obj"], "missing.mtl": MTL, "skin.png": image()},
            "a.obj has a texture but no texture coordinates",
            GREY,
        ),
        (SKINNED | {"skin.png": ""}, "skin.png is not an image", RED),
        ({"a.xml": IN_MJCF, "a.obj": obj(), "art/t.png": ""}, "t.png is not an image", None),
    ],
    ids=range(9),
)
def test_what_is_broken_is_left_out_of_pictures_with_its_cause(tmp_path, files, cause, colour):
    with warnings.catch_warnings(action="error"):
        builder = builder_of(write_files(tmp_path, files))
    with pytest.warns(match=f"in pictures of 'thing', .*{cause}"):
        model = drawn(builder)
    if colour is None:
        assert (model.tex_data == 255).all()
    else:
        assert_plain(model, colour)


def test_a_urdf_whose_texture_is_missing_loads(tmp_path):
    with pytest.warns(match="a texture was left out: .*'skin.png' of link 'a' is missing"):
        builder = builder_of(write_files(tmp_path, SKINNED))
    assert_plain(drawn(builder), RED)


@pytest.mark.parametrize("cause", ["No such file", "has changed since it was loaded"])
def test_a_mesh_whose_file_is_gone_or_changed_keeps_its_shape(tmp_path, cause):
    path = write_files(tmp_path, TEXTURED["obj"])
    builder = builder_of(path)
    path.unlink()
    if "changed" in cause:
        path.write_text(obj() + "f 1/1 2/2 3/3\n")
    with pytest.warns(match=cause):
        model = drawn(builder)
    assert model.nmeshface == 12


def test_physics_decodes_nothing_and_is_that_of_a_bare_mesh(tmp_path, monkeypatch):
    def scene(folder, files, material):
        files = {"a.urdf": urdf(mesh("block.gltf") + material), "skin.png": image(), **files}
        builder = builder_of(write_files(tmp_path / folder, files))
        builder.add_mesh("actor", tmp_path / folder / "block.gltf")
        return builder

    opened = []
    monkeypatch.setattr(Image, "open", lambda *x, old=Image.open: opened.append(x) or old(*x))
    painted = scene("a", TEXTURED["gltf"], SKIN)
    red = '<material name="a"><color rgba="1 0 0 1"/></material>'
    bare = compiled(scene("b", {"block.gltf": MESHES["block.gltf"]}, red))
    assert_same_model(compiled(painted), bare)
    assert not opened
    assert drawn(painted).ntex == 1 and opened
    assert_same_model(compiled(painted), bare)
