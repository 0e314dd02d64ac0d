"""The adapter for TorchRL."""

from typing import Any

import gymnasium as gym
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Binary, Bounded, Categorical, Composite, MultiCategorical, Unbounded
from torchrl.envs import EnvBase

from simstate.compute.tensors import as_tensor
from simstate.rl.batch import Batch, Env
from simstate.vector.results import map_tensors

_FLAGS = ("done", "terminated", "truncated")


class TorchRlEnv(EnvBase):
    """An adapter that makes a simstate vector env into TorchRL's `EnvBase`.

    Its batch size is `(num_envs,)`. A step takes "action", in which discrete actions are indices
    from zero. It gives "observation", nested if that is a dict, and the task's "info". It also
    gives "reward", "done", "terminated", "truncated" and the statistics so far under "episode",
    each of shape `(num_envs, 1)`.

    An env whose episode has ended shows its final observation, and stays done with no reward until
    it is reset. `set_seed` restarts every env.

    Args:
        env: A vector env with `autoreset_mode="SameStep"`. It is reset at once.
        seed: The seed of that reset.
    """

    def __init__(self, env: Env, *, seed: int | None = None) -> None:
        batch = Batch(env, seed, "TorchRlEnv")
        super().__init__(device=batch.core.device, batch_size=torch.Size([env.num_envs]))
        self._batch = batch
        self._last: TensorDictBase | None = None  # the last step. Its `done` envs await a reset
        info, episode = batch.preview()
        self._blank = map_tensors(torch.zeros_like, {"info": info, "episode": _columns(episode)})
        self.observation_spec = self._spec_of({"observation": batch.observation, **self._blank})
        action = _action_spec(batch.action_space, self.device)
        self.action_spec = action.expand(env.num_envs, *action.shape)
        column = {"shape": (env.num_envs, 1), "device": self.device}
        self.reward_spec = Unbounded(dtype=torch.float32, **column)
        flags = {key: Categorical(2, dtype=torch.bool, **column) for key in _FLAGS}
        self.full_done_spec = Composite(flags, shape=self.batch_size, device=self.device)

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Close the wrapped env, and then this one."""
        self._batch.env.close()
        super().close(raise_if_closed=raise_if_closed)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._batch.restart(seed)
            self._last = None

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDict:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        observation = self._batch.reset(None if mask is None else mask.reshape(self.batch_size))
        if mask is None:
            self._last = None
        elif self._last is not None:
            self._last["done"] = self._last["done"] & ~mask.reshape(-1, 1)
        return self._tensordict({"observation": observation, **self._blank}).clone()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        step = self._batch.step(tensordict["action"])
        flags = dict(zip(_FLAGS, (step.done, step.terminated, step.timed_out), strict=True))
        columns = _columns({"reward": step.reward, "episode": step.episode, **flags})
        rows = {"observation": step.final_observation, "info": step.info}
        return self._hold_ends(self._tensordict(rows | columns))

    def _hold_ends(self, result: TensorDictBase) -> TensorDictBase:
        """Repeat the last result, with no reward, in the envs that are done and not yet reset.

        Otherwise a frame skip would step past an episode's end unseen.
        """
        if self._last is not None:
            result = result.where(~self._last["done"][:, 0], self._last)
        self._last = result.copy().set("reward", torch.zeros_like(result["reward"]))
        return result

    def _tensordict(self, tree: dict[Any, Any]) -> TensorDict:
        return TensorDict(tree, batch_size=self.batch_size, device=self.device)

    def _spec_of(self, tree: Any) -> Any:
        if isinstance(tree, dict):
            specs = {key: self._spec_of(item) for key, item in tree.items()}
            return Composite(specs, shape=self.batch_size, device=self.device)
        form = {"shape": tree.shape, "dtype": tree.dtype, "device": self.device}
        return Categorical(2, **form) if tree.dtype == torch.bool else Unbounded(**form)


def _columns(tree: Any) -> Any:
    """Give each tensor of shape `(num_envs,)` the shape `(num_envs, 1)`."""
    return map_tensors(lambda rows: rows[:, None], tree)


def _action_spec(space: Any, device: torch.device) -> Any:
    """Return the spec of one env's action. A discrete one is an index, not one-hot."""
    if isinstance(space, gym.spaces.Discrete):
        return Categorical(int(space.n), device=device)
    if isinstance(space, gym.spaces.MultiDiscrete):
        return MultiCategorical(torch.as_tensor(space.nvec), device=device)
    if isinstance(space, gym.spaces.MultiBinary):
        return Binary(shape=space.shape, device=device)
    dtype = torch.float32 if space.low.dtype.kind == "f" else torch.int64
    low, high = (as_tensor(bound, device, dtype) for bound in (space.low, space.high))
    return Bounded(low, high, space.shape, device=device, dtype=dtype)
