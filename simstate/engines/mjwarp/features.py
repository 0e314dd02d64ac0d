"""The features of a model whose physics is known to be ordered. Any other withholds the guarantee.

A feature goes on these lists once the GPU's tests of the guarantee have a scene that uses it.
"""

from operator import attrgetter
from typing import Any

import mujoco
import numpy as np

ON_CHIP_DOFS = 48

# For each field that holds one of MuJoCo's enums: the enum, what a value is called, and the values.
_KINDS: dict[str, tuple[Any, str, str]] = {
    "opt.integrator": (mujoco.mjtIntegrator, "integrator", "EULER RK4 IMPLICIT IMPLICITFAST"),
    "opt.solver": (mujoco.mjtSolver, "solver", "NEWTON CG"),
    "opt.cone": (mujoco.mjtCone, "cone", "PYRAMIDAL ELLIPTIC"),
    "jnt_type": (mujoco.mjtJoint, "joint", "FREE BALL SLIDE HINGE"),
    "geom_type": (
        mujoco.mjtGeom,
        "geom",
        "PLANE HFIELD SPHERE CAPSULE ELLIPSOID CYLINDER BOX MESH",
    ),
    "eq_type": (mujoco.mjtEq, "equality", "CONNECT WELD JOINT TENDON"),
    "wrap_type": (mujoco.mjtWrap, "tendon path", "JOINT PULLEY SITE SPHERE CYLINDER SPOOL"),
    "actuator_trntype": (
        mujoco.mjtTrn,
        "transmission",
        "JOINT JOINTINPARENT SLIDERCRANK TENDON SITE BODY",
    ),
    "actuator_dyntype": (
        mujoco.mjtDyn,
        "actuator dynamics",
        "NONE INTEGRATOR FILTER FILTEREXACT MUSCLE DCMOTOR PID USER",
    ),
    "actuator_gaintype": (
        mujoco.mjtGain,
        "actuator gain",
        "FIXED AFFINE MUSCLE DCMOTOR PID USER",
    ),
    "actuator_biastype": (mujoco.mjtBias, "actuator bias", "NONE AFFINE MUSCLE DCMOTOR USER"),
    "sensor_type": (
        mujoco.mjtSensor,
        "sensor",
        "TOUCH ACCELEROMETER VELOCIMETER GYRO FORCE TORQUE MAGNETOMETER RANGEFINDER CAMPROJECTION "
        "JOINTPOS JOINTVEL TENDONPOS TENDONVEL ACTUATORPOS ACTUATORVEL ACTUATORFRC JOINTACTFRC "
        "TENDONACTFRC BALLQUAT BALLANGVEL JOINTLIMITPOS JOINTLIMITVEL JOINTLIMITFRC TENDONLIMITPOS "
        "TENDONLIMITVEL TENDONLIMITFRC FRAMEPOS FRAMEQUAT FRAMEXAXIS FRAMEYAXIS FRAMEZAXIS "
        "FRAMELINVEL FRAMEANGVEL FRAMELINACC FRAMEANGACC SUBTREECOM SUBTREELINVEL SUBTREEANGMOM "
        "INSIDESITE GEOMDIST GEOMNORMAL GEOMFROMTO CONTACT E_POTENTIAL E_KINETIC CLOCK "
        "TACTILE USER",
    ),
}
_ENABLED = mujoco.mjtEnableBit.mjENBL_ENERGY.value | mujoco.mjtEnableBit.mjENBL_INVDISCRETE.value
# The model's counts that may be other than zero, whole or by their beginnings.
_COUNTS = (
    "nB nC nD nJmom nJten nM na nactuator narena nbody nbuffer ncam nconmax nemax neq nexclude "
    "ngeom ngravcomp nhistory njmax njnt nkey nlight nmat nmocap nout npair npaths nplastic "
    "npolygonmax nq nsite ntendon ntree nu nv nwrap"
)
_COUNT_FAMILIES = "nbvh nhfield nmesh nname nnumeric nsensor nskin ntex ntuple nuser"


def unordered_features(model: mujoco.MjModel) -> list[str]:
    """Describe each feature of the model that is not on the lists."""
    option = model.opt
    found = []
    for field, (enum, what, known) in _KINDS.items():
        names = (_short(enum(value)) for value in _values(model, field))
        found += [f"the {what} type {name.lower()}" for name in names if name not in known.split()]
    flags = mujoco.mjtEnableBit.__members__.values()
    unknown = (x for x in flags if x.name.startswith("mjENBL") and x.value & ~_ENABLED)
    found += [f"the flag {_short(x).lower()}" for x in unknown if option.enableflags & x.value]
    found += [f"what MuJoCo counts as {name}" for name in _unknown_counts(model)]
    if option.solver == mujoco.mjtSolver.mjSOL_CG and model.nv > ON_CHIP_DOFS:
        found.append(f"the solver type cg with over {ON_CHIP_DOFS} degrees of freedom")
    if option.iterations == 0:
        found.append("a solver with no iterations")
    return found


def _values(model: mujoco.MjModel, field: str) -> np.ndarray:
    return np.unique(attrgetter(field)(model))


def _unknown_counts(model: mujoco.MjModel) -> list[str]:
    """Return the names of the model's counts that are not zero and not on the lists."""
    counts = (x for x in dir(model) if x.startswith("n") and isinstance(getattr(model, x), int))
    known = _COUNTS.split()
    families = tuple(_COUNT_FAMILIES.split())
    unknown = (name for name in counts if name not in known and not name.startswith(families))
    return [name for name in unknown if getattr(model, name)]


def _short(value: Any) -> str:
    """Return the name of one of MuJoCo's enum values, without its prefix."""
    return value.name.partition("_")[2]
