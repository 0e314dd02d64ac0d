"""Rewrites a URDF so that importing it gives the model that version 0.1.0 made of it.

Each rewrite changes a `UrdfDraft`, and returns whether that makes a difference.
"""

import copy
import itertools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import mujoco

from simstate.assets.editing import quietly
from simstate.assets.files import existing_file
from simstate.assets.mesh_paths import parent_folders, split_uri
from simstate.assets.model import load
from simstate.assets.repairs import Repairs
from simstate.assets.urdf import Urdf
from simstate.assets.urdf_joints import bounds
from simstate.assets.urdf_links import sizes_of
from simstate.scene.provenance import digest
from simstate.scene.robot import Robot
from simstate.scene.start import resolve_start

_FAR = 1e30  # a limit that is never reached
_MOST_GUESSES = 20_000  # sets of joints with swapped limits; enough for any three of 48


class UrdfDraft:
    """A copy of a robot's URDF to rewrite. It has no visuals, since no digest covers those.

    Attributes:
        urdf: The copy.
        tree: Its root element.
        unused_ranges: The ranges that joints keep in the model, though they limit nothing.
    """

    def __init__(self, robot: Robot, urdf: Urdf) -> None:
        self._robot = robot
        self.urdf = replace(urdf, robot=copy.deepcopy(urdf.robot))
        self.tree = self.urdf.robot
        self.unused_ranges: dict[str, tuple[float, float]] = {}
        for link in self.tree.findall("link"):
            link[:] = [element for element in link if element.tag != "visual"]

    def to_robot(self) -> Robot:
        """Import the rewritten URDF, and return the robot with that model."""
        robot = self._robot
        imported = load(self.urdf, str(self.urdf.path), robot.imported.import_options, Repairs())
        for spec in filter(None, (imported.spec, imported.original_spec)):
            for name, pair in self.unused_ranges.items():
                joint = spec.joint(name)
                joint.limited = mujoco.mjtLimited.mjLIMITED_FALSE
                joint.range = pair
        with quietly(), warnings.catch_warnings(action="ignore"):
            imported = replace(imported, model=imported.spec.compile())
            start = resolve_start(robot.name, imported, None, robot.start.overrides)
        return replace(robot, imported=imported, start=start)


def take_first_meshes(draft: UrdfDraft) -> bool:
    """Point each collision mesh at the first file that fits its path, in whichever package."""
    differs = False
    for mesh in draft.tree.findall("link/collision/geometry/mesh"):
        if current := draft.urdf.meshes.get(name := mesh.get("filename", "")):
            earlier = _first_mesh(name, draft.urdf) or current
            mesh.set("filename", str(earlier))
            differs |= earlier.resolve() != current.resolve()
    return differs


def drop_quaternions(draft: UrdfDraft) -> bool:
    """Remove the `quat_xyzw` of every origin, which version 0.1.0 ignored."""
    origins = draft.tree.findall(".//origin[@quat_xyzw]")
    for origin in origins:
        del origin.attrib["quat_xyzw"]
    return any("rpy" not in origin.attrib for origin in origins)


def drop_flat_shapes(draft: UrdfDraft) -> bool:
    """Remove the collision shapes that have a size of zero along some axes but not all."""
    differs = False
    for link in draft.tree.findall("link"):
        for collision in link.findall("collision"):
            sizes = (sizes_of(link, shape).values() for shape in collision.findall("geometry/*"))
            numbers = [number for size in sizes for values in size for number in values]
            if any(numbers) and not all(numbers):
                link.remove(collision)
                differs = True
    return differs


def free_held_joints(draft: UrdfDraft) -> bool:
    """Free the joints whose limits leave no room, and those that mimic a fixed joint."""
    fixed = {joint.get("name") for joint in draft.tree.findall("joint[@type='fixed']")}
    for joint in draft.tree.findall("joint"):
        name = joint.get("name", "")
        pair = bounds(joint)
        joint[:] = [x for x in joint if x.tag != "mimic" or x.get("joint") not in fixed]
        if pair and (pair[0] > pair[1] or (pair[0] == pair[1] and name in draft.urdf.held)):
            draft.unused_ranges[name] = pair
            joint.findall("limit")[0].attrib.update(lower=repr(-_FAR), upper=repr(_FAR))
    return bool(draft.urdf.held or draft.unused_ranges)


def guess_earlier_urdfs(
    urdfs: Mapping[str, Urdf], model: mujoco.MjModel, stored: Mapping[str, str]
) -> Iterator[Mapping[str, Urdf]]:
    """Yield guesses at the robots' URDFs before the user did what an import error asks for.

    Those errors ask to swap reversed limits, and to pass `package_dirs`. The first guess is that
    nothing was changed. `model` is the scene's, and `stored` has the digests of an older file.
    """
    yield urdfs
    if (swapped := _with_swapped_limits(urdfs, model, stored)) is not urdfs:
        yield swapped
    # Folders were added at the end, to one robot's or to those of all.
    counts = {name: len(urdf.package_dirs) for name, urdf in urdfs.items() if urdf.package_dirs}
    groups = [[name] for name in counts]
    if len(counts) > 1:
        groups.append(list(counts))
    for names in groups:
        for count in range(max(counts[name] for name in names)):
            fewer = {
                x: replace(swapped[x], package_dirs=urdfs[x].package_dirs[:count]) for x in names
            }
            yield {**swapped, **fewer}


def _with_swapped_limits(
    urdfs: Mapping[str, Urdf], model: mujoco.MjModel, stored: Mapping[str, str]
) -> Mapping[str, Urdf]:
    """Return the URDFs with the fewest limits reversed that give the stored digest of all limits.

    If none need be, or no such set is found, return `urdfs` itself.
    """
    ranges = model.jnt_range.copy()
    candidates = {}
    for robot, urdf in urdfs.items():
        for index, joint in enumerate(urdf.robot.findall("joint")):
            if pair := bounds(joint):
                row = model.joint(f"{robot}/{joint.get('name')}").id
                ranges[row] = pair
                candidates[row] = (robot, index)

    def fits(rows: tuple[int, ...]) -> bool:
        guess = ranges.copy()
        guess[list(rows)] = ranges[list(rows), ::-1]
        return digest(guess) == stored.get("jnt_range")

    subsets = (x for n in range(len(candidates) + 1) for x in itertools.combinations(candidates, n))
    if not (rows := next(filter(fits, itertools.islice(subsets, _MOST_GUESSES)), ())):
        return urdfs
    swapped = {name: replace(urdf, robot=copy.deepcopy(urdf.robot)) for name, urdf in urdfs.items()}
    for row in rows:
        robot, index = candidates[row]
        lower, upper = ranges[row].tolist()
        limit = swapped[robot].robot.findall("joint")[index].findall("limit")[0]
        limit.attrib.update(lower=repr(upper), upper=repr(lower))
    return swapped


def _first_mesh(name: str, urdf: Urdf) -> Path | None:
    """Return the file that version 0.1.0 took for a mesh's name, if there is one."""
    scheme, rest = split_uri(name)
    home = urdf.path.parent
    folders = [*urdf.package_dirs, *parent_folders(urdf.path)]
    if scheme in ("package", "model"):
        package, _, inside = rest.partition("/")
        paths = [each / (inside if each.name == package else rest) for each in urdf.package_dirs]
        paths += [folder / tail for tail in (rest, inside) for folder in folders]
    else:
        paths = [folder / rest for folder in (home / urdf.mesh_dir, home, *folders)]
    return next(filter(None, map(existing_file, paths)), None)
