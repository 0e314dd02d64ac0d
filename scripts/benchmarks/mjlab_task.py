"""Times one of mjlab's velocity tasks, and prints the result as one last line of JSON.

mjlab pins its own MuJoCo Warp, so this runs in another Python environment, without simstate.
"""

import argparse
import json
import time
from importlib import import_module
from importlib.metadata import version
from typing import Any

import torch

PACKAGES = ("mjlab", "mujoco", "mujoco-warp", "warp-lang", "torch")
OPTIONS = ("iterations", "ls_iterations", "tolerance", "impratio")
CHOICES = ("solver", "cone", "integrator")


def main() -> None:
    """Time the task as the command line says, and print the rates and its settings."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ground", choices=["Flat", "Rough"], default="Flat")
    parser.add_argument("--robot", choices=["Go1", "G1"], default="Go1")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--num-envs", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=50, help="of the warm-up, and of each repeat")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()

    task = f"Mjlab-Velocity-{arguments.ground}-Unitree-{arguments.robot}"
    env = _build(task, arguments.num_envs, arguments.device)
    seconds = [_play(env, arguments.steps) for _ in range(arguments.repeats + 1)][1:]
    rates = [env.num_envs * arguments.steps / each for each in seconds]
    print(json.dumps({"rates": rates, **_describe(env, arguments.robot.lower())}))


def describe_model(model: Any) -> dict[str, Any]:
    """Return the settings and sizes that decide the cost of an `MjModel`'s physics."""
    mujoco = import_module("mujoco")
    options = {name: getattr(model.opt, name) for name in OPTIONS}
    for name in CHOICES:
        options[name] = getattr(mujoco, f"mjt{name.title()}")(int(getattr(model.opt, name))).name
    colliding = (model.geom_contype | model.geom_conaffinity) != 0
    return {
        "timestep": float(model.opt.timestep),
        "options": options,
        "dofs": int(model.nv),
        "colliding_geoms": int(colliding.sum()),
        "contact_dimensions": sorted(set(model.geom_condim[colliding].tolist())),
        "sensors": int(model.nsensor),
    }


def _build(task: str, num_envs: int, device: str) -> Any:
    """Build mjlab's env with staggered episodes, as rsl-rl's runner has them."""
    config = import_module("mjlab.tasks.registry").load_env_cfg(task)
    config.scene.num_envs = num_envs
    config.seed = 0
    env = import_module("mjlab.envs").ManagerBasedRlEnv(config, device=device)
    env.reset()
    env.episode_length_buf.random_(env.max_episode_length)
    _play(env, 1)
    return env


def _play(env: Any, steps: int) -> float:
    """Return the seconds that random actions take, from an idle device until it is idle again."""
    shape = (steps, env.num_envs, env.action_manager.total_action_dim)
    actions = 2 * torch.rand(shape, device=env.device) - 1
    _wait(actions.device)
    start = time.perf_counter()
    with torch.inference_mode():
        for action in actions:
            env.step(action)
    _wait(actions.device)
    return time.perf_counter() - start


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _describe(env: Any, robot: str) -> dict[str, Any]:
    constants = import_module(f"mjlab.asset_zoo.robots.unitree_{robot}.{robot}_constants")
    data = env.sim.wp_data
    return {
        "versions": {package: version(package) for package in PACKAGES},
        "robot": str(getattr(constants, f"{robot.upper()}_XML")),
        "num_envs": env.num_envs,
        "graph": bool(env.sim.use_cuda_graph),
        "substeps": env.cfg.decimation,
        **describe_model(env.sim.mj_model),
        "nconmax": data.naconmax // env.num_envs,
        "njmax": data.njmax,
        "terms": {
            "rewards": {name: term.weight for name, term in env.cfg.rewards.items()},
            "observations": env.observation_manager.active_terms,
            "events": env.event_manager.active_terms,
            "terminations": env.termination_manager.active_terms,
            "curriculum": list(env.cfg.curriculum),
            "metrics": list(env.cfg.metrics),
            "sensors": [sensor.name for sensor in env.cfg.scene.sensors],
        },
    }


if __name__ == "__main__":
    main()
