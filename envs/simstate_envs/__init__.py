"""The tasks that come with simstate. Importing this registers them with Gymnasium."""

from simstate import register
from simstate_envs.ant import Ant
from simstate_envs.cartpole import Cartpole
from simstate_envs.handover import Handover
from simstate_envs.humanoid import Humanoid
from simstate_envs.peg_insertion import PegInsertion
from simstate_envs.pick_clutter import PickClutter
from simstate_envs.pick_cube import PickCube
from simstate_envs.push_cube import PushCube
from simstate_envs.quadruped import Quadruped
from simstate_envs.quadruped_rough import QuadrupedRough
from simstate_envs.scripted import scripted_action
from simstate_envs.stack_cube import StackCube

__all__ = [
    "Ant",
    "Cartpole",
    "Handover",
    "Humanoid",
    "PegInsertion",
    "PickClutter",
    "PickCube",
    "PushCube",
    "Quadruped",
    "QuadrupedRough",
    "StackCube",
    "scripted_action",
]

register("simstate/Ant-v0", Ant)
register("simstate/Cartpole-v0", Cartpole)
register("simstate/Handover-v0", Handover)
register("simstate/Humanoid-v0", Humanoid)
register("simstate/PegInsertion-v0", PegInsertion)
register("simstate/PickClutter-v0", PickClutter)
register("simstate/PickCube-v0", PickCube)
register("simstate/PushCube-v0", PushCube)
register("simstate/Quadruped-v0", Quadruped)
register("simstate/QuadrupedRough-v0", QuadrupedRough)
register("simstate/StackCube-v0", StackCube)
