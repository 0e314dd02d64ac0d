"""Finds a sled's mass and friction, and its pendulum's damping, from a log of plain MuJoCo."""

import mujoco
import numpy as np
import torch

import simstate as ss

MODEL = """<mujoco><option timestep="0.005" integrator="implicitfast"/><worldbody>
  <geom type="plane" size="0 0 1" friction="0"/>
  <body name="sled" pos="0 0 0.05"><freejoint/><site name="tow"/>
    <geom type="box" size="0.3 0.3 0.05" mass="{}" friction="{}"/>
    <body pos="0 0 0.4"><joint name="swing" axis="0 1 0" damping="{}"/>
      <geom size="0.04" pos="0 0 -0.25" mass="0.3"/></body></body>
  </worldbody><actuator><motor site="tow" gear="1 0 0 0 0 0"/></actuator></mujoco>"""
TRUTH, GUESS = (2.4, 0.35, 0.02), (1.0, 0.7, 0.05)  # mass in kg, friction, damping in N m s/rad
CANDIDATES, ELITES, ROUNDS, SUBSTEPS = 128, 16, 15, 10

# The log: a start, the towing force, and the positions that followed.
model = mujoco.MjModel.from_xml_string(MODEL.format(*TRUTH))
data = mujoco.MjData(model)
data.qpos[7], data.qvel[0] = 1.0, 1.5
start = data.qpos.copy(), data.qvel.copy()
forces, log = 10 + 8 * np.sin(np.linspace(0, 9, 20))[:, None], []
for force in forces:
    data.ctrl = force
    mujoco.mj_step(model, data, SUBSTEPS)
    log.append(data.qpos.copy())

# Each env tries other physics on the same forces.
builder = ss.SceneBuilder(timestep=model.opt.timestep)
builder.option.integrator = model.opt.integrator
robot = builder.add_articulation("robot", mujoco.MjSpec.from_string(MODEL.format(*GUESS)))
sled = robot.links_map["sled"]
builder.enable(["mass", "friction"], sled)
builder.enable("damping", robot)
scene = builder.build(CANDIDATES)
logged = torch.tensor(np.array(log), dtype=torch.float32, device=scene.device)

# The cross-entropy method, on the logarithms of the three values.
rng = ss.Random(0, CANDIDATES, device=scene.device)
mean = logged.new_tensor(GUESS).log()
spread = torch.eye(3).to(mean)  # the covariance is spread.T @ spread
for i in range(ROUNDS):
    candidates = mean + rng.normal(f"round {i}", shape=len(spread)) @ spread
    mass, friction, damping = candidates.exp().T
    scene.reset()
    scene.set_mujoco_state(*start)
    sled.set_mass(mass)
    sled.set_friction(friction)
    robot.set_damping(damping[:, None])
    error = torch.zeros_like(mass)
    for force, qpos in zip(forces, logged, strict=True):
        robot.set_ctrl(force)
        scene.step(SUBSTEPS)
        error += (scene.get_mujoco_state()[0] - qpos).square().sum(dim=1)
    elites = candidates[error.argsort()[:ELITES]]  # an env that diverged is NaN, and sorts last
    mean, spread = elites.mean(dim=0), (elites - mean) / ELITES**0.5
print("mass {:.4f} kg, friction {:.4f}, damping {:.5f} N m s/rad".format(*elites[0].exp()))
