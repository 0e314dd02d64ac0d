"""`to_mujoco` gives an env that plain MuJoCo steps as the scene does."""

import mujoco
import pytest

from helpers import make

TASKS = [f"simstate/{x}-v0" for x in ("Quadruped", "QuadrupedRough", "PickClutter", "Handover")]


@pytest.mark.parametrize("task", TASKS)
def test_plain_mujoco_follows_a_shipped_task_bit_for_bit(task):
    env = make(task, 3, device="cpu")
    env.reset(seed=1)
    env.action_space.seed(0)
    for _ in range(5):
        env.step(env.action_space.sample())
    scene = env.unwrapped.scene
    model, data = scene.to_mujoco(2)
    scene.step(50)
    mujoco.mj_step(model, data, 50)
    assert data.qpos.tobytes() == scene.simulation.engine.carried["qpos"][2].numpy().tobytes()
