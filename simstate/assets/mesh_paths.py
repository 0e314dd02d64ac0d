"""Finds the files behind a URDF's mesh paths, and the ROS packages that they name, without ROS."""

import filecmp
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from simstate.assets import files
from simstate.assets.repairs import Repairs


class MeshFinder:
    """A search for the meshes of one URDF, around its file and in `package_dirs`.

    Args:
        urdf: The path of the URDF.
        mesh_dir: The `meshdir` that the file states, or "".
        package_dirs: ROS packages, or folders that hold them.
        repairs: Where to report that a folder was taken for a package.
    """

    def __init__(
        self, urdf: Path, mesh_dir: str, package_dirs: Sequence[Path], repairs: Repairs
    ) -> None:
        self._urdf = urdf
        self._mesh_dir = mesh_dir
        self._package_dirs = package_dirs
        self._parents = parent_folders(urdf)
        self._repairs = repairs
        self._name_of = cache(_package_name)
        self._tried: list[Path] = []

    def find(self, name: str, link: str, kind: str = "mesh") -> Path:
        """Return the file of a link's mesh or texture, or raise for none or two that differ."""
        scheme, rest = split_uri(name)
        in_package = scheme in ("package", "model")
        self._tried = []
        search = self._in_package if in_package else self._by_path
        what = f"the {kind} {name!r} of link {link!r}"
        for spelling in dict.fromkeys([rest, unquote(rest) if scheme else rest]):
            for first, *others in filter(None, search(spelling)):
                differing = (x for x in others if not filecmp.cmp(first, x, shallow=False))
                if other := next(differing, None):
                    raise ValueError(
                        f"{what} could be {first} or {other}; pass package_dirs= with only the "
                        f"right package's folder, or give the {kind}'s path from the URDF's folder"
                    )
                return first
        if self._mesh_dir:
            for found in self._files_in([self._urdf.parent / self._mesh_dir], Path(rest).name):
                if not in_package or self._may_belong_to(found, rest.lstrip("/").partition("/")[0]):
                    return found
        advice = files.case_advice(self._tried)
        if not advice and in_package:
            advice = self._package_advice(unquote(rest))
        advice = advice or f"there is no file at {os.path.normpath(self._tried[0])}"
        raise FileNotFoundError(f"{self._urdf}: {what} is missing; {advice}")

    def _may_belong_to(self, file: Path, package: str) -> bool:
        """Return whether no package.xml above a file assigns it to another package."""
        owner = next(filter(self._name_of, parent_folders(file)), None)
        return owner is None or package in (owner.name, self._name_of(owner))

    def _by_path(self, path: str) -> Iterator[list[Path]]:
        """Yield the files that a plain path may mean, in groups from the likeliest on."""
        yield self._files_in([self._urdf.parent / self._mesh_dir, self._urdf.parent], path)[:1]
        yield self._files_in(self._package_dirs, path) + self._files_in(self._parents, path)[:1]

    def _in_package(self, path: str) -> Iterator[list[Path]]:
        """Yield groups as `_by_path` does, for a path that starts with the name of a package."""
        if os.path.isabs(path):
            yield self._files_in([self._urdf.parent], path)
        package, _, inside = path.lstrip("/").partition("/")
        groups = []
        for group in self._package_folders(package):
            groups.append(group)
            yield self._files_in([x for x in group if self._name_of(x) in (package, None)], inside)
        if any(self._name_of(folder) == package for group in groups for folder in group):
            return
        # A URDF may call its own package by its folder's name, whatever its package.xml says.
        yield self._files_in([x for x in self._parents if x.name == package], inside)[:1]
        # A folder that names no package may be this one, renamed or copied in part.
        yield self._files_in([x for x in self._package_dirs if not self._name_of(x)], inside)
        for folder in (x for x in self._parents if not self._name_of(x)):
            is_namesake = f"{folder.name}-".startswith(f"{package}-")  # as an archive unpacks
            if (found := self._files_in([folder], inside)) and not is_namesake:
                what = "a folder was taken for a package that was not found in package_dirs"
                self._repairs.add(what, f"{folder} for {package}")
            yield found

    def _package_folders(self, package: str) -> Iterator[list[Path]]:
        """Yield the folders that have this name or declare it, in groups from the nearest on."""

        def is_package(folder: Path) -> bool:
            return package in (folder.name, self._name_of(folder))

        def within(folder: Path) -> list[Path]:
            declaring = [x for x in files.entries(folder) if self._name_of(x) == package]
            return [folder / package, *declaring]

        listed = self._package_dirs
        yield [*filter(is_package, listed), *(x for folder in listed for x in within(folder))]
        for folder in self._parents:
            yield [folder] if is_package(folder) else []
            yield within(folder)

    def _package_advice(self, path: str) -> str:
        """Explain why a path in a package was not found, and what to do about it."""
        package, _, inside = path.lstrip("/").partition("/")
        for group in self._package_folders(package):
            for folder in (x for x in group if self._name_of(x) == package):
                return f"the package {package!r} is {folder}, which has no {inside}"
        advice = f"pass package_dirs= with the folder of the package {package!r}, or its parent"
        namesakes = [x for group in self._package_folders(package) for x in group]
        for folder in (*namesakes, *self._package_dirs, *self._parents):
            if (other := self._name_of(folder)) and self._files_in([folder], inside):
                return f"{advice}. {folder} has such a file, but its package.xml names {other!r}"
        return advice

    def _files_in(self, folders: Iterable[Path], path: str) -> list[Path]:
        """Return the file at `path` in each folder that has one, and note the paths tried."""
        candidates = [folder / path for folder in dict.fromkeys(folders)]
        self._tried += candidates
        return [*filter(None, map(files.existing_file, candidates))]


def split_uri(name: str) -> tuple[str, str]:
    """Split a mesh's name into its scheme, "" for a plain path, and the rest with slashes."""
    scheme, _, rest = name.strip().replace("\\", "/").rpartition("://")
    return scheme, rest.removeprefix("localhost") if rest.startswith("localhost/") else rest


def parent_folders(path: Path) -> list[Path]:
    """Return the folders above a path from the nearest on, as written and then through links."""
    return [*dict.fromkeys([*Path(os.path.normpath(path)).parents, *path.resolve().parents])]


def _package_name(folder: Path) -> str | None:
    """Return the name in a folder's package.xml, or `None` if it has none that can be read."""
    try:
        manifest = files.parse_xml(files.read_text(folder / "package.xml"))
    except (OSError, ValueError):
        return None
    return manifest.findtext("name", "").strip() or None
