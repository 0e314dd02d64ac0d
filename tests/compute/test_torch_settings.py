"""Results do not depend on torch's global state, and memory levels off."""

import ctypes
import gc
import sys
import weakref
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
import torch
import warp as wp
from safetensors.numpy import load_file

import simstate as ss
from helpers import (
    TABLETOP,
    TASKS,
    Yard,
    assert_same_bits,
    deterministic,
    leaves,
    make,
    random_actions,
)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def default_device(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


SETTINGS = {
    "deterministic": deterministic,  # also fills `torch.empty` with NaN
    "float64": lambda: default_dtype(torch.float64),
    "other device": lambda: default_device("cuda" if torch.cuda.is_available() else "meta"),
    "inference": torch.inference_mode,
}


def run(task, **options):
    env = make(task, 3, episode_length=4, **options)
    return [env.reset(seed=0), *(env.step(action) for action in random_actions(env, 7))]


plain_run = cache(run)  # only for calls under the usual settings


@pytest.mark.grid
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("task", [Yard, *TASKS])
def test_global_settings_change_no_result(setup, task, setting):
    with SETTINGS[setting]():
        results = run(task, **setup)
    assert_same_bits(results, plain_run(task, **setup))


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("task", TABLETOP[1:])
def test_shapes_and_controllers_ignore_global_settings(device, task, setting):
    options = {"device": device, "control_mode": "pd_ee_delta_pos"}
    with SETTINGS[setting]():
        results = run(task, **options)
    assert_same_bits(results, plain_run(task, **options))


@pytest.mark.parametrize("setting", SETTINGS)
def test_snapshots_recordings_and_pictures_ignore_global_settings(device, setting, tmp_path):
    def run(folder):
        env = ss.Recorder(make(Yard, 2, device=device), folder, states=True)
        env.reset(seed=0)
        env.step(random_actions(env, 1)[0])
        env.snapshot()[[1]].save(folder / "snapshot")
        results = env.restore(ss.Snapshot.load(folder / "snapshot")), env.scene.render(size=(16, 8))
        env.close()
        return results, load_file(folder / "chunk-000000.safetensors")

    with SETTINGS[setting]():
        results = run(tmp_path / "a")
    assert_same_bits(results, run(tmp_path / "b"))


def test_grad_modes_can_alternate(setup):
    with torch.inference_mode():
        env = make(Yard, 3, episode_length=4, **setup)
        results = [env.reset(seed=0)]
    weight = torch.ones((), device=env.device, requires_grad=True)
    for step, action in enumerate(random_actions(env, 7)):
        with torch.inference_mode(step % 2 == 0):
            env.task.yard.box.set_state(env.task.yard.box.state * weight)
            env.task.bonus.set(weight - 1)
            results.append(env.step(action * weight))
    assert_same_bits(results, plain_run(Yard, **setup))
    buffers = (env.scene.rigid_body_state, env.scene.ctrl, env.task.bonus.value)
    assert not any(tensor.requires_grad for tensor in leaves((results, buffers)))


class MallocInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    ]


MALLINFO = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
needs_glibc = pytest.mark.skipif(not MALLINFO, reason="reads /proc, and needs glibc 2.33")


def memory_in_mib(device):
    """Of this process: resident on the host, allocated on the host, and held on the device.

    What is allocated shows a leak at once, while resident memory first fills its gaps. Python's
    small objects bypass malloc, and each counts as the largest that it can be.
    """
    gc.collect()
    gc.collect()  # what the finalizers let go
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()  # they hold strings
    with open("/proc/self/status") as status:
        resident = next(int(x.split()[1]) for x in status if x.startswith("VmRSS")) * 2**10
    MALLINFO.restype = MallocInfo
    heap = MALLINFO()
    allocated = heap.uordblks + heap.hblkhd + 512 * sys.getallocatedblocks()
    held = 0
    if device == "cuda":
        torch.cuda.synchronize()
        held = torch.cuda.memory_allocated() + wp.get_mempool_used_mem_current(device)
    return np.array([resident, allocated, held]) / 2**20


@needs_glibc
def test_memory_is_level_over_many_steps(physics):
    on_gpu = physics["device"] == "cuda"
    env = make("simstate/Cartpole-v0", 4096 if on_gpu else 4, **physics)
    env.reset(seed=0)
    actions, readings = random_actions(env, 100), []
    for steps in (1000, 10_000) if on_gpu else (300, 1200):
        for step in range(steps):
            env.step(actions[step % 100])
        readings.append(memory_in_mib(physics["device"]))
    assert env.episode.min() > steps / 100
    resident, allocated, held = readings[1] - readings[0]
    assert resident < 4 and held < 0.01
    assert on_gpu or allocated < steps * 300 / 2**20  # 300 bytes a step


@needs_glibc
@pytest.mark.parametrize("faults_only", [False, True])
def test_memory_is_level_while_recording(device, faults_only, tmp_path):
    """Keeping the second stretch of steps would take 75 MiB on a GPU, and 3.75 MiB on a CPU."""
    on_gpu = device == "cuda"
    env = make("simstate/Cartpole-v0", 512 if on_gpu else 128, device=device, episode_length=25)
    env = ss.Recorder(env, tmp_path, faults_only=faults_only, states=True, chunk_steps=25)
    env.reset(seed=0)
    actions, readings = random_actions(env, 100), []
    for steps in (250, 750) if on_gpu else (100, 150):
        for step in range(steps):
            env.step(actions[step % 100])
        env.flush()
        readings.append(memory_in_mib(device))
    resident, allocated, held = readings[1] - readings[0]
    assert resident < 20 and held < 0.01
    assert on_gpu or allocated < 0.75


@needs_glibc
def test_memory_is_level_over_many_builds(physics):
    on_gpu = physics["device"] == "cuda"
    builds, readings = 20 if on_gpu else 6, []
    for _ in range(4 + builds):
        env = make("simstate/Cartpole-v0", 4096 if on_gpu else 256, **physics)
        env.reset(seed=0)
        env.step(random_actions(env, 1)[0])
        engine, array = (
            weakref.ref(env.scene.simulation.engine),
            weakref.ref(env.scene.simulation.engine.renewed[0]),
        )
        env.close()
        gc.collect()
        assert engine() is None and array() is None
        if not readings:
            gc.freeze()  # spares the other collections a walk through all that is loaded
        readings.append(memory_in_mib(physics["device"]))
    resident, allocated, held = readings[-1] - readings[3]
    assert resident < 16 and held < 0.01
    assert on_gpu or allocated < 0.5 * builds


@pytest.mark.cuda
def test_a_launch_leaves_the_current_cuda_context_as_it_was():
    """Torch's current device is the current context's. With one GPU, "none" stands for another."""
    driver, own, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    rows = torch.zeros(2, 13, device="cuda")
    actor, velocity = ss.RigidBodyBuffer(rows).actor([0, 1]), torch.ones(2, 3, device="cuda")
    actor.set_linear_velocity(0 * velocity)
    assert driver.cuCtxPopCurrent_v2(ctypes.byref(own)) == 0
    try:
        actor._views["linear_velocity"]._writer(velocity, None, None, None)
        driver.cuCtxGetCurrent(ctypes.byref(context))
    finally:
        driver.cuCtxSetCurrent(own)
    assert context.value is None and rows[:, 7:10].all()


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_an_env_on_another_gpu_leaves_the_current_device_as_it_was():
    env = make(Yard, 4, device="cuda:1")
    calls = [env.reset, lambda: env.step(torch.zeros(4, 4)), env.snapshot, env.scene.render]
    for call in [lambda: env.task.yard.goal.set([1, 1, 1]), *calls, env.close]:
        assert torch.cuda.current_device() == 0
        call()
    assert torch.cuda.current_device() == 0
