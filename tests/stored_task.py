"""The tasks of the files in `stored/`. Never change them: their models are part of what they hold.

They use no `sin` or `log` of the platform's, so their bits are the same on any CPU.
"""

import gymnasium as gym
import mujoco
import torch

import simstate as ss


class Ball(ss.Task):
    timestep, substeps, episode_length = 0.01, 2, 6
    action_space = gym.spaces.Box(-1, 1, (1,))

    def build(self, builder):
        builder.add_ground(friction=0)
        self.ball = builder.add_sphere("ball", 0.1, mass=1, friction=0)
        builder.enable("force", self.ball)
        self.floor = builder.add_contact("floor", self.ball)
        self.landed = builder.add_field("landed", dtype=bool)
        self.strength = builder.add_parameter("strength", 1.0)

    def reset(self):
        self.ball.set_pose(ss.Pose(self.rng.uniform("p", [0, 0, 0.1], [0, 0, 0.11])))

    def act(self, action):
        self.ball.set_force(torch.nn.functional.pad(self.strength.value * action, (2, 0)))

    def evaluate(self):
        self.landed.set(True, mask=self.floor.touching)
        return ss.Outcome(reward=self.ball.pose.p[:, 2])

    def observe(self):
        return torch.cat([self.ball.state, self.landed.value[:, None]], dim=1)


ss.register("stored/Ball-v0", Ball)


class Winch(ss.Task):
    """A tendon lifts two weights that stand on the ground. Nothing reads their touch sensor."""

    timestep, substeps, episode_length = 0.01, 2, 6
    action_space = gym.spaces.Box(-1, 1, (1,))
    MODEL = """<mujoco>
      <default><joint type="slide"/><geom size="0.1" mass="1" condim="1"/></default>
      <worldbody><geom type="plane" size="1 1 1"/>
        <body pos="0 0 0.099"><joint name="a"/><geom/><site name="sole" size="0.2"/></body>
        <body pos="1 0 0.099"><joint name="b"/><geom/></body></worldbody>
      <tendon><fixed name="rope"><joint joint="a" coef="1"/><joint joint="b" coef="0.5"/></fixed>
      </tendon><actuator><motor tendon="rope" gear="4"/></actuator>
      <sensor><touch site="sole"/></sensor></mujoco>"""

    def build(self, builder):
        self.winch = builder.add_articulation("winch", mujoco.MjSpec.from_string(self.MODEL))

    def act(self, action):
        self.winch.set_ctrl(action)

    def evaluate(self):
        return ss.Outcome(reward=self.winch.qpos[:, 0])

    def observe(self):
        return self.winch.qpos


ss.register("stored/Winch-v0", Winch)


class Target(Ball):
    """A step succeeds if it pushes upwards. The observation has a picture of 15 bytes."""

    def build(self, builder):
        super().build(builder)
        self.pushed = builder.add_field("pushed", dtype=bool)

    def act(self, action):
        super().act(action)
        self.pushed.set(action[:, 0] > 0)

    def evaluate(self):
        return ss.Outcome(super().evaluate().reward, info={"success": self.pushed.value})

    def observe(self):
        shade = (1000 * self.ball.pose.p[:, 2]).to(torch.uint8)[:, None, None, None]
        steps = self.episode_step.to(torch.int16)
        return {"state": super().observe(), "rgb": shade.expand(-1, 1, 5, 3), "steps": -steps}


ss.register("stored/Target-v0", Target)
