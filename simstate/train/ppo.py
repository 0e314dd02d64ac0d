"""PPO with rsl-rl's models and settings, which runs as CUDA graphs and never waits for the host."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from rsl_rl import algorithms
from rsl_rl.modules import GaussianDistribution
from tensordict import TensorDict
from torch import Tensor

from simstate.compute.memory import check_fit, explain_out_of_memory
from simstate.compute.tensors import tensors_in, without_filling
from simstate.rl.rsl_rl import RslRlEnv
from simstate.train.update import SCHEDULED, Update


class PPO(algorithms.PPO):
    """A subclass of rsl-rl's PPO, whose rollout and update each replay as one CUDA graph.

    Make it with `construct_algorithm`, from the configuration that rsl-rl's own takes. It differs
    from that in one result: an episode that is cut off is valued by its final observation.

    The first call of `collect` or `update` runs its Python, and the second captures it. That
    starts over when a setting changes, except for `learning_rate`, `entropy_coef`, `clip_param` and
    `value_loss_coef`, which may follow a schedule at no cost. Recurrent models and the curiosity
    bonus are never captured, because rsl-rl's code for them waits for the host.

    Args:
        *arguments: The arguments of rsl-rl's PPO.
        graph: Whether to use CUDA graphs on a GPU. The weights are the same without them.
        use_tf32: Whether the networks' matrix products on a GPU round their inputs to TF32. That
            never affects the task's hooks.
        **settings: The settings of rsl-rl's PPO.
    """

    def __init__(
        self, *arguments: Any, graph: bool = True, use_tf32: bool = False, **settings: Any
    ) -> None:
        super().__init__(*arguments, **settings)
        self.graph = graph
        self.use_tf32 = use_tf32
        noise = self.actor.distribution
        if type(noise).sample is GaussianDistribution.sample:
            noise.sample = partial(_sample_gaussian, noise)
        self._update = Update(self)
        self._rollout: tuple[Any, Callable[[], None]] | None = None  # with its conditions

    @staticmethod
    def construct_algorithm(obs: TensorDict, env: Any, cfg: dict[str, Any], device: str) -> "PPO":
        """Make the networks, the storage and the algorithm from rsl-rl's configuration.

        The algorithm's `class_name` "PPO" means this class. A rollout that the device cannot hold
        is refused, with the memory that it needs.
        """
        steps = cfg["num_steps_per_env"]
        size = steps * sum(x[0].nbytes for x in tensors_in(obs.to_dict()))
        rollout = f"the observations of a rollout of {steps} steps"
        check_fit({rollout: size, "their minibatches": size}, env.num_envs, torch.device(device))
        if cfg["algorithm"]["class_name"] == "PPO":
            cfg = {**cfg, "algorithm": {**cfg["algorithm"], "class_name": PPO}}
        with explain_out_of_memory(rollout, env.num_envs, torch.device(device)):
            return algorithms.PPO.construct_algorithm(obs, env, cfg, device)

    def collect(self, env: RslRlEnv, *, reward_scale: float = 1.0) -> None:
        """Fill the storage with a rollout of the policy, and estimate its advantages.

        Args:
            env: The envs, which go on from where they are.
            reward_scale: A factor for the rewards from which the networks learn.
        """
        conditions = (env, reward_scale, self._conditions())
        if self._rollout is None or self._rollout[0] != conditions:
            work: Callable[[], None] = partial(self._roll_out, env, reward_scale)
            self._rollout = (conditions, env.capture(work) if self._can_capture else work)
        with torch.inference_mode(False), torch.no_grad(), without_filling():
            self._rollout[1]()
        self.storage.step = self.storage.num_transitions_per_env

    def act(self, obs: TensorDict) -> Tensor:
        """Sample an action for each env, and keep it with its value and its probability."""
        with self._precision():
            return super().act(obs)

    def process_env_step(
        self, obs: TensorDict, rewards: Tensor, dones: Tensor, extras: dict[str, Any]
    ) -> dict[str, Tensor]:
        """Store a step. A time-out earns the discounted value of `extras["final_obs"]`."""
        if "final_obs" not in extras or "time_outs" not in extras:
            return super().process_env_step(obs, rewards, dones, extras)
        timed_out = extras["time_outs"].to(self.device, torch.bool)[:, None]
        rest = torch.where(timed_out, self._value_of(extras["final_obs"].to(self.device)), 0.0)
        logged = super().process_env_step(obs, rewards, dones, {})
        self.storage.rewards[self.storage.step - 1].add_(rest, alpha=self.gamma)
        return logged

    def compute_returns(self, obs: TensorDict) -> None:
        """Estimate each stored step's advantage and return by GAE. `obs` follows the last step."""
        storage = self.storage
        discounts = self.gamma * (storage.dones == 0)
        next_values = torch.cat([storage.values[1:], self._value_of(obs)[None]])
        advantages = storage.rewards + discounts * next_values - storage.values
        decays = self.lam * discounts
        for step in reversed(range(len(advantages) - 1)):
            advantages[step].addcmul_(decays[step], advantages[step + 1])
        torch.add(advantages, storage.values, out=storage.returns)
        if not self.normalize_advantage_per_mini_batch:
            advantages = self._update.normalize(advantages)
        storage.advantages.copy_(advantages)

    def update(self) -> tuple[dict[str, float], dict[str, float]]:
        """Train the networks on the stored rollout, and then wait for the device, once.

        Returns:
            losses: The means of the losses, under rsl-rl's names, and a `PictureModel`'s
                "estimate".
            statistics: "Optimizer/learning_rate" and "Model/mean_policy_std".
        """
        conditions = self._conditions() if self._can_capture else None
        storage = self.storage
        minibatch = f"the update, whose rollout is cut into {self.num_mini_batches} minibatches"
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            without_filling(),
            self._precision(),
            explain_out_of_memory(minibatch, storage.num_envs, storage.rewards.device),
        ):
            results = self._update(conditions)
        storage.clear()
        return results

    def load(self, loaded_dict: dict[str, Any], load_cfg: Any, strict: bool) -> bool:
        """Load what `save` gave. The optimiser's groups keep the learning rates saved there."""
        rate = self.learning_rate
        result = super().load(loaded_dict, load_cfg, strict)
        if self.learning_rate != rate:
            self._update.last_rate = self.learning_rate
        return result

    def close(self) -> None:
        """Free the graphs, which must happen before a process group that they use is destroyed."""
        self._rollout = None
        self._update.release()

    @property
    def _can_capture(self) -> bool:
        is_recurrent = self.actor.is_recurrent or self.critic.is_recurrent
        return self.graph and not is_recurrent and not self.rnd

    def _conditions(self) -> list[Any]:
        """Return all that a graph holds fixed: the settings, and where the networks lie."""
        models = (self.actor, self.critic)
        settings = chain(vars(self).items(), vars(self.symmetry).items() if self.symmetry else ())
        tensors = (x for model in models for x in chain(model.parameters(), model.buffers()))
        return [
            [x for name, x in settings if _is_fixed_setting(name, x)],
            [(x.data_ptr(), x.requires_grad) for x in tensors],
            [(model, model.training) for model in models],
            self.storage,
        ]

    def _roll_out(self, env: RslRlEnv, reward_scale: float) -> None:
        self.storage.clear()
        obs = env.get_observations()
        for _ in range(self.storage.num_transitions_per_env):
            obs, reward, done, extras = env.step(self.act(obs))
            self.process_env_step(obs, reward_scale * reward, done, extras)
        self.compute_returns(obs)

    def _value_of(self, obs: TensorDict) -> Tensor:
        """Return the critic's values, and leave a recurrent one's hidden state as it was."""
        hidden = self.critic.get_hidden_state()
        with torch.no_grad(), self._precision():
            values = self.critic(obs)
        self.critic.reset(hidden_state=hidden)
        return values

    @contextmanager
    def _precision(self) -> Iterator[None]:
        matmul = torch.backends.cuda.matmul
        before = matmul.fp32_precision
        if self.use_tf32:
            matmul.fp32_precision = "tf32"
        try:
            yield
        finally:
            matmul.fp32_precision = before


def _sample_gaussian(noise: GaussianDistribution) -> Tensor:
    """Draw what `torch.normal` would, which waits for the device to check the deviations."""
    with torch.no_grad():
        return torch.randn_like(noise.mean).mul_(noise.std).add_(noise.mean)


def _is_fixed_setting(name: str, value: Any) -> bool:
    is_plain = value is None or isinstance(value, int | float | str | np.generic)
    return is_plain and not name.startswith("_") and name not in SCHEDULED
