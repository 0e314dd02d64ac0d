"""The tasks that come with simstate. Importing this registers them with Gymnasium."""

from simstate import register
from simstate_envs.ant import Ant
from simstate_envs.cartpole import Cartpole
from simstate_envs.humanoid import Humanoid
from simstate_envs.pick_cube import PickCube
from simstate_envs.push_cube import PushCube
from simstate_envs.quadruped import Quadruped
from simstate_envs.quadruped_rough import QuadrupedRough

__all__ = ["Ant", "Cartpole", "Humanoid", "PickCube", "PushCube", "Quadruped", "QuadrupedRough"]

register("simstate/Ant-v0", Ant)
register("simstate/Cartpole-v0", Cartpole)
register("simstate/Humanoid-v0", Humanoid)
register("simstate/PickCube-v0", PickCube)
register("simstate/PushCube-v0", PushCube)
register("simstate/Quadruped-v0", Quadruped)
register("simstate/QuadrupedRough-v0", QuadrupedRough)
