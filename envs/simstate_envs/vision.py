"""The cameras of the arm tasks, and their observation modes, under ManiSkill's names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import simstate as ss

CHANNELS = {
    "state": (),
    "rgb": ("rgb",),
    "depth": ("depth",),
    "rgbd": ("rgb", "depth"),
    "rgb+segmentation": ("rgb", "segmentation"),
}
FRONT = {"position": (0.4, 0.0, 0.34), "target": (-0.02, 0.0, 0.08)}
WRIST = {"position": (0.07, 0.0, -0.08), "target": (0.0, 0.0, 0.05), "fov": 75.0}  # on the hand
_REPLACES = {"pose": ("position", "target"), "intrinsics": ("fov",)}
Observation = torch.Tensor | dict[str, torch.Tensor]


@dataclass(frozen=True)
class Vision:
    """What an arm task observes. The tasks take these attributes as options.

    In a visual mode, the observation is a dict. "proprioception" has what the robot knows of itself
    and of its orders, and nothing of any object. Each camera adds keys such as "front_rgb", of the
    shape `(height, width, 3)`, or with 1 for depth and segmentation. "critic" is the observation of
    the mode "state", which only a value function gets.

    Attributes:
        obs_mode: "state", "rgb", "depth", "rgbd" or "rgb+segmentation".
        camera_size: The width and height of each picture.
        cameras: Some of "front" and "wrist". A dict gives names of your own the keywords of
            `SceneBuilder.add_camera`, and changes those of these two.
    """

    obs_mode: str = "state"
    camera_size: tuple[int, int] = (128, 128)
    cameras: Sequence[str] | Mapping[str, Mapping[str, Any]] = ("front",)

    def __post_init__(self) -> None:
        if self.obs_mode not in list(CHANNELS):
            known = ", ".join(CHANNELS)
            raise ValueError(f"obs_mode must be one of {known}, got {self.obs_mode!r}")

    @property
    def critic_groups(self) -> tuple[str, ...] | None:
        """The keys of the observation that a value function sees."""
        return ("critic",) if CHANNELS[self.obs_mode] else None

    def add_cameras(
        self, builder: ss.SceneBuilder, hand: Any, front: Mapping[str, Any] = FRONT
    ) -> list[ss.Camera]:
        """Add the cameras that the mode reads. `front` says where the one of that name stands."""
        if not CHANNELS[self.obs_mode]:
            return []
        own = {"front": front, "wrist": {**WRIST, "attach": hand}}
        chosen: Any = self.cameras.split(",") if isinstance(self.cameras, str) else self.cameras
        if not isinstance(chosen, Mapping):
            chosen = {name: {} for name in chosen}
        if not chosen or not all(
            isinstance(x, Mapping) and (x or k in own) for k, x in chosen.items()
        ):
            raise ValueError(
                "cameras must name 'front' or 'wrist', or be a dict that gives other names the "
                f"keywords of add_camera; got {self.cameras!r}"
            )
        cameras = []
        for name, keywords in chosen.items():
            replaced = [key for given in keywords for key in _REPLACES.get(given, ())]
            defaults = {k: x for k, x in own.get(name, {}).items() if k not in replaced}
            options: dict[str, Any] = {"size": self.camera_size, **defaults, **keywords}
            cameras.append(builder.add_camera(name, **options))
        return cameras

    def observe(
        self, cameras: list[ss.Camera], known: list[torch.Tensor], state: list[torch.Tensor]
    ) -> Observation:
        """Join the parts of the whole `state`, or in a visual mode, those `known` and pictures."""
        if not cameras:
            return torch.cat(state, dim=1)
        groups = {"proprioception": torch.cat(known, dim=1), "critic": torch.cat(state, dim=1)}
        for camera in cameras:
            for channel in CHANNELS[self.obs_mode]:
                picture = getattr(camera, channel)
                groups[f"{camera.name}_{channel}"] = picture.view(*picture.shape[:3], -1)
        return groups
