"""What can befall a write: a full disk, and Ctrl-C at a chosen line."""

import json
import resource
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest


@contextmanager
def no_room_beyond(size):
    """No file can grow past `size` bytes, as on a full disk. Python ignores the signal for it."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def full_disk(size):
    """Applies `no_room_beyond` to our own writes alone, which spares Warp's and Python's caches."""
    return mock.patch.object(Path, "write_bytes", no_room_beyond(size)(Path.write_bytes))


@contextmanager
def at_each_line(files, action):
    """Calls `action` with the place of each line that is about to run in these files."""

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(files):
            return None
        if event == "line":
            action((frame.f_code.co_filename, frame.f_lineno))
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def ctrl_c_at(place):
    """An action for `at_each_line`. Python ends the tracing when it raises, so it does so once."""

    def action(now):
        if now == place:
            raise KeyboardInterrupt

    return action


def strict_json(path):
    return json.loads(path.read_bytes(), parse_constant=lambda word: pytest.fail(f"a bare {word}"))
