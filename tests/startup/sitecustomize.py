"""Makes Warp compile CPU kernels sooner, in the tests' process and in every one that it starts.

From an empty cache the tests compile some 400 modules, and run most of them for a few steps. Python
imports this file at its start, because `conftest.py` puts this folder on the path of a machine
without a GPU. It imports no library itself, and acts when Warp is imported.
"""

import os
import re
import sys
from importlib.machinery import PathFinder

# The variable that names a run's folder for locks and precompiled headers.
SHARED_FOLDER = "SIMSTATE_TESTS_FOLDER"
# These spare the compiler some checks, and change no code. They are part of each module's hash, so
# that no other program finds the tests' kernels in the cache.
UNCHECKED = "-w -disable-llvm-verifier -discard-value-names -fpch-instantiate-templates"
LIGHT = f"-march=native {UNCHECKED} -disable-lifetime-markers -fno-unroll-loops"
# Large kernels of MuJoCo Warp that no test runs for long. Without optimisation they compile in
# under half the time, and run far slower.
SELDOM_RUN = re.compile(
    r"tendon|sensor|equality|limit_ball|fluid|noslip|sparse|in_order|_ray_|_src\.|^_contact_"
)


def quicker_options(name):
    """The options that change for the module `name`. Those of simstate stay as users have them."""
    if name.startswith("simstate."):
        return {}
    return {"optimization_level": 0 if SELDOM_RUN.search(name) else 1, "cpu_compiler_flags": LIGHT}


def speed_up(warp):
    """Optimises less, and has all processes and threads share their work."""
    import fcntl

    context, folder = warp._src.context, os.environ[SHARED_FOLDER]
    compile_module = context.Module._compile

    def compile_once(module, device=None, *arguments, options=None, **keywords):
        options = options or module.resolve_options(warp.config)
        name = module.get_module_identifier(options["block_dim"])
        options = options | quicker_options(module.name)
        # Whoever gets the lock second finds the module in the cache.
        with open(os.path.join(folder, f"{name}.lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return compile_module(module, device, *arguments, options=options, **keywords)

    warp.config.cpu_compiler_flags += f" {UNCHECKED}"
    context.Module._compile = compile_once
    # Warp would precompile its headers again in each thread, for over two seconds.
    context.Runtime.get_clang_pch_dir = lambda _: folder


class WarpFinder:
    """Calls `speed_up` as soon as Warp is imported."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "warp" or not (spec := PathFinder.find_spec(name, path, target)):
            return None
        execute = spec.loader.exec_module

        def execute_and_change(module):
            execute(module)
            speed_up(module)

        spec.loader.exec_module = execute_and_change
        return spec


def install():
    """Changes Warp now if it is imported already, and otherwise when it is."""
    if "warp" in sys.modules:
        speed_up(sys.modules["warp"])
    else:
        sys.meta_path.insert(0, WarpFinder)


if __name__ == "sitecustomize" and SHARED_FOLDER in os.environ:
    install()
