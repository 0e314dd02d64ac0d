"""Turns a batch of pictures, in their own dtype, into a few numbers each."""

import torch
from rsl_rl.modules import CNN, EmpiricalNormalization
from torch import Tensor, nn

PATCH = 4  # pixels along each side of the squares that the first layer reads
SMALLEST = 2 * PATCH
_LARGEST_MAP = 24  # cells along the shorter side of the last layer
_MOST_ROWS = 1024  # of a rollout, for the statistics of a picture of floats
_FARTHEST = 1e4  # a float beyond this counts as this
_COLOUR_STEPS = (157, 59, 101)  # odd, so that 256 ids in a row differ in every channel


class Encoder(nn.Module):
    """A small CNN that ends in a spatial softmax, for pictures of shape `(..., H, W, C)`.

    For each of its channels it gives the x and y at which that is strongest, from -1 to 1, and its
    mean. Every op in it has a deterministic backward pass on a GPU, and none waits for the device.

    Args:
        shape: The height, width and channels of a picture.
        dtype: Its dtype. uint8 is taken for colours, floats for lengths, and the others for ids.
        channels: The number of channels in each layer.
        bfloat16: Whether the convolutions use bfloat16 on a GPU.

    Attributes:
        output_dim: The length of a picture's result.
    """

    output_channels = None  # which tells rsl-rl that the result is flat
    _grid: Tensor
    _colour_steps: Tensor

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, channels: int, bfloat16: bool
    ) -> None:
        super().__init__()
        height, width, depth = shape
        self.output_dim = 3 * channels
        self._bfloat16 = bfloat16
        self._cells = (height // PATCH, width // PATCH)
        self._holds_ids = not dtype.is_floating_point and dtype != torch.uint8
        self.normalizer = EmpiricalNormalization(shape) if dtype.is_floating_point else None

        strides = [2] if min(self._cells) > _LARGEST_MAP else [1]
        while min(self._cells) >> len(strides) > _LARGEST_MAP:
            strides.append(2)
        self.cnn = CNN(
            self._cells,
            PATCH * PATCH * depth * (len(_COLOUR_STEPS) if self._holds_ids else 1),
            output_channels=[channels] * (len(strides) + 2),
            kernel_size=[1, *[3] * len(strides), 1],
            stride=[1, *strides, 1],
            padding="zeros",
            flatten=False,
        )
        for layer in self.cnn:
            if isinstance(layer, nn.Conv2d):  # torch's own start would fade from layer to layer
                nn.init.kaiming_normal_(layer.weight)

        y, x = (torch.linspace(-1, 1, count) for count in self.cnn.output_dim)
        self.register_buffer("_grid", torch.cartesian_prod(y, x).flip(1), persistent=False)
        steps = torch.tensor(_COLOUR_STEPS, dtype=torch.uint8)
        self.register_buffer("_colour_steps", steps, persistent=False)

    def forward(self, pictures: Tensor) -> Tensor:
        """Return the features, as float32 of shape `(..., output_dim)`."""
        device = pictures.device.type
        is_half = self._bfloat16 and device == "cuda"
        # A graph must not keep autocast's copies of the weights, which change at each step.
        with torch.autocast(device, torch.bfloat16, enabled=is_half, cache_enabled=False):
            rows = pictures.reshape(-1, *pictures.shape[-3:])
            maps = self.cnn(self._patches(rows, torch.bfloat16 if is_half else torch.float32))
        with torch.autocast(device, enabled=False):
            maps = maps.to(torch.float32, memory_format=torch.contiguous_format).flatten(2)
            points = maps.softmax(dim=2) @ self._grid
            features = torch.cat([points.flatten(1), maps.mean(dim=2)], dim=1)
        return features.view(*pictures.shape[:-3], self.output_dim)

    def update_normalization(self, pictures: Tensor) -> None:
        """Move each pixel's mean and deviation towards those of a sample, if it holds floats."""
        if self.normalizer is not None:
            self.normalizer.update(_compress(pictures[:: -(-len(pictures) // _MOST_ROWS)]))

    def _patches(self, pictures: Tensor, dtype: torch.dtype) -> Tensor:
        """Return numbers near -1 to 1, with each square of pixels as the channels of one cell.

        The result has the shape `(N, C, H, W)` with its channels last in memory. A convolution of
        those many channels can use a GPU's tensor cores, which one of three cannot.
        """
        if self.normalizer is not None:
            pictures = self.normalizer(_compress(pictures))
        elif self._holds_ids:
            pictures = self._colours(pictures[..., None]).flatten(3)
        rows, columns = self._cells
        whole = pictures[:, : rows * PATCH, : columns * PATCH]
        squares = whole.reshape(whole.shape[0], rows, PATCH, columns, -1).transpose(2, 3)
        cells = squares.to(dtype, memory_format=torch.contiguous_format).flatten(3)
        if self.normalizer is None:
            cells = cells.sub_(128).mul_(1 / 64)
        return cells.permute(0, 3, 1, 2)

    def _colours(self, ids: Tensor) -> Tensor:
        """Return each id's colour, whose channels run from 0 to 255."""
        if torch.jit.is_tracing():  # ONNX does not say what an overflow of uint8 gives
            return ids.int() % 256 * self._colour_steps.int() % 256
        return ids.to(torch.uint8) * self._colour_steps


def _compress(lengths: Tensor) -> Tensor:
    """Leave small numbers nearly as they are, and take the logarithm of large ones."""
    return lengths.clamp(-_FARTHEST, _FARTHEST).asinh()
