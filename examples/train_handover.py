"""Trains the two arms of Handover with skrl's MAPPO, and prints their success rate as they learn.

It needs `pip install 'simstate[skrl]'` and a GPU. Run it as `python examples/train_handover.py`.
"""

import argparse
import math
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from skrl.memories.torch import RandomMemory
from skrl.multi_agents.torch.mappo import MAPPO
from skrl.resources.preprocessors.torch import RunningStandardScaler
from skrl.resources.schedulers.torch import KLAdaptiveLR
from skrl.utils.model_instantiators.torch import deterministic_model, gaussian_model

import simstate as ss
import simstate_envs  # noqa: F401
from simstate.rl import SkrlMultiAgentEnv

TASK = "simstate/Handover-v0"
ROLLOUT = 16  # steps of each env between two updates
SHOWN = ("success", "taken", "offered", "length", "return")  # means over the episodes that end


def make_learner(env: SkrlMultiAgentEnv) -> MAPPO:
    """Give each agent a policy that sees its own observation, and a critic that sees the state."""
    device = env.device
    hidden = {"name": "net", "layers": [256, 128, 64], "activations": "elu"}
    models: dict[str, Any] = {}
    for agent in env.agents:
        spaces = {"observation_space": env.observation_space(agent), "device": device}
        spaces |= {"state_space": env.state_space(agent), "action_space": env.action_space(agent)}
        seeing, judging = ([{**hidden, "input": x}] for x in ("OBSERVATIONS", "STATES"))
        policy = gaussian_model(**spaces, network=seeing, output="ACTIONS", initial_log_std=-0.4)
        value = deterministic_model(**spaces, network=judging, output="ONE")
        models[agent] = {"policy": policy, "value": value}
        for model in (policy, value):
            model.init_state_dict()

    config: dict[str, Any] = {
        "rollouts": ROLLOUT,
        "learning_epochs": 4,
        "mini_batches": 4,
        "discount_factor": 0.9,
        "gae_lambda": 0.9,
        "entropy_loss_scale": 0.01,
        "value_clip": 0.0,
        "value_loss_scale": 1.0,
        "grad_norm_clip": 1.0,
        "learning_rate_scheduler": KLAdaptiveLR,
        "learning_rate_scheduler_kwargs": {"kl_threshold": 0.015, "max_lr": 0.002},
        "experiment": {"write_interval": 0, "checkpoint_interval": 0},
    }
    sizes = {"observation": env.observation_spaces, "state": env.state_spaces}
    for name, size in (sizes | {"value": dict.fromkeys(env.agents, 1)}).items():
        config[f"{name}_preprocessor"] = RunningStandardScaler
        keywords = {agent: {"size": size[agent], "device": device} for agent in env.agents}
        config[f"{name}_preprocessor_kwargs"] = keywords
    memory = {"memory_size": ROLLOUT, "num_envs": env.num_envs, "device": device}
    return MAPPO(
        possible_agents=env.possible_agents,
        models=models,
        memories={agent: RandomMemory(**memory) for agent in env.agents},
        observation_spaces=env.observation_spaces,
        state_spaces=env.state_spaces,
        action_spaces=env.action_spaces,
        device=device,
        cfg=config,
    )


def train(env: SkrlMultiAgentEnv, learner: MAPPO, steps: int, seconds: float) -> None:
    """Run skrl's loop until either budget is spent. Report after every ten updates, and last."""
    learner.init()
    learner.enable_training_mode(True)
    observations, states = env.reset()[0], env.state()
    sums = torch.zeros(1 + len(SHOWN), device=env.device)
    start = time.perf_counter()
    for step in range(steps):
        clock = {"timestep": step, "timesteps": steps}
        with torch.no_grad():
            actions, _ = learner.act(observations, states, **clock)
            seen = {"observations": observations, "states": states, "actions": actions}
            observations, rewards, terminated, truncated, infos = env.step(actions)
            states = env.state()
            seen |= {"next_observations": observations, "next_states": states, "rewards": rewards}
            ends = {"terminated": terminated, "truncated": truncated, "infos": infos}
            learner.record_transition(**seen, **ends, **clock)
        learner.post_interaction(**clock)

        ended = infos["_final_obs"]
        sums += (torch.stack([ended, *(infos["statistics"][x] for x in SHOWN)]) * ended).sum(dim=1)
        elapsed = time.perf_counter() - start
        is_last = step + 1 == steps or elapsed > seconds
        if is_last or (step + 1) % (10 * ROLLOUT) == 0:
            means = (sums[1:] / sums[0]).tolist()  # NaN, if none has ended
            row = "  ".join(f"{name} {x:.3f}" for name, x in zip(SHOWN, means, strict=True))
            print(f"{elapsed:4.0f} s  {(step + 1) * env.num_envs:11,} env steps  {row}", flush=True)
            sums.zero_()
        if is_last:
            return


def main() -> None:
    """Train, save the learner if asked to, and evaluate it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-envs", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=6400, help="the most, of each env")
    parser.add_argument("--seconds", type=float, default=math.inf, help="the most")
    parser.add_argument("--episodes", type=int, default=1024, help="to evaluate; may be 0")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", help="default: a GPU, if there is one")
    parser.add_argument("--robot", help="a Panda's URDF or MJCF file; default: the shipped arm")
    parser.add_argument("--out", type=Path, help="a file for skrl's checkpoint")
    args = parser.parse_args()
    if args.out:  # now, or a bad path would lose the training
        args.out.parent.mkdir(parents=True, exist_ok=True)
        if args.out.is_dir():
            parser.error(f"--out must name a file, and {args.out} is a folder")

    ss.seed_everything(args.seed)
    options = {"device": args.device, "robot": args.robot}
    envs = gym.make_vec(TASK, args.num_envs, autoreset_mode="SameStep", stagger=True, **options)
    env = SkrlMultiAgentEnv(envs, seed=args.seed)
    learner = make_learner(env)
    env.connect(learner)
    train(env, learner, args.steps, args.seconds)
    if args.out:
        learner.save(args.out)
    if args.episodes:  # with the mean actions, and a seed that training did not use
        policy = env.make_policy(learner)
        print(ss.evaluate(TASK, policy, args.episodes, args.seed + 1, args.num_envs, **options))
    env.close()


if __name__ == "__main__":
    main()
