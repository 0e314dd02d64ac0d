"""The scenes on which the guarantee is tested: one for each kind of trap, and random ones."""

from functools import partial

import mujoco
import numpy as np

from benchmarks.scenes import SCENES, hand, table
from helpers import MODELS

Solver, Integrator = mujoco.mjtSolver, mujoco.mjtIntegrator
ELLIPTIC = mujoco.mjtCone.mjCONE_ELLIPTIC
ROUND, FLAT = ["sphere", "capsule"], ["box", "cylinder", "ellipsoid", "mesh"]
SIZES = {"sphere": ".03", "capsule": ".02 .025", "cylinder": ".03 .02"}
SENSORS = ["touch", "force", "torque", "accelerometer", "rangefinder", "gyro"]


def with_options(spec, **options):
    for name, value in options.items():
        setattr(spec.option, name, value)
    return spec


def everything(balls=0, **options):
    """Each loose ball adds six degrees of freedom to the 27 of the file."""
    spec = mujoco.MjSpec.from_file(str(MODELS / "everything.xml"))
    for i in range(balls):
        body = spec.worldbody.add_body(pos=[0.16 + 0.05 * i, -0.095, 0.025])
        body.add_freejoint()
        body.add_geom(type=mujoco.mjtGeom.mjGEOM_SPHERE)
    return with_options(spec, **options)


def crowded_table():
    """Three boxes and the sweeper make over 64 convex pairs with a fence of fixed boxes."""
    posts = (
        f'<geom type="box" size=".02 .02 .03" pos=".2 {i / 20 - 0.5} .03"/>' for i in range(20)
    )
    return table(3, extra="".join(posts))


def measured_cluster():
    """All three distance sensors look at one body of eight geoms."""
    corners = np.array(np.meshgrid(*[[-0.012, 0.012]] * 3)).reshape(3, -1).T
    balls = "".join(f'<geom size=".018" pos="{x} {y} {z}"/>' for x, y, z in corners)
    kinds = ("distance", "normal", "fromto")
    sensors = "".join(f'<{kind} geom1="bat" body2="cluster" cutoff="2"/>' for kind in kinds)
    return mujoco.MjSpec.from_string(f"""<mujoco><option timestep=".004" integrator="implicitfast"/>
      <worldbody><geom type="plane" size="1 1 1"/>
        <body name="cluster" pos="0 0 .031"><freejoint/>{balls}</body>
        <body pos="-.08 0 .03"><joint name="forth" type="slide" axis="1 0 0" damping="4"/>
          <joint name="across" type="slide" axis="0 1 0" damping="4"/>
          <geom name="bat" type="capsule" size=".015 .1" zaxis="0 1 0"/></body></worldbody>
      <actuator><position joint="forth" kp="50" ctrlrange="0 .25"/>
        <position joint="across" kp="50" ctrlrange="-.1 .1"/></actuator>
      <sensor>{sensors}</sensor></mujoco>""")


def plank_on_cells(cells=33, size=".21 .14 .015"):
    """By default the plank covers some 100 prisms of the level height field."""
    return mujoco.MjSpec.from_string(f"""<mujoco><option timestep=".005" integrator="implicitfast"/>
      <asset><hfield name="level" nrow="{cells}" ncol="{cells}" size=".8 .8 .05 .1"/></asset>
      <worldbody><geom type="hfield" hfield="level"/>
        <body name="plank" pos="0 0 .02"><freejoint/><geom type="box" size="{size}"/></body>
      </worldbody></mujoco>""")


def random_scene(seed):
    """An arm among loose objects, with its sizes on either side of each of the engine's limits."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    shapes = [*ROUND, *rng.choice(FLAT, seed % 3, replace=False)]

    def geom(place=""):
        shape = pick(*shapes)
        size = 'mesh="rock"' if shape == "mesh" else f'size="{SIZES.get(shape, ".03 .025 .02")}"'
        return f'<geom type="{shape}" {size} condim="{pick(1, 3, 3, 3, 4, 6)}" {place}/>'

    loose, links = [(1, 4), (4, 6), (4, 9), (6, 12), (6, 13), (14, 12), (14, 13)][seed % 7]
    objects = "".join(
        f'<body name="o{i}" pos="{0.09 * (i % 4) - 0.13} {0.09 * (i // 4) - 0.1} .05">'
        f'<freejoint/>{geom()}<site name="o{i}" size=".1"/></body>'
        for i in range(loose)
    )
    posts = "".join(geom(f'pos="{0.07 * i - 0.3} .26 .02"') for i in range(pick(0, 3, 24)))
    has_ball, arm = links > 4 and pick(True, False), ""
    scalars = list(range(links - 3 * has_ball))
    for i in reversed(range(links - 2 * has_ball)):
        axis = pick("0 1 0", "0 0 1")
        kind = pick(f'axis="{axis}" range="-40 40"', 'type="slide" range="-.02 .02" damping="3"')
        kind = kind if i in scalars else 'type="ball" range="0 30"'
        arm = f"""<body name="l{i}" pos=".055 0 0"><joint name="j{i}" {kind}
          frictionloss="{pick(0, 0, 0.01)}"/>{geom()}<site name="l{i}" pos="0 0 .04"/>
          {arm}</body>"""
    tendons = actuators = equalities = sensors = ""
    for t in range(pick(0, 0, 2, 4)):
        some = sorted(rng.choice(scalars, 3, replace=False))
        joints = "".join(f'<joint joint="j{i}" coef="{rng.uniform(0.2, 1)}"/>' for i in some)
        sites = "".join(f'<site site="l{i}"/>' for i in some)
        tag, path = pick(("fixed", joints), ("spatial", sites))
        tendons += f'<{tag} name="t{t}" stiffness="2" damping=".05" armature=".002">{path}</{tag}>'
        actuators += f'<position tendon="t{t}" kp="1" kv=".02"/>'
    actuators += "".join(f'<position joint="j{i}" kp="2"/>' * pick(1, 1, 3) for i in scalars[:4])
    actuators += pick("", '<motor site="l2" gear="0 1 1 0 0 0"/>')
    actuators += pick("", "", '<adhesion body="o0" ctrlrange="0 1"/>')
    equalities += pick("", '<joint joint1="j0" joint2="j1" polycoef="0 .1 0 0 0"/>')
    equalities += pick("", "", '<connect body1="o0" body2="l3" anchor="0 0 .05"/>')
    for kind in rng.choice(SENSORS, pick(0, 0, 1, 3), replace=False):
        sensors += f'<{kind} site="{pick("o0", "l1")}"/>'
    sensors += pick("", "", '<fromto body1="o0" body2="l3" cutoff="1"/><e_potential/>')
    ground = pick(*['type="plane" size="2 2 1"'] * 4, 'type="hfield" hfield="hills"')
    heights = " ".join(map(str, rng.uniform(size=81)))
    option = f"""cone="{pick("pyramidal", "elliptic")}" noslip_iterations="{pick(0, 0, 0, 2)}"
      integrator="{pick("Euler", "implicitfast", "implicitfast", "implicit", "RK4")}"
      solver="{pick("Newton", "Newton", "CG") if 6 * loose + links <= 48 else "Newton"}"
      jacobian="{pick("auto", "sparse")}" density="{pick(0, 0, 30)}" """
    return mujoco.MjSpec.from_string(f"""<mujoco><option timestep=".003" {option}/>
      <default><joint damping=".1" armature=".01"/></default>
      <asset><mesh name="rock" builtin="sphere" params="0" scale=".03 .035 .03"/>
        <hfield name="hills" nrow="9" ncol="9" size="1 1 .01 .1" elevation="{heights}"/></asset>
      <worldbody><geom {ground}/>{posts}{objects}<body pos="-.3 0 .13">{arm}</body></worldbody>
      <tendon>{tendons}</tendon><actuator>{actuators}</actuator>
      <equality>{equalities}</equality><sensor>{sensors}</sensor></mujoco>""")


KINDS = SCENES | {
    "many convex pairs": crowded_table,
    "distance sensors": measured_cluster,
    "a plank on a height field": plank_on_cells,
    "everything": everything,
    "everything, sparse": partial(everything, 4),
    "everything, elliptic": partial(everything, cone=ELLIPTIC),
    "everything, sparse, implicit": partial(everything, 4, integrator=Integrator.mjINT_IMPLICIT),
    "everything, sparse, elliptic, noslip": partial(
        everything, 4, cone=ELLIPTIC, noslip_iterations=3
    ),
    "everything, CG, RK4": partial(
        everything, solver=Solver.mjSOL_CG, integrator=Integrator.mjINT_RK4
    ),
    "a hand with noslip": lambda: with_options(hand(), noslip_iterations=3),
}
GENERATED = {f"random {seed}": partial(random_scene, seed) for seed in range(30)}
