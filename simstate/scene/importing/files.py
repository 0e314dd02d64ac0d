"""Finds and reads the files that a model is made of."""

import codecs
import os
import re
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
# For each file. The largest robot meshes in public packages are about 30 MiB.
MOST_BYTES = 128 * 2**20
_COMMENT_OR_DECLARATION = re.compile(r"<!--.*?-->|<\?.*?\?>", re.S)


def given_file(source: PathLike, kind: str, formats: str) -> Path:
    path = Path(source).expanduser().absolute()
    if not path.is_file():
        raise FileNotFoundError(
            f"there is no {kind} file at {path}; give the path of {formats} file "
            "(a relative one starts from the working folder)"
        )
    return path


def existing_file(path: Path) -> Path | None:
    """`path`, or the one file beside it whose name differs only in case, as on Windows."""
    if os.path.isfile(path):
        return path
    beside = path.parent.iterdir() if os.path.isdir(path.parent) else ()
    found = [each for each in beside if each.name.lower() == path.name.lower() and each.is_file()]
    return found[0] if len(found) == 1 else None


def check_size(path: Path) -> None:
    if (size := path.stat().st_size) > MOST_BYTES:
        raise ValueError(
            f"{path} is too large: {size / 2**20:,.1f} MiB, over the limit of "
            f"{MOST_BYTES // 2**20} MiB for a model or mesh file; simplify or split it"
        )


def read_bytes(path: Path) -> bytes:
    check_size(path)
    return path.read_bytes()


def read_head(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def has_byte_order_mark(path: Path) -> bool:
    head = read_head(path, 3)
    return head == codecs.BOM_UTF8 or is_utf16(head)


def is_utf16(content: bytes) -> bool:
    return content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def decode(content: bytes) -> str:
    """Without a byte-order mark. Other encodings than Unicode's spoil only letters in comments."""
    return content.decode("utf-16" if is_utf16(content) else "utf-8-sig", errors="replace")


def markup(text: str) -> str:
    """XML without comments and declarations, on the same lines.

    Robot files often break XML's rules for those, because the parsers of ROS and MuJoCo allow it.
    """
    return _COMMENT_OR_DECLARATION.sub(lambda match: "\n" * match[0].count("\n"), text)
