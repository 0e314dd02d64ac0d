"""Other threads and forked processes."""

import gc
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch

from helpers import Yard, assert_same_bits, build_yard, make, play, random_actions, state_of


@contextmanager
def reading(device, *reads):
    """Calls all of `reads` over and over in a second thread, on a stream of its own."""
    is_over, has_begun, interval = threading.Event(), threading.Event(), sys.getswitchinterval()

    def read():
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            while not is_over.wait(1e-4):
                has_begun.set()
                for each in reads:
                    each()

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(read)
        try:
            has_begun.wait()
            yield
        finally:
            is_over.set()
            sys.setswitchinterval(interval)
        job.result()


def reads_of(yard):
    tip = yard.crane.links_map["tip"]
    return lambda: tip.pose, lambda: tip.jacobian, lambda: yard.crawler.mass_matrix


def size_on(physics):
    return (1024, 200) if physics["device"] == "cuda" else (4, 25)


def test_reading_from_a_second_thread_changes_no_step_of_an_env(physics):
    num_envs, steps = size_on(physics)
    env, alone = (make(Yard, num_envs, **physics) for _ in range(2))
    actions = random_actions(env, steps)
    expected = alone.reset(seed=0), play(alone, actions)
    more = env.task.observe, env.scene.snapshot, lambda: env.scene.rigid_body_state
    with reading(physics["device"], *reads_of(env.task.yard), *more):
        results = env.reset(seed=0), play(env, actions)
    assert_same_bits(results, expected)


def test_reading_from_a_second_thread_changes_no_step_of_a_scene(physics):
    num_envs, steps = size_on(physics)
    yard, alone = (build_yard(num_envs, **physics) for _ in range(2))
    with reading(physics["device"], *reads_of(yard)):
        for each in (yard, alone):
            for step in range(steps):
                each.crawler.set_ctrl([step % 3 - 1, 1])
                each.scene.step(2)
    assert_same_bits(state_of(yard.scene), state_of(alone.scene))
    assert yard.crawler.qvel.all()


def test_a_write_from_a_second_thread_is_not_masked_by_the_first_ones_scope():
    yard = build_yard(2, device="cpu")
    with ThreadPoolExecutor(1) as pool:
        with yard.scene.only([False, False]):
            job = pool.submit(yard.goal.set, [4, 5, 6])
            with pytest.raises(TimeoutError):
                job.result(0.05)
        job.result()
    assert yard.goal.value.tolist() == [[4, 5, 6]] * 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_inherited_env_says_to_spawn_and_the_child_can_make_its_own():
    env, yard = make(Yard, 4, device="cpu"), build_yard(4, device="cpu")
    env.reset(seed=0)
    torch.ones(2**20).sin()  # starts torch's threads
    if not (child := os.fork()):
        try:
            signal.alarm(30)
            uses = [env.reset, yard.scene.step, lambda: env.step(torch.zeros(4, 4))]
            for use in [*uses, *reads_of(yard)]:
                with pytest.raises(RuntimeError, match="inherited through fork.*'spawn'"):
                    use()
            env.close()
            env = yard = uses = use = None
            gc.collect()
            make(Yard, 2, device="cpu").reset()
            assert torch.ones(2**20).sin().all()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert env.step(torch.zeros(4, 4))[0]["counts"].all()
