"""The locomotion task simstate/QuadrupedRough-v0, with a curriculum of terrain levels."""

from pathlib import Path

from simstate.terrain import Blocks, Flat, Rough, Slope, Stairs, Stones, Terrain
from simstate_envs.walking import Walking


class QuadrupedRough(Walking):
    """Trot over stairs, slopes, blocks, noise and stepping stones, as `Walking` describes.

    `robot=` takes any quadruped with three joints in each leg, such as Unitree's Go1.
    """

    model = Path(__file__).parent / "models" / "quadruped.xml"
    num_legs = 4
    default_terrain = "rough"
    tilt_cost = 0.5  # little, since it has to lean on a slope
    min_upright = 0.4
    min_height = 0.25

    def make_terrain(self) -> Terrain:
        stairs = [Stairs((0.02, 0.15), inverted=x) for x in (False, True)]
        slopes = [Slope((0.05, 0.4), inverted=x) for x in (False, True)]
        stones = Stones((0, 0.2), size=(0.8, 0.5), depth=0.15)
        return Terrain([Flat(), *stairs, *slopes, Blocks((0.02, 0.12)), Rough((0.02, 0.1)), stones])

    def joint_settings(self, joint: str) -> tuple[float, float, float]:
        swings = any(joint in leg.pitch_joints for leg in self.body.legs)
        return 1.0, 0.7, 0.05 if swings else 0.5
