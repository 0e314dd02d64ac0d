"""Splits a mesh into convex parts with CoACD, and keeps the parts in the user's cache."""

import hashlib
import warnings
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from simstate.assets.meshes import Triangles
from simstate.compute.installation import needs_extra
from simstate.storage.files import write_file

# A part may leave a hollow of this share of the mesh's size. A collision's cost grows with the
# number of vertices.
_SETTINGS = {"threshold": 0.05, "decimate": True, "max_ch_vertex": 64, "seed": 0}
_FLATTEST = 1e-4  # the least thickness of a part, over the mesh's size


def decompose(mesh: Triangles, path: Path) -> list[Triangles]:
    """Return convex parts that together have the shape of the mesh from `path`."""
    with needs_extra("decompose=True", "decompose"):
        import coacd
        from platformdirs import user_cache_path

    recipe = f"{metadata.version('coacd')} {_SETTINGS}".encode()
    key = hashlib.sha256(b"".join([recipe, *(array.tobytes() for array in mesh)])).hexdigest()
    cached = user_cache_path("simstate") / "convex" / f"{key}.safetensors"
    with suppress(OSError, SafetensorError):  # a damaged file is made anew
        arrays = load_file(cached)
        count = len(arrays) // 2
        return [Triangles(arrays[f"vertices/{i}"], arrays[f"faces/{i}"]) for i in range(count)]

    vertices = mesh.vertices.reshape(-1, 3)
    least = _FLATTEST * np.ptp(vertices, axis=0).max()
    if _thickness(vertices) <= least:  # CoACD would end the process
        raise ValueError(f"{path} is flat, so it has no convex parts")
    coacd.set_log_level("off")
    found = coacd.run_coacd(coacd.Mesh(vertices, mesh.faces.reshape(-1, 3)), **_SETTINGS)
    parts = [
        Triangles(points.astype(np.float32).ravel(), faces.ravel())
        for points, faces in found
        if _thickness(points) > least
    ]
    if not parts:
        raise ValueError(f"CoACD finds no convex parts in {path}; close its holes")
    arrays = {f"{k}/{i}": x for i, part in enumerate(parts) for k, x in part._asdict().items()}
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        write_file(cached, save(arrays))
    except OSError as error:
        warnings.warn(f"the parts of {path} are not cached: {error}", stacklevel=4)
    return parts


def _thickness(points: np.ndarray) -> float:
    """Return the spread of some points across their flattest direction."""
    centred = points - points.mean(axis=0)
    return float(np.ptp(centred @ np.linalg.eigh(centred.T @ centred)[1][:, 0]))
