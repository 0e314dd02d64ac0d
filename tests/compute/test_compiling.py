"""A first run compiles only the kernels that it launches, side by side, and says what remains."""

import threading
import uuid

import mujoco_warp as mjw
import torch
import warp as wp

import simstate as ss
from simstate.compute import compiling
from simstate.engines.mjwarp.dispatch import Dispatcher


def new_kernel():
    """One that no cache holds."""
    value = uuid.uuid4().int % 2**30

    @wp.kernel(module="unique")
    def add(out: wp.array[int]):
        out[0] += value

    return add, value


def test_new_kernels_compile_side_by_side_under_a_bar(capsys, monkeypatch):
    (first, a), (second, b), (unused, _) = (new_kernel() for _ in range(3))
    out, both = wp.zeros(1, int, device="cpu"), threading.Barrier(2, timeout=60)
    monkeypatch.setattr(compiling, "usable_cores", lambda: 2)
    for kernel in (first, second):

        def load(*arguments, load=kernel.module.load):
            if threading.current_thread() is not threading.main_thread():
                both.wait()
            return load(*arguments)

        monkeypatch.setattr(kernel.module, "load", load)

    def stage(*_):
        for kernel, dim in ((first, 1), (second, 1), (unused, 0)):
            wp.launch(kernel, dim, [out])

    dispatcher = Dispatcher(torch.device("cpu"))
    graph = dispatcher.capture(stage, None, None)
    assert "0 of 2" in capsys.readouterr().err and not unused.module.execs
    assert out.numpy()[0] == 0
    wp.capture_launch(graph)
    assert out.numpy()[0] == a + b
    dispatcher.capture(stage, None, None)
    assert capsys.readouterr().err == ""


def test_a_mujoco_warp_step_loads_its_kernels_one_by_one(monkeypatch):
    builder, modules = ss.SceneBuilder(), []
    builder.add_ground()
    builder.add_sphere("ball", 0.1)
    engine = builder.build(1, device="cpu", engine="mujoco_warp").simulation.engine
    monkeypatch.setattr(wp, "launch", lambda kernel, **_: modules.append(kernel.module))
    engine.dispatcher.capture(mjw.step, engine.model, engine.data)
    assert len(modules) > 30 and {len(module.kernels) for module in modules} == {1}
