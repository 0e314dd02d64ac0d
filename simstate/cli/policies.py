"""What acts in the task that `simstate view` shows: zeros, random draws, or a trained policy."""

import math
import shlex
import warnings
from collections.abc import Container, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from simstate.compute.installation import needs_extra
from simstate.evaluation.policy import Policy, as_rsl_rl_does, has_memory
from simstate.random.generator import Random
from simstate.rl.actions import for_learner
from simstate.rl.groups import groups_for_rsl_rl
from simstate.train.policy import actor_of, load_checkpoint, warn_of_changes
from simstate.vector.actions import nearest_actions, random_steps
from simstate.vector.env import TaskVectorEnv
from simstate.verification.model import is_model

ACTIONS = ("zero", "random")


def simple_policy(env: TaskVectorEnv, actions: str | None, seed: int) -> Policy:
    """Return a policy of one of the `ACTIONS`, by default those that are nearest to zero."""
    space = env.single_action_space
    if actions == "random":
        draws = random_steps(Random(seed, env.num_envs, device=env.device), space)
        return lambda observation: next(draws)
    zeros = nearest_actions(space, 0, (env.num_envs,), env.device)
    return lambda observation: zeros


class TrainedPolicy:
    """The policy of a training run.

    Args:
        path: The run's folder, or its checkpoint.
        task_id: The task that it is to act in, which must be the run's.

    Attributes:
        options: The run's options of the task and the env.
    """

    def __init__(self, path: str, task_id: str) -> None:
        self._path = path
        self._checkpoint = checkpoint = load_checkpoint(path)
        if checkpoint.plan.task != task_id:
            raise ValueError(f"the run in {path} is of {checkpoint.plan.task}, not {task_id}")
        self.options: dict[str, Any] = checkpoint.plan.options | {
            "stagger": False,
            "render_mode": None,
        }
        if checkpoint.interface and (wrappers := checkpoint.interface.wrappers):
            warnings.warn(
                f"the run's script wrapped its env in {', '.join(wrappers)}, and this command "
                "does not, so the policy may act otherwise; to watch it with them, make the env "
                "in a script with render_mode='human'",
                stacklevel=1,
            )
        with needs_extra("--policy", "rsl-rl"):
            import_module("rsl_rl.models")
        self._actor: Any = actor_of(checkpoint, path)

    @contextmanager
    def naming_moved_models(self, given: Container[str]) -> Iterator[None]:
        """Have a missing model of the run say which option replaces it, unless that is `given`."""
        try:
            yield
        except FileNotFoundError:
            for name, value in self.options.items():
                if name not in given and is_model(value) and not Path(value).exists():
                    raise FileNotFoundError(
                        f"the run in {self._path} was trained with {value}, which is not there; "
                        f"name that file with --option {shlex.quote(f'{name}=PATH')}"
                    ) from None
            raise

    def bind(self, env: TaskVectorEnv, observation: Any) -> Policy:
        """Return the function that gives an env its mean actions. Raise if the sizes differ."""
        space, to_env = for_learner(env.single_action_space, env.device)
        self._check_sizes(observation, math.prod(space.shape))
        warn_of_changes(self._checkpoint, env)
        actor = self._actor.to(env.device)

        def act(observation: Any) -> Any:
            if has_memory(actor):
                actor.reset(env.episode_step == 0)
            return to_env(as_rsl_rl_does(actor, observation, space))

        return act

    def _check_sizes(self, observation: Any, num_actions: int) -> None:
        networks = self._checkpoint.networks
        shapes = {name: list(x.shape[1:]) for name, x in groups_for_rsl_rl(observation).items()}
        problems = [
            f"it sees {name!r} of shape {networks.obs_shapes[name]}, and the env gives "
            f"{shapes.get(name, 'no such group')}"
            for name in (networks.obs_groups or {})["actor"]
            if shapes.get(name) != networks.obs_shapes[name]
        ]
        if networks.num_actions != num_actions:
            problems.append(
                f"it gives {networks.num_actions} actions, and the env takes {num_actions}"
            )
        if problems:
            raise ValueError(f"the policy in {self._path} does not fit: {'; '.join(problems)}")
