"""PPO's update: the epochs over a stored rollout, with every decision taken on the device."""

import copy
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

from simstate.compute.streams import Branch, CudaGraph
from simstate.vector.capture import no_waiting
from simstate.vector.task_code import TaskCode

# The settings that are tensors on the device, so that a graph follows their changes.
SCHEDULED = ("learning_rate", "entropy_coef", "clip_param", "value_loss_coef")
# rsl-rl's adaptive schedule multiplies or divides the learning rate by this, within these bounds.
_RATE_FACTOR = 1.5
_RATE_BOUNDS = (1e-5, 1e-2)
_STD = "Model/mean_policy_std"
_RATE = "Optimizer/learning_rate"


class Update:
    """The update of one `PPO`, from which it reads the networks, the storage and the settings."""

    def __init__(self, ppo: Any) -> None:
        self._ppo: Any = weakref.proxy(ppo)
        self._device = ppo.storage.rewards.device
        self._scheduled = torch.zeros(len(SCHEDULED), dtype=torch.float64, device=self._device)
        self._rates: list[Tensor] = []  # of the optimiser's groups, as the float32 that it takes
        self.last_rate = ppo.learning_rate  # as of the last update or load, to tell an assignment
        self._warm_for: Any = None
        self._graph: CudaGraph[tuple[list[str], Tensor]] | None = None

    def __call__(self, conditions: Any) -> tuple[dict[str, float], dict[str, float]]:
        """Update the networks, and return the mean losses and the statistics.

        `conditions` is all of the algorithm that a graph holds fixed, or `None` to use no graph.
        """
        ppo = self._ppo
        if ppo.learning_rate != self.last_rate:  # which a fixed schedule would not pass on
            self._set_rate(ppo.learning_rate)
        with self._numbers_on_device():
            names, values = self._run(conditions)
        losses = dict(zip(names, values.tolist(), strict=True))  # the one wait
        statistics = {name: losses.pop(name) for name in (_RATE, _STD)}
        if self._is_adaptive:
            self._set_rate(statistics[_RATE])
        statistics[_RATE] = float(ppo.optimizer.param_groups[0]["lr"])
        if ppo.rnd:
            statistics["Rnd/rnd_weight"] = ppo.rnd.weight
        return losses, statistics

    def release(self) -> None:
        """Free the graph and its memory."""
        self._warm_for = None
        self._graph = None

    @staticmethod
    def normalize(advantages: Tensor) -> Tensor:
        """Give the advantages a mean of 0 and a deviation of 1, unless there is only one."""
        if advantages.numel() == 1:
            return advantages
        return (advantages - advantages.mean()) / (advantages.std() + 1e-8)

    def _set_rate(self, rate: float) -> None:
        self._ppo.learning_rate = self.last_rate = rate
        for group in self._ppo.optimizer.param_groups:
            group["lr"] = rate

    @property
    def _is_adaptive(self) -> bool:
        return self._ppo.schedule == "adaptive" and self._ppo.desired_kl is not None

    @contextmanager
    def _numbers_on_device(self) -> Iterator[None]:
        """Send the scheduled settings to the device, and have the optimiser step there.

        It gets its own options back afterwards, so its saved state is as rsl-rl's own.
        """
        optimizer = self._ppo.optimizer
        groups = optimizer.param_groups
        numbers = [float(getattr(self._ppo, name)) for name in SCHEDULED]
        self._scheduled.copy_(torch.tensor(numbers, dtype=torch.float64), non_blocking=True)
        while len(self._rates) < len(groups):
            self._rates.append(torch.zeros((), dtype=torch.float32, device=self._device))
        for state in optimizer.state.values():
            if "step" in state:
                state["step"] = state["step"].to(self._device)
        before = [dict(group) for group in groups]
        options = {"fused": True, "capturable": self._device.type == "cuda"}
        for group, rate in zip(groups, self._rates, strict=False):
            group["lr"] = rate.fill_(group["lr"])
            group.update({name: x for name, x in options.items() if name in group})
        try:
            yield
        finally:
            for group, own in zip(groups, before, strict=True):
                group.update(own)

    def _run(self, conditions: Any) -> tuple[list[str], Tensor]:
        """Run the epochs, or replay them if the last call had the same conditions."""
        is_gloo = distributed.is_initialized() and "nccl" not in distributed.get_backend()
        if conditions is None or self._device.type != "cuda" or is_gloo:
            self.release()
            return self._train()
        if self._warm_for != (conditions, self._optimizer_conditions()):
            self.release()
            result = self._train()
            self._warm_for = (conditions, self._optimizer_conditions())
            return result
        self._graph = self._graph or self._capture()
        return self._graph.replay()

    def _optimizer_conditions(self) -> list[Any]:
        optimizer = self._ppo.optimizer
        states = (x for state in optimizer.state.values() for x in state.values())
        options = [
            {name: x for name, x in group.items() if name not in ("lr", "params")}
            for group in optimizer.param_groups
        ]
        return [optimizer, options, [x.data_ptr() for x in states if isinstance(x, Tensor)]]

    def _capture(self) -> CudaGraph[tuple[list[str], Tensor]]:
        def work() -> tuple[list[str], Tensor]:
            with no_waiting():
                return self._train()

        self._drop_autograd_graph()
        try:
            return CudaGraph(self._device, work)
        except RuntimeError as error:
            raise RuntimeError(
                f"the update cannot be captured as a CUDA graph: {TaskCode().locate(error)}\n"
                "Change that code, or set 'graph': False in the algorithm's configuration."
            ) from error

    def _drop_autograd_graph(self) -> None:
        """Replace the actor's last distribution, without a trace in the weights or the draws.

        Its autograd graph ties the parameters to the stream of an earlier update, which a capture
        must not touch.
        """
        actor = self._ppo.actor
        modes = {module: module.training for module in actor.modules()}
        with torch.random.fork_rng([self._device]), torch.no_grad():
            actor.eval()(self._ppo.storage.observations[0], stochastic_output=True)
        for module, is_training in modes.items():
            module.training = is_training

    def _train(self) -> tuple[list[str], Tensor]:
        """Run the epochs and move the normalisers. Return the results' names and their values."""
        ppo = self._ppo
        scheduled = dict(zip(SCHEDULED, self._scheduled.float(), strict=True))
        shares_weights = not set(ppo.actor.parameters()).isdisjoint(ppo.critic.parameters())
        branch = Branch(self._device, is_parallel=not shares_weights)
        batches = self._minibatches()
        losses = [
            self._step(copy.copy(batch), scheduled, branch, is_first=i == 0)
            for i, batch in enumerate(batches * ppo.num_learning_epochs)
        ]
        observations = ppo.storage.observations.flatten(0, 1)
        for model in (ppo.actor, ppo.critic, ppo.rnd) if ppo.rnd else (ppo.actor, ppo.critic):
            model.update_normalization(observations)
        means = {name: torch.stack([x[name] for x in losses]).double().mean() for name in losses[0]}
        means[_RATE] = self._scheduled[0]
        means[_STD] = ppo.actor.output_std.detach().mean().double()
        return list(means), torch.stack(list(means.values()))

    def _minibatches(self) -> list[Any]:
        """Return rsl-rl's minibatches, which are the same in every epoch."""
        ppo = self._ppo
        storage = ppo.storage
        is_recurrent = ppo.actor.is_recurrent or ppo.critic.is_recurrent
        generate = (
            storage.recurrent_mini_batch_generator if is_recurrent else storage.mini_batch_generator
        )
        batches = list(generate(ppo.num_mini_batches, 1))
        if ppo.normalize_advantage_per_mini_batch:
            for batch in batches:
                batch.advantages = self.normalize(batch.advantages)
        return batches

    def _step(
        self, batch: Any, scheduled: dict[str, Tensor], branch: Branch, is_first: bool
    ) -> dict[str, Tensor]:
        """Take one step of the optimiser, and return its losses.

        The critic's work runs beside the actor's, since much of both is too small to fill a GPU.
        """
        ppo = self._ppo
        size = batch.observations.batch_size[0]  # without the mirrored samples
        if ppo.symmetry:
            ppo.symmetry.augment_batch(batch, size)
        observations = batch.observations  # the mirror loss replaces them
        ppo.optimizer.zero_grad()
        with branch.beside():
            with self._autocast():
                losses = {"value": self._value_loss(batch, scheduled["clip_param"])}
            losses["value"].backward(scheduled["value_loss_coef"])
        with self._autocast():
            hidden = batch.hidden_states[0]
            ppo.actor(observations, masks=batch.masks, hidden_state=hidden, stochastic_output=True)
            policy = tuple(x[:size].detach() for x in ppo.actor.output_distribution_params)
            if self._is_adaptive:
                with branch.beside():
                    self._adapt_rate(batch.old_distribution_params, policy, is_first)
            losses["surrogate"] = self._surrogate_loss(batch, scheduled["clip_param"])
            losses["entropy"] = -ppo.actor.output_entropy[:size].mean()
            loss = losses["surrogate"] + scheduled["entropy_coef"] * losses["entropy"]
            if getattr(ppo.actor, "estimated_groups", None):
                losses["estimate"] = ppo.actor.estimate_loss(observations, batch.masks)
                loss = loss + ppo.actor.estimate_coef * losses["estimate"]
            if ppo.rnd:
                losses["rnd"] = ppo.rnd.compute_loss(observations[:size], batch.masks)
                loss = loss + losses["rnd"]
                ppo.rnd.optimizer.zero_grad()
            if ppo.symmetry:
                losses["symmetry"] = ppo.symmetry.compute_loss(ppo.actor, batch, size)
                if ppo.symmetry.use_mirror_loss:
                    loss = loss + ppo.symmetry.mirror_loss_coeff * losses["symmetry"]
        loss.backward()
        branch.join()
        self._apply_gradients(branch)
        return {name: x.detach() for name, x in losses.items()}

    def _autocast(self) -> torch.autocast:
        is_on = self._ppo.use_mixed_precision
        return torch.autocast(self._device.type, torch.bfloat16, enabled=is_on)

    def _value_loss(self, batch: Any, clip: Tensor) -> Tensor:
        hidden = batch.hidden_states[1]
        values = self._ppo.critic(batch.observations, masks=batch.masks, hidden_state=hidden)
        errors = (values - batch.returns).square()
        if self._ppo.use_clipped_value_loss:
            near = batch.values + (values - batch.values).clamp(-clip, clip)
            errors = errors.maximum((near - batch.returns).square())
        return errors.mean()

    def _surrogate_loss(self, batch: Any, clip: Tensor) -> Tensor:
        """Return the clipped objective's loss, for the policy of the actor's last forward pass."""
        log_probs = self._ppo.actor.get_output_log_prob(batch.actions)
        ratios = (log_probs - batch.old_actions_log_prob.squeeze(-1)).exp()
        advantages = batch.advantages.squeeze(-1)
        gains = advantages * ratios
        with torch.no_grad():  # where the clipped gain is the smaller one, it is a constant
            clipped = advantages * ratios.clamp(1 - clip, 1 + clip)
        return -torch.where(clipped < gains, clipped, gains).mean()

    def _adapt_rate(self, old: tuple[Tensor, ...], new: tuple[Tensor, ...], is_first: bool) -> None:
        """Lower the learning rate if the policy has moved too far, and raise it if too little.

        Before the first step it has not moved at all, which leaves the rate alone. TF32's rounding
        would pass for a small move there, and make each update start with too long a step.
        """
        ppo = self._ppo
        kl = ppo.actor.get_kl_divergence(old, new).mean()
        if ppo.is_multi_gpu:
            distributed.all_reduce(kl)
            kl /= ppo.gpu_world_size
        rate = self._scheduled[0]
        lower = (rate / _RATE_FACTOR).clamp(min=_RATE_BOUNDS[0])
        may_rise = not (is_first and ppo.use_tf32)
        higher = (rate * _RATE_FACTOR).clamp(max=_RATE_BOUNDS[1]) if may_rise else rate
        unless_far = torch.where((kl > 0) & (kl < ppo.desired_kl / 2), higher, rate)
        torch.where(kl > 2 * ppo.desired_kl, lower, unless_far, out=rate)
        for group_rate in self._rates:
            group_rate.copy_(rate)

    def _apply_gradients(self, branch: Branch) -> None:
        """Average the gradients over the ranks, clip each network's, and step the optimisers."""
        ppo = self._ppo
        if ppo.is_multi_gpu:
            ppo.reduce_parameters()
        with branch.beside():
            torch.nn.utils.clip_grad_norm_(ppo.actor.parameters(), ppo.max_grad_norm)
        torch.nn.utils.clip_grad_norm_(ppo.critic.parameters(), ppo.max_grad_norm)
        branch.join()
        ppo.optimizer.step()
        if ppo.rnd:
            ppo.rnd.optimizer.step()
