"""Scenes beyond the shipped tasks, on which the guarantee is timed and tested."""

import math
from collections.abc import Callable
from functools import partial
from importlib.resources import files

import mujoco

_FLOOR = '<geom name="floor" type="plane" size="3 3 .1"/>'


def table(boxes: int, option: str = "", extra: str = "") -> mujoco.MjSpec:
    """Make a sweeper with three joints among loose boxes, of which every fourth lies on another.

    `option` is more attributes for the MJCF's `<option>`, and `extra` more XML for its world body.
    """
    bodies = ""
    for i in range(boxes):
        column = i - (i + 1) // 4
        is_on_top = i % 4 == 3
        x = 0.08 * (column // 4)
        y = 0.08 * (column % 4) - 0.12
        z = 0.031 + 0.061 * is_on_top
        bodies += (
            f'<body pos="{x} {y} {z}"><freejoint/><geom type="box" size=".03 .03 .03"/></body>'
        )
    return mujoco.MjSpec.from_string(f"""<mujoco model="table">
      <option timestep=".004" integrator="implicitfast" {option}/>
      <worldbody>{_FLOOR}{bodies}{extra}
        <body name="sweeper" pos="-.1 0 .04">
          <joint name="forth" type="slide" axis="1 0 0" damping="8"/>
          <joint name="across" type="slide" axis="0 1 0" damping="8"/>
          <joint name="turn" damping=".1"/>
          <geom type="box" size=".015 .1 .025"/>
        </body>
      </worldbody>
      <actuator>
        <position joint="forth" kp="80" ctrlrange="0 .35"/>
        <position joint="across" kp="80" ctrlrange="-.15 .15"/>
        <position joint="turn" kp="2" ctrlrange="-.8 .8"/>
      </actuator>
    </mujoco>""")


def hand(ball: bool = True) -> mujoco.MjSpec:
    """Make a hand with five fingers of four joints, and by default a floor and a ball to hold.

    A spatial tendon bends each finger, and a fixed one straightens it.
    """
    fingers = ""
    tendons = ""
    actuators = ""
    for f in range(5):
        links = ""
        joints = range(4)
        for j in reversed(joints):
            links = f"""<body pos="0 0 {0.028 if j else 0}"><joint name="f{f}j{j}"/>
              <geom fromto="0 0 0 0 0 .028"/><site name="f{f}s{j}" pos="-.009 0 .014"/>{links}
            </body>"""
        x = 0.05 * math.cos(0.4 * math.pi * f)
        y = 0.05 * math.sin(0.4 * math.pi * f)
        fingers += f"""<frame pos="{x} {y} .015" euler="0 0 {72 * f}">
          <site name="f{f}" pos="-.009 0 -.012"/>{links}</frame>"""
        path = "".join(f'<site site="f{f}s{j}"/>' for j in joints)
        coupled = "".join(f'<joint joint="f{f}j{j}" coef="{1 - 0.2 * j}"/>' for j in joints)
        tendons += f"""<spatial name="bend{f}" stiffness="4"><site site="f{f}"/>{path}</spatial>
          <fixed name="stretch{f}" damping=".002" range="-.5 2.5">{coupled}</fixed>"""
        actuators += f"""<motor tendon="bend{f}" ctrlrange="-6 0"/>
          <position tendon="stretch{f}" kp=".03" ctrlrange="-.5 1.5"/>"""
    held = '<body pos="0 0 .06"><freejoint/><geom type="sphere" size=".03"/></body>'
    return mujoco.MjSpec.from_string(f"""<mujoco model="hand">
      <option timestep=".005" integrator="implicitfast"/>
      <default><geom type="capsule" size=".007"/>
        <joint axis="0 -1 0" range="-15 70" damping=".015" armature=".0004"/></default>
      <worldbody><body name="palm">{fingers}</body>{(_FLOOR + held) * ball}</worldbody>
      <tendon>{tendons}</tendon><actuator>{actuators}</actuator>
    </mujoco>""")


def humanoids(hands: bool = False) -> mujoco.MjSpec:
    """Make a scene with two of MuJoCo Warp's humanoids, close enough to fall on each other."""
    scene = mujoco.MjSpec.from_string(
        f'<mujoco model="humanoids"><option timestep=".005" integrator="implicitfast"/>'
        f"<worldbody>{_FLOOR}</worldbody></mujoco>"
    )
    for i in range(2):
        one = mujoco.MjSpec.from_file(str(files("mujoco_warp") / "test_data/humanoid/humanoid.xml"))
        for name in ("integrator", "iterations", "ls_iterations"):  # or attaching warns of them
            setattr(one.option, name, getattr(scene.option, name))
        one.visual.map.zfar = scene.visual.map.zfar
        for key in one.keys:
            one.delete(key)
        for side in ("left", "right") if hands else ():
            wrist = one.body(f"hand_{side}").add_frame(pos=[0, 0, 0.04])
            wrist.attach_body(hand(ball=False).body("palm"), f"{side} ")
        scene.worldbody.add_frame(pos=[0, 0.9 * i, 0]).attach_body(one.body("torso"), f"{i} ")
    return scene


SCENES: dict[str, Callable[[], mujoco.MjSpec]] = {
    "a hand with tendons": hand,
    "6 boxes, elliptic cones": partial(table, 6, 'cone="elliptic"'),
    "two humanoids": humanoids,
    "10 boxes": partial(table, 10),
    "two humanoids with hands": partial(humanoids, hands=True),
    "25 boxes": partial(table, 25),
}
