"""Parses an MJCF file, after checking the files that it includes, attaches or takes meshes from."""

import xml.etree.ElementTree as ET
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import mujoco

from simstate.assets import files, limits, meshes
from simstate.assets.editing import bake_stripped_paths
from simstate.assets.looks import Looks, TextureFile
from simstate.assets.textures import is_image

# MuJoCo has decoders of its own for these, in place of its XML parser.
_NOT_XML = (".mjz", ".zip", ".mjb", ".usd", ".usda", ".usdc", ".usdz", *meshes.SUFFIXES)
NO_FLEX = "deformable bodies are not supported; remove its flex"


def is_xml(path: Path) -> bool:
    """Return whether a model file is read as XML, going by its suffix."""
    return path.suffix.lower() not in _NOT_XML


@dataclass
class Mjcf:
    """An MJCF file, with those that it includes or attaches once `parse_mjcf` has read them.

    Attributes:
        path: The model's own file.
        texts: The content of each XML file in UTF-8, as MuJoCo needs it.
        roots: The root element of each XML file.
        linked: The root element of the file that each `<include>` or `<model>` names.
        model_folders: The folders of the attached models.
        looks: What pictures need of its meshes and textures.
    """

    path: Path
    texts: dict[Path, bytes] = field(default_factory=dict)
    roots: dict[Path, ET.Element] = field(default_factory=dict)
    linked: dict[ET.Element, ET.Element] = field(default_factory=dict)
    model_folders: list[Path] = field(default_factory=list)
    looks: Looks = field(default_factory=Looks)

    def read(self, path: Path) -> ET.Element:
        """Read and keep an XML file, and return its root element."""
        text = files.read_text(path)
        self.texts[path] = text.encode()
        self.roots[path] = files.parse_xml(text)
        return self.roots[path]


def parse_mjcf(mjcf: Mjcf) -> mujoco.MjSpec:
    """Return the spec of an MJCF model, whose own file must have been read if it is XML."""
    path = mjcf.path
    texts = mjcf.texts
    files.check_size(path)
    if path in mjcf.roots:
        _read_includes(path, path.parent, (), mjcf)
    if any(root.find(".//flexcomp") is not None for root in mjcf.roots.values()):
        raise ValueError(NO_FLEX)  # before MuJoCo spends minutes on a large one
    if path in mjcf.roots:
        limits.check_xml(mjcf.roots[path], _with_attachments(mjcf))
    # MuJoCo gets the UTF-8 text in place of each file that is encoded otherwise.
    overrides = {str(each): text for each, text in texts.items() if text != each.read_bytes()}
    name = str(path)
    if path.suffix != ".xml" and is_xml(path):
        overrides.pop(name, None)
        name += ".xml"  # MuJoCo picks its parser by the suffix
        overrides[name] = texts[path]
    spec = mujoco.MjSpec.from_file(name, include=overrides or None)
    bake_stripped_paths(spec)
    for asset in (x for x in (*spec.meshes, *spec.textures) if x.file):
        homes = [path.parent] if asset.compiler is spec.compiler else mjcf.model_folders
        if isinstance(asset, mujoco.MjsMesh):
            _resolve_mesh(asset, [home / asset.compiler.meshdir for home in homes], mjcf)
        else:
            _defer_texture(asset, [home / asset.compiler.texturedir for home in homes], mjcf)
    return spec


def ignored_ranges(spec: mujoco.MjSpec) -> list[str]:
    """Describe the ranges that leave no room, which MuJoCo silently takes for no limit."""
    ranges = [
        *(("joint", x, "range", x.limited) for x in spec.joints),
        *(("joint", x, "actfrcrange", x.actfrclimited) for x in spec.joints),
        *(("tendon", x, "range", x.limited) for x in spec.tendons),
        *(("actuator", x, "ctrlrange", x.ctrllimited) for x in spec.actuators),
        *(("actuator", x, "forcerange", x.forcelimited) for x in spec.actuators),
    ]
    return [
        f"the {key} of {kind} {part.name or part.id}"
        for kind, part, key, limited in ranges
        if limited == mujoco.mjtLimited.mjLIMITED_AUTO
        and (bounds := getattr(part, key)).any()
        and bounds[0] >= bounds[1]
    ]


def _read_includes(path: Path, folder: Path, parents: tuple[Path, ...], mjcf: Mjcf) -> None:
    """Read the files that an already read one names, and leave the missing ones to MuJoCo.

    `folder` is that of the model which `path` is part of, and `parents` are the files that led to
    it.
    """
    root = mjcf.roots[path]
    for element in (*root.iter("include"), *root.iter("model")):
        name = element.get("file", "").replace("\\", "/")
        candidates = [base / name for base in (folder, path.parent)]
        _check_case(name, candidates)
        if child := next((each for each in candidates if each.is_file()), None):
            home = child.parent if element.tag == "model" else folder
            if element.tag == "model":
                mjcf.model_folders.append(home)
            _read_with_includes(child, home, (*parents, path), mjcf)
            if child in mjcf.roots:
                mjcf.linked[element] = mjcf.roots[child]


def _read_with_includes(path: Path, folder: Path, parents: tuple[Path, ...], mjcf: Mjcf) -> None:
    """Read a file and those that it names, and raise for a cycle or an oversized or broken file."""
    if any(path.samefile(parent) for parent in parents):
        cycle = " includes ".join(each.name for each in (*parents, path))
        raise ValueError(f"its includes form a cycle: {cycle}")
    files.check_size(path)
    if path in mjcf.roots or not is_xml(path):
        return
    try:
        mjcf.read(path)
    except ValueError as error:
        raise ValueError(f"in {path}, {error}") from None
    _read_includes(path, folder, parents, mjcf)


def _with_attachments(mjcf: Mjcf) -> dict[ET.Element, ET.Element]:
    """Return the elements that each `<include>` and `<attach>` adds, for `limits.check_xml`.

    A `<model>` adds nothing where it is declared, and each `<attach>` adds the part that it names.
    """
    linked = {x: root for x, root in mjcf.linked.items() if x.tag == "include"}
    models = {
        x.get("name") or root.get("model"): root
        for x, root in mjcf.linked.items()
        if x.tag == "model"
    }
    for attach in (x for root in mjcf.roots.values() for x in root.iter("attach")):
        if (root := models.get(attach.get("model"))) is None:
            continue
        tag = next((tag for tag in ("body", "frame") if attach.get(tag)), None)
        linked[attach] = taken = ET.Element("attached")
        taken.extend([root] if tag is None else _find_named(root, tag, attach.get(tag), linked))
    return linked


def _find_named(
    root: ET.Element, tag: str, name: str | None, linked: dict[ET.Element, ET.Element]
) -> Iterator[ET.Element]:
    """Yield the elements of this tag and name in a document, and in those that it includes."""
    yield from (x for x in root.iter(tag) if x.get("name") == name)
    for include in (x for x in root.iter("include") if x in linked):
        yield from _find_named(linked[include], tag, name, linked)


def _check_case(name: str, candidates: list[Path]) -> None:
    """Raise for a file that only Windows and macOS would find."""
    if not any(each.exists() for each in candidates) and (advice := files.case_advice(candidates)):
        raise ValueError(f"the file {name!r} is missing; {advice}")


def _find_asset(name: str, folders: list[Path], mjcf: Mjcf) -> Path | None:
    """Return the file of a mesh or texture in one of `folders`.

    For a missing or ambiguous one, return `None`, and MuJoCo is left to deal with it.
    """
    file = Path(name.replace("\\", "/"))
    # A name that it did not find in the asset folder, MuJoCo has moved to its own file's folder.
    includes = [each.parent for each in mjcf.texts]
    tails = [file, *(file.relative_to(each) for each in includes if file.is_relative_to(each))]
    found: set[Path | None] = set()
    for tail in tails:
        found = found or {files.existing_file(folder / tail) for folder in folders} - {None}
    if not found:
        _check_case(name, [folder / tail for tail in tails for folder in folders])
    return found.pop() if len(found) == 1 else None


def _defer_texture(texture: mujoco.MjsTexture, folders: list[Path], mjcf: Mjcf) -> None:
    """Put one white pixel in place of a texture's image, which is decoded only for pictures."""
    path = _find_asset(texture.file, folders, mjcf)
    if path is None or not is_image(path) or max(texture.gridsize) > 1:
        return
    texture.name = texture.name or Path(texture.file).stem
    mjcf.looks.textures[texture.name] = TextureFile(path, bool(texture.vflip), bool(texture.hflip))
    texture.vflip = texture.hflip = False
    texture.file = texture.content_type = ""
    texture.builtin = mujoco.mjtBuiltin.mjBUILTIN_FLAT
    texture.mark = mujoco.mjtMark.mjMARK_NONE
    texture.embed = mujoco.mjtEmbed.mjEMBED_TRUE
    texture.width = texture.height = 1
    texture.nchannel = 3
    texture.rgb1 = texture.rgb2 = [1, 1, 1]


def _resolve_mesh(mesh: mujoco.MjsMesh, folders: list[Path], mjcf: Mjcf) -> None:
    """Find a mesh's file in `folders`, and read it here if MuJoCo would refuse or misread it."""
    if (path := _find_asset(mesh.file, folders, mjcf)) is None:
        return
    file = Path(mesh.file.replace("\\", "/"))
    files.check_size(path)
    mesh.name = mesh.name or file.stem
    text = files.read_text(path).encode() if path.suffix.lower() == ".obj" else None
    if not meshes.mujoco_reads(path):
        meshes.read_mesh(path).fill(mesh)
        mjcf.looks.meshes[mesh.name] = path
    elif text is not None and text != path.read_bytes():  # MuJoCo would misread the file itself
        decoded = mujoco.MjSpec.from_file("mesh.obj", include={"mesh.obj": text})
        mesh.file = ""
        for part in ("vert", "normal", "texcoord", "face", "facenormal", "facetexcoord"):
            setattr(mesh, f"user{part}", list(getattr(decoded.meshes[0], f"user{part}")))
    elif path not in (folder / file for folder in folders):
        mesh.file = str(path)
