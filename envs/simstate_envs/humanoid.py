"""The locomotion task simstate/Humanoid-v0, on flat or rough ground."""

from pathlib import Path

from simstate.terrain import Blocks, Flat, Rough, Slope, Stairs, Terrain
from simstate_envs.walking import Walking


class Humanoid(Walking):
    """Walk on two legs, as `Walking` describes. `terrain="rough"` adds a terrain and its scan.

    `robot=` takes any biped whose legs have a hip, a knee and an ankle, such as Unitree's G1.
    """

    model = Path(__file__).parent / "models" / "humanoid.xml"
    num_legs = 2
    default_terrain = "flat"
    tilt_cost = 5.0
    min_upright = 0.6
    min_height = 0.6

    def make_terrain(self) -> Terrain:
        stairs = [Stairs((0.02, 0.15), inverted=x) for x in (False, True)]
        slopes = [Slope((0.05, 0.3), inverted=x) for x in (False, True)]
        return Terrain([Flat(), *stairs, *slopes, Blocks((0.02, 0.1)), Rough((0.02, 0.08))])

    def joint_settings(self, joint: str) -> tuple[float, float, float]:
        for leg in self.body.legs:
            if joint in leg.joints:
                is_ankle = leg.joints.index(joint) > leg.joints.index(leg.pitch_joints[1])
                gains = (0.18, 0.2) if is_ankle else (0.5, 0.5)
                return *gains, 0.15 if joint in leg.pitch_joints else 1.5
        if any(word in joint.lower() for word in ("waist", "torso", "spine")):
            return 0.5, 0.35, 2.0
        return 0.1, 0.1, 0.7
