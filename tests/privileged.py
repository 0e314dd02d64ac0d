"""A task with a group that only a critic may see."""

import simstate as ss
from simstate_envs import Cartpole


class Privileged(Cartpole):
    episode_length = 40

    def observe(self):
        return {"policy": super().observe(), "critic": self.cartpole.qpos.repeat(1, 3)}


ss.register("tests/Privileged-v0", Privileged)
