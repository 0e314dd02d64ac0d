"""A stand-in for the `python` command that spends no time on importing the libraries.

A server imports them once, and runs nothing else. The stand-in hands it its arguments, folder,
environment and open files, and a fork of the server does what Python would have done with those.
The fork dies with the stand-in, and the stand-in ends as the fork does.

Forks see no GPU, and all have the server's hash seed, which is not that of the tests' process. A
test of a GPU, of a hash seed or of what gets imported needs `PYTHON`, the real one.
"""

import atexit
import fcntl
import gc
import json
import os
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from functools import cache
from importlib import import_module
from types import ModuleType

PYTHON = sys.executable
# No tasks: a program that forgets to import them must fail here too.
LIBRARIES = [
    *("torch", "torch._dynamo", "warp", "mujoco", "mujoco_warp", "gymnasium"),
    *("rsl_rl.algorithms", "matplotlib.figure", "simstate.scene.builder", "simstate.vector.env"),
]
# CUDA does not survive a fork. Torch's idle threads spin, and tests run side by side.
SETTINGS = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
MOST_FILES = 128


def python_for(device):
    """The command that starts Python soonest for a program on `device`."""
    return _stand_in() if device == "cpu" and sys.platform == "linux" else PYTHON


@cache
def _stand_in():
    """Starts this process's server, and writes the command that calls it."""
    folder = tempfile.TemporaryDirectory()
    path = os.path.join(folder.name, "python")
    with socket.create_server(f"{path}.socket", family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [PYTHON, "-P", __file__, "serve", str(listener.fileno()), path],
            stdin=subprocess.PIPE,  # it ends when this closes
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env=os.environ | SETTINGS,
        )
    atexit.register(folder.cleanup)
    atexit.register(server.communicate)
    with open(path, "w") as file:
        file.write(f'#!/bin/sh\nexec {shlex.join([PYTHON, "-IS", __file__, "call", path])} "$@"\n')
    os.chmod(path, 0o700)
    return path


def _call(path, *arguments):
    """Is the stand-in. It leaves to the real Python any option that a fork cannot honour."""
    first = next(word for word in arguments if word not in ("-P", "-u"))
    if first.startswith("-") and first not in ("-c", "-m"):
        os.execv(PYTHON, [PYTHON, *arguments])
    files = [number for number in range(MOST_FILES) if os.path.exists(f"/proc/self/fd/{number}")]
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(f"{path}.socket")
        socket.send_fds(server, [b"\n"], files)
        server.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ), files]).encode())
        server.sendall(b"\n")
        code = int(server.recv(16))
    if code < 0:
        os.kill(os.getpid(), -code)
    sys.exit(code)


def _serve(listener, path):
    """Is the server, until its input closes. A fork leaves the loop to run its program."""
    code = 1
    atexit.register(lambda: _end(code))  # the first to be registered runs last
    for name in LIBRARIES:
        import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, _reap)
    listener = socket.socket(fileno=int(listener))
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as caller:
            if os.fork():
                continue
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if program := os.fork():
                _watch(program, caller)
            received = socket.recv_fds(caller, 1, MOST_FILES)[1]
            with caller.makefile() as lines:
                arguments, folder, environment, files = json.loads(lines.readline())
        _take_files(received, files)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment | SETTINGS)
        sys.executable = path
        import_module("multiprocessing").set_executable(path)
        code = _exit_code_of(arguments)
        return


def _reap(*_):
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _end(code):
    """Spares the half second that Python would take to dismantle the libraries."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


def _watch(program, caller):
    """Tells the caller the program's exit code, or kills the program if the caller ends first."""

    def kill():
        hang_up = select.poll()
        hang_up.register(caller, select.POLLHUP)
        hang_up.poll()
        with suppress(ProcessLookupError):
            os.kill(program, signal.SIGKILL)

    try:
        threading.Thread(target=kill).start()
        caller.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]))
    finally:
        os._exit(0)


def _take_files(received, numbers):
    """Gives each file the number that it has in the caller."""
    out_of_the_way = [fcntl.fcntl(file, fcntl.F_DUPFD, MOST_FILES) for file in received]
    for file in received:
        os.close(file)
    for file, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)


def _exit_code_of(arguments):
    try:
        _run(arguments)
    except SystemExit as stop:
        if not isinstance(stop.code, str):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _run(arguments):
    """Does what `python` does with `arguments`."""
    import_module("numpy.random").seed()  # or every fork would draw the same numbers
    import_module("torch").default_generator.seed()
    options = []
    while arguments[0] in ("-P", "-u"):
        options.append(arguments.pop(0))
    sys.stdout.reconfigure(line_buffering="-u" in options)
    first = arguments[0]
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    if "-P" not in options:
        sys.path.insert(0, os.path.dirname(os.path.abspath(first)))  # for -c and -m, this folder
    sys.argv = [first, *arguments[2:]] if first in ("-c", "-m") else arguments
    if first == "-m":
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.modules["__main__"] = main = ModuleType("__main__")
        exec(arguments[1], vars(main))
    else:
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    {"call": _call, "serve": _serve}[sys.argv[1]](*sys.argv[2:])
