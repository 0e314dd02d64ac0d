"""The actor or critic of a task whose observation has pictures."""

from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import torch
from rsl_rl.models import CNNModel
from rsl_rl.modules import MLP, EmpiricalNormalization
from rsl_rl.utils import unpad_trajectories
from tensordict import TensorDict
from torch import Tensor, nn

from simstate.compute.options import positive_number, whole_number
from simstate.train.encoder import SMALLEST, Encoder
from simstate.vector.spaces import is_picture_shape

_ESTIMATOR_WIDTH = 256


class PictureModel(CNNModel):
    """A subclass of rsl-rl's `CNNModel` for an env's own pictures, of shape `(num_envs, H, W, C)`.

    Each picture has a small CNN of its own, which ends in a spatial softmax. The CNN converts its
    input itself, so a rollout keeps the pictures in their own dtype.

    An actor can also estimate the vectors that only its critic sees, and act on that estimate too.
    simstate's PPO trains it towards the true values, which teaches the CNNs what to look for.

    Args:
        obs: An example of the observation's groups.
        obs_groups: The names of the groups that each network sees.
        obs_set: Which network this is, such as "actor".
        output_dim: The length of its result.
        hidden_dims: The widths of the layers after the CNNs.
        activation: The activation of those layers.
        channels: The number of channels in each layer of a CNN.
        bfloat16: Whether the convolutions use bfloat16 on a GPU.
        estimate_coef: The weight of the estimate's error in the loss. With 0, or if the critic has
            no vector of its own, there is no estimate.
        dtypes: The name of each picture's dtype, such as "uint8". By default it is as in `obs`.
        **settings: `obs_normalization`, which is for the vectors, `distribution_cfg` and `cnns`, as
            for rsl-rl's model.

    Attributes:
        dtypes: The name of each picture's dtype.
        estimated_groups: The names of the groups that it estimates.
    """

    def __init__(
        self,
        obs: TensorDict,
        obs_groups: dict[str, list[str]],
        obs_set: str,
        output_dim: int,
        hidden_dims: Sequence[int] = (256, 256, 256),
        activation: str = "elu",
        *,
        channels: int = 32,
        bfloat16: bool = True,
        estimate_coef: float = 0.0,
        dtypes: Mapping[str, str] | None = None,
        **settings: Any,
    ) -> None:
        seen = obs_groups[obs_set]
        shapes = {name: _picture_shape(name, obs[name]) for name in seen if obs[name].ndim > 2}
        self.dtypes = {name: (dtypes or {}).get(name, _dtype_of(obs[name])) for name in shapes}
        self._shapes = shapes
        channels = whole_number("channels", channels)
        if settings.get("cnns") is None:
            settings["cnns"] = {
                name: Encoder(shape, getattr(torch, self.dtypes[name]), channels, bfloat16)
                for name, shape in shapes.items()
            }

        self.estimate_coef = positive_number("estimate_coef", estimate_coef, or_zero=True)
        privileged = obs_groups.get("critic", ()) if estimate_coef else ()
        self.estimated_groups = [x for x in privileged if x not in seen and obs[x].ndim == 2]
        network = None
        if self.estimated_groups:
            network = {
                "class_name": _EstimatingMLP,
                "estimate_dim": sum(obs[name].shape[1] for name in self.estimated_groups),
                "hidden_dims": hidden_dims,
                "activation": activation,
            }
        arguments = (obs, obs_groups, obs_set, output_dim, hidden_dims, activation)
        with redirect_stdout(None):  # it says that the CNNs are shared
            super().__init__(*arguments, network_cfg=network, **settings)

    def get_latent(self, obs: TensorDict, *arguments: Any, **options: Any) -> Tensor:
        """Return the normalised vectors and the pictures' features, side by side."""
        for name, shape in self._shapes.items():
            if (found := (_dtype_of(obs[name]), obs[name].shape[-3:])) != (
                self.dtypes[name],
                shape,
            ):
                raise ValueError(
                    f"the model takes {name!r} as {self.dtypes[name]} pictures of shape {shape}, "
                    f"and got {found[0]} of shape {tuple(found[1])}"
                )
        return super().get_latent(obs, *arguments, **options)

    def update_normalization(self, obs: TensorDict) -> None:
        """Move the normalisers of the vectors, of pictures of floats, and of what is estimated."""
        super().update_normalization(obs)
        for name, encoder in self.cnns.items():
            encoder.update_normalization(obs[name])
        if self.estimated_groups:
            self.mlp.normalizer.update(self._truth(obs))

    def estimate_loss(self, obs: TensorDict, masks: Tensor | None = None) -> Tensor:
        """Return the Huber loss of the last forward pass's estimate, in standard deviations.

        Args:
            obs: The observations of that pass, with the `estimated_groups`.
            masks: The masks of that pass, if the critic is recurrent.
        """
        truth = self._truth(obs)
        truth = truth if masks is None else unpad_trajectories(truth, masks)
        return nn.functional.huber_loss(self.mlp.estimate.float(), self.mlp.normalizer(truth))

    def _truth(self, obs: TensorDict) -> Tensor:
        return torch.cat([obs[name] for name in self.estimated_groups], dim=-1)


class _EstimatingMLP(nn.Module):
    """An MLP whose input is extended by an estimate, which a smaller one makes from that input."""

    estimate: Tensor  # of the last forward pass, and normalised

    def __init__(self, input_dim: int, output_dim: Any, estimate_dim: int, **layers: Any) -> None:
        super().__init__()
        self.normalizer = EmpiricalNormalization(estimate_dim)
        self.estimator = MLP(input_dim, estimate_dim, [_ESTIMATOR_WIDTH], layers["activation"])
        self.head = MLP(input_dim + estimate_dim, output_dim, **layers)

    @property
    def output_layer(self) -> nn.Module:
        """The last layer, whose first weights some of rsl-rl's distributions set."""
        return self.head.output_layer

    def forward(self, latent: Tensor) -> Tensor:
        self.estimate = self.estimator(latent)
        return self.head(torch.cat([latent, self.estimate], dim=-1))


def _dtype_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _picture_shape(name: str, group: Tensor) -> tuple[int, ...]:
    """Return the shape of a group in one env, or raise if the CNN cannot take it."""
    shape = tuple(group.shape[1:])
    if "." in name:
        raise ValueError(f"torch takes no '.' in a network's name, so rename the picture {name!r}")
    if not is_picture_shape(shape):
        raise ValueError(
            f"the group {name!r} has the shape {shape}, which is no picture's. A picture is "
            "(height, width, channels), with the last the smallest; permute or flatten the group"
        )
    if min(shape[:2]) < SMALLEST:
        raise ValueError(
            f"the picture {name!r} is {shape[1]} x {shape[0]} pixels, which is too small for the "
            f"CNN: it needs at least {SMALLEST} x {SMALLEST}"
        )
    return shape
