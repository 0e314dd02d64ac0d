"""Finds and reads the files that a model is made of."""

import os
import xml.etree.ElementTree as ET
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit
from pugixml import pugi

from simstate.assets.limits import check_tags
from simstate.storage.files import PathLike

# The limit for one file. The largest robot meshes in public packages are about 30 MiB.
MOST_BYTES = 128 * 2**20


def source_path(source: PathLike, kind: str, formats: str) -> Path:
    """Return the absolute path of a file that the user named, or raise if there is none.

    The error calls it a `kind` file, and lists the `formats` that are accepted.
    """
    path = Path(source).expanduser().absolute()
    if not path.is_file():
        advice = case_advice([path]) or (
            f"give the path of {formats} file (a relative one starts from the working folder)"
        )
        raise FileNotFoundError(f"there is no {kind} file at {path}; {advice}")
    return path


def existing_file(path: Path) -> Path | None:
    """Return `path` if it is a file, or else the one beside it whose name differs only in case.

    So a model that was made on Windows loads anywhere. Without such a file, return `None`.
    """
    if os.path.isfile(path):
        return path
    found = [each for each in _case_variants(path) if os.path.isfile(each)]
    return found[0] if len(found) == 1 else None


def case_advice(missing: Iterable[Path]) -> str:
    """Return a hint that names a path which differs from a missing one only in case, or else ""."""
    for path in missing:
        found = Path(path.anchor)
        for part in path.relative_to(found).parts:
            found /= part
            if not os.path.exists(found):
                found = next(iter(_case_variants(found)), found)
        if found != path and os.path.exists(found):
            return f"there is {os.path.normpath(found)}, whose letter case differs"
    return ""


def entries(folder: Path) -> list[Path]:
    """Return a folder's entries sorted by name, or none if it is missing or cannot be read."""
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def check_size(path: Path) -> None:
    """Raise if a file is larger than `MOST_BYTES`."""
    if (size := path.stat().st_size) > MOST_BYTES:
        raise ValueError(
            f"{path} is too large: {size / 2**20:,.1f} MiB, over the limit of "
            f"{MOST_BYTES // 2**20} MiB for a model or mesh file; simplify or split it"
        )


def read_bytes(path: Path) -> bytes:
    """Return a file's content, after checking its size."""
    check_size(path)
    return path.read_bytes()


def read_text(path: Path) -> str:
    """Return a file's text, in whichever encoding it has.

    A byte-order mark decides the encoding. Without one, UTF-8 goes before a declared one.
    """
    return UnicodeDammit(read_bytes(path), user_encodings=["utf-8"]).unicode_markup or ""


def parse_xml(text: str) -> ET.Element:
    """Parse a model's XML as loosely as ROS and MuJoCo do, and return its root element.

    Robot files often break XML's rules for comments and declarations. pugixml allows that, and
    still refuses a file that is cut off. A tag keeps its prefix, since files use undeclared ones.
    """
    document = pugi.XMLDocument()
    result = document.load_string(text, pugi.PARSE_DEFAULT | pugi.PARSE_DOCTYPE)

    def malformed(cause: str, offset: int) -> ValueError:
        line = text.encode().count(b"\n", 0, offset) + 1
        return ValueError(f"its XML is malformed: {cause}, line {line}")

    if not result:
        cause = result.description().lower()
        if not text.strip():
            cause = "the file is empty"
        elif result.offset >= len(text.rstrip().encode()) - 1:
            cause += " at its end, as if it were cut off"
        raise malformed(cause, result.offset)
    check_tags(lambda tag: int(pugi.XPathQuery(f"count(//{tag})").evaluate_number(document)))
    top = ET.Element("document")
    pending = [(document.root(), top)]
    while pending:
        parent, element = pending.pop()
        for node in _walk(parent.first_child(), pugi.XMLNode.next_sibling):
            if node.type() == pugi.NODE_DOCTYPE and "<!ENTITY" in node.value():
                raise ValueError("it declares an XML entity, and entities are not supported")
            if node.type() != pugi.NODE_ELEMENT:
                continue
            if element is top and len(top):
                raise malformed(f"<{node.name()}> follows the root's end", node.offset_debug())
            child = ET.SubElement(element, node.name())
            child.text = node.child_value()
            for attribute in _walk(node.first_attribute(), pugi.XMLAttribute.next_attribute):
                if attribute.name() in child.attrib:
                    raise malformed(f"{attribute.name()}= is repeated", node.offset_debug())
                child.set(attribute.name(), attribute.value())
            pending.append((node, child))
    return top[0]


def _walk(item: Any, after: Callable[[Any], Any]) -> Iterator[Any]:
    """Yield the items of a pugixml list, whose own iterators take a C++ exception to end."""
    while item:
        yield item
        item = after(item)


def _case_variants(path: Path) -> list[Path]:
    """Return the entries of a path's folder that have its name, in any letter case."""
    return [each for each in entries(path.parent) if each.name.lower() == path.name.lower()]
