"""A small terrain of every kind, and one shape of every type, which pass through each other."""

import mujoco
import numpy as np
import torch

import simstate as ss
from simstate.terrain import Blocks, Flat, Rough, Slope, Stairs, Stones, Terrain

TILES = {
    "flat": Flat(),
    "stairs": Stairs(platform=1.0),
    "pit": Stairs(platform=1.0, inverted=True),
    "hill": Slope(platform=1.0),
    "bowl": Slope(platform=1.0, inverted=True),
    "blocks": Blocks(platform=1.0),
    "rough": Rough(),
    "stones": Stones(platform=1.0),
}
TERRAIN = Terrain(list(TILES.values()), levels=2, tile_size=4.0, seed=3)
SHAPES = {
    "sphere": 'size="0.05"',
    "capsule": 'type="capsule" size="0.02 0.1" quat="1 0 1 0"',
    "box": 'type="box" size="0.1 0.04 0.02"',
    "cylinder": 'type="cylinder" size="0.08 0.02"',
    "ellipsoid": 'type="ellipsoid" size="0.09 0.06 0.03"',
    "mesh": 'type="mesh" mesh="sole"',
}
HEIGHTS = {"sphere": 0.05, "ellipsoid": 0.03} | dict.fromkeys(
    ["capsule", "box", "cylinder", "mesh"], 0.02
)
_OUTLINE = [(0.1, 0.02), (0.06, 0.04), (-0.06, 0.04), (-0.1, 0.02)]
_SOLE = [(x, s * y, z) for x, y in _OUTLINE for s in (1, -1) for z in (0.02, -0.02)]


def shapes_spec():
    bodies = "".join(
        f'<body name="{name}" pos="0 0 {2 + i}"><freejoint/>'
        f'<geom name="{name}" {shape} conaffinity="0"/></body>'
        for i, (name, shape) in enumerate(SHAPES.items())
    )
    mesh = f'<mesh name="sole" vertex="{" ".join(map(str, np.ravel(_SOLE)))}"/>'
    return mujoco.MjSpec.from_string(
        f"<mujoco><asset>{mesh}</asset><worldbody>{bodies}</worldbody></mujoco>"
    )


def shapes_on(terrain=TERRAIN, **options):
    """A builder with the terrain and the shapes, and the shapes by name."""
    builder = ss.SceneBuilder()
    builder.add_terrain(terrain, **options)
    return builder, builder.add_articulation("shapes", shapes_spec()).actors_map


def in_mujoco(builder):
    """The model and data of the C engine, in which a terrain is a height field and boxes."""
    model = builder.blueprint.compile("mujoco")[0]
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    return model, data


def middle_of(kind, level=1):
    return TERRAIN.origins[level, list(TILES).index(kind)]


def random_points(count, seed=0, reach=(4.5, 16.5)):
    """Points all over the terrain, and a little beyond."""
    return ss.Random(seed, count, device="cpu").uniform("xy", [-x for x in reach], reach)


def above(xy, height, terrain=TERRAIN):
    return torch.cat([xy, (terrain.height(xy) + height)[:, None]], dim=1)
