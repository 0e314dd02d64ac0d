"""Writes meshes of one block in each format, and a ROS package around the test URDF."""

import base64
import itertools
import json
import re
import struct

import mujoco
import numpy as np

import simstate as ss
from helpers import MODELS, compiled

SIDES = np.array([0.125, 0.25, 0.5])
VOLUME = SIDES.prod()
CORNERS = (np.array(list(itertools.product((0, 1), repeat=3))) - 0.5) * SIDES
QUADS = [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]
FACES = [face for a, b, c, d in QUADS for face in ((a, b, c), (a, c, d))]
URDF = (MODELS / "digger.urdf").read_text()


def words(values):
    return " ".join(map(str, np.ravel(values).tolist()))


def binary_stl():
    """Its header starts as a text file's would."""
    faces = (struct.pack("<12fH", 0, 0, 0, *CORNERS[list(face)].ravel(), 0) for face in FACES)
    return b"solid block".ljust(80) + struct.pack("<I", len(FACES)) + b"".join(faces)


def text_stl():
    loops = ("".join(f"vertex {words(CORNERS[i])}\n" for i in face) for face in FACES)
    facets = "".join(f"facet normal 0 0 0\nouter loop\n{x}endloop\nendfacet\n" for x in loops)
    return f"solid block\n{facets}endsolid block\n".encode()


def obj():
    lines = [f"v {words(corner)}" for corner in CORNERS]
    lines += ["mtllib missing.mtl", *(f"f {words(np.add(quad, 1))}" for quad in QUADS)]
    return "\n".join([*lines, ""]).encode()


def dae():
    """In quarter metres, off centre but moved back by its node, and with a broken material."""
    return f"""<?xml version="1.0" encoding="utf-8"?>
<COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema" version="1.4.1">
<asset><unit name="quarter" meter="0.25"/><up_axis>Y_UP</up_axis></asset>
<library_geometries><geometry id="g"><mesh>
<source id="p"><float_array id="a" count="24">{words(4 * CORNERS + [1, 0, 0])}</float_array>
<technique_common><accessor source="#a" count="8" stride="3"><param name="X" type="float"/>
<param name="Y" type="float"/><param name="Z" type="float"/></accessor></technique_common></source>
<vertices id="v"><input semantic="POSITION" source="#p"/></vertices>
<triangles count="12" material="m"><input semantic="VERTEX" source="#v" offset="0"/>
<p>{words(FACES)}</p></triangles></mesh></geometry></library_geometries>
<library_visual_scenes><visual_scene id="s"><node id="n"><translate>-1 0 0</translate>
<instance_geometry url="#g"><bind_material><technique_common>
<instance_material symbol="m" target="#missing"/></technique_common></bind_material>
</instance_geometry></node></visual_scene></library_visual_scenes>
<scene><instance_visual_scene url="#s"/></scene></COLLADA>""".encode()


def ply(form):
    header = f"ply\nformat {form} 1.0\nelement vertex 8\n"
    header += "".join(f"property float {axis}\n" for axis in "xyz")
    header += "element face 6\nproperty list uchar int vertex_indices\nend_header\n"
    if form == "ascii":
        rows = [*map(words, CORNERS), *(f"4 {words(quad)}" for quad in QUADS)]
        return (header + "\n".join([*rows, ""])).encode()
    faces = b"".join(struct.pack("<B4i", 4, *quad) for quad in QUADS)
    return header.encode() + CORNERS.astype("<f4").tobytes() + faces


GLTF_BUFFER = (2 * CORNERS[np.ravel(FACES)]).astype("<f4").tobytes()


def gltf(**buffer):
    """Twice as large, and halved by its node."""
    corners = {"bufferView": 0, "componentType": 5126, "count": 36, "type": "VEC3"}
    document = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, "scale": [0.5] * 3}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}}]}],
        "accessors": [corners],
        "bufferViews": [{"buffer": 0, "byteLength": len(GLTF_BUFFER)}],
        "buffers": [{"byteLength": len(GLTF_BUFFER), **buffer}],
    }
    return json.dumps(document).encode()


def glb():
    chunks = {b"JSON": gltf().ljust(1024), b"BIN\0": GLTF_BUFFER}
    body = b"".join(struct.pack("<I", len(data)) + kind + data for kind, data in chunks.items())
    return b"glTF" + struct.pack("<II", 2, 12 + len(body)) + body


MESHES = {
    "block.stl": binary_stl(),
    "text.stl": text_stl(),
    "block.obj": obj(),
    "block.dae": dae(),
    "block.ply": ply("binary_little_endian"),
    "text.ply": ply("ascii"),
    "block.glb": glb(),
    "block.gltf": gltf(
        uri=f"data:application/octet-stream;base64,{base64.b64encode(GLTF_BUFFER).decode()}"
    ),
}


def write_files(folder, files):
    """Returns the path of the first."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / next(iter(files))


def package(urdf=URDF):
    return {"urdf/digger.urdf": urdf, **{f"meshes/{name}": mesh for name, mesh in MESHES.items()}}


def write_digger(folder, urdf=URDF):
    return write_files(folder / "digger", package(urdf))


def model_of(source, **options):
    builder = ss.SceneBuilder()
    builder.add_articulation("robot", source, **options)
    return compiled(builder)


def assert_same_model(actual, expected):
    """Every array of numbers but those that hold names and paths."""
    for name in dir(mujoco.MjModel):
        value = None if re.search("name|path|^_", name) else getattr(expected, name)
        if isinstance(value, np.ndarray):
            np.testing.assert_array_equal(getattr(actual, name), value, err_msg=name)
