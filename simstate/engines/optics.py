"""What a ray tracer is told about each env, in a form that needs no engine to be loaded."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

# The kinds of light. A headlight shines along each camera's own view axis.
AMBIENT, HEADLIGHT, DIRECTIONAL, POINT = range(4)
# The columns of a light's row: its kind, its direction or position, and its colour.
LIGHT_KIND, LIGHT_VECTOR, LIGHT_COLOR = 0, 1, 4
# The bit of each channel of a picture.
RGB, DEPTH, SEGMENTATION = 1, 2, 4


class Sights(NamedTuple):
    """All that the pictures of `n` envs depend on, besides the model and the camera.

    Attributes:
        bodies: The position and wxyz quaternion of each body in the world frame, `(n, rows, 7)`.
        physics: The per-env quantities, among which are sizes and variants.
        colors: The RGBA of each body that can be painted, `(n, bodies, 4)`. With a negative alpha,
            its geoms keep their own colours.
        lights: A row for each light, `(n, lights, 7)`.
    """

    bodies: Tensor
    physics: Tensor
    colors: Tensor
    lights: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> "Sights":
        """Apply a function to each of the tensors."""
        return Sights(*map(function, self))


@dataclass(frozen=True)
class Lens:
    """A pinhole camera, in OpenCV's terms: the middle of the top left pixel is at (0, 0).

    Attributes:
        size: The width and height in pixels.
        focal: The two focal lengths, in pixels.
        center: The principal point, in pixels.
        near: The depth in metres at which things begin to show.
        far: That at which they end.
    """

    size: tuple[int, int]
    focal: tuple[float, float]
    center: tuple[float, float]
    near: float
    far: float


def built_as(name: str, numbers: Iterable[float], mount: str = "") -> str:
    """Return the name in stored files of a camera or a light, with a hash of how it was built.

    So one that a scene builds in another way takes nothing from a file of the first.
    """
    rounded = [round(float(each), 4) + 0.0 for each in numbers]  # no -0
    return f"{name}/{zlib.crc32(f'{rounded} {mount}'.encode()):08x}"
