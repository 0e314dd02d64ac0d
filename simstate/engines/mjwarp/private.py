"""Every private part of MuJoCo Warp that simstate uses, replaces or launches in another way.

No other module names one. Importing this module fails, and names the part, if the installed
version lacks one.
"""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import mujoco_warp as mjw
import warp as wp

_PACKAGE = "mujoco_warp._src."


@dataclass(frozen=True)
class Part:
    """An attribute of one of MuJoCo Warp's private modules."""

    module: str
    name: str

    @property
    def owner(self) -> Any:
        """The module that has the attribute."""
        return import_module(_PACKAGE + self.module)

    def find(self) -> Any:
        """Return the attribute, or raise an `ImportError` that names it."""
        try:
            return getattr(self.owner, self.name)
        except (ImportError, AttributeError):
            raise ImportError(
                f"mujoco-warp {mjw.__version__} lacks {self.module}.{self.name}, which simstate "
                "needs. Install mujoco-warp 4.2"
            ) from None


PARTS: list[Part] = []


def _part(path: str) -> Part:
    part = Part(*path.split("."))
    part.find()
    PARTS.append(part)
    return part


def _value(path: str) -> Any:
    return _part(path).find()


def part_of(kernel: wp.Kernel) -> Part | None:
    """Return the kernel's own part or that of its factory, or `None` if it is not MuJoCo Warp's."""
    module = kernel.func.__module__
    name = kernel.func.__qualname__.partition(".")[0]
    return Part(module.removeprefix(_PACKAGE), name) if module.startswith(_PACKAGE) else None


# Functions, kernels and types that simstate calls.
vec5 = _value("types.vec5")
vec6 = _value("types.vec6")
ConstraintState = _value("types.ConstraintState")
SPARSE_MASS_BLOCK = _value("types.Q_LD_BLOCK_SPARSE")
collision_pairs = _value("io._nxn_pairid_contact")
broadphase_filter = _value("collision_driver._broadphase_filter")
seeds_mesh_extrema = _value("collision_convex.should_use_mesh_extrema")
body_poses = _value("smooth.kinematics1")
tendon_armature = _value("smooth.tendon_armature")
inertial_frames = _value("smooth._compute_body_inertial_frames")
subtree_masses = _value("set_const._subtreemass")
dof_weights = _value("set_const._finalize_dof_invweight0")
body_weights = _value("set_const._compute_body_invweight0")
ContactKeys = _value("sort._ContactKeys")
contact_keys = _value("sort._contact_keys")
contact_less = _value("sort._contact_less")
is_contact = _value("sort._is_contact")
collide = _value("collision_driver.collision")
contact_material = _value("collision_core.contact_material_params")
write_contact = _value("collision_core.write_contact")
make_frame = _value("math.make_frame")
quat_to_mat = _value("math.quat_to_mat")
ray_to_primitive = _value("ray.ray_geom")
ray_to_mesh = _value("ray.ray_mesh_with_bvh")
make_texture = _value("render_util.create_warp_texture")
texture_sampler = _value("render._make_sample_texture")
contact_force = _value("support.contact_force_fn")
mass_product = _value("support.mul_m_kernel_func")
row_product = _value("solver._sparse_row_dot")
row_force = _value("solver.constraint_row")
line_search = _value("solver.linesearch_iterative_kernel_func")
IslandProblems = _value("solver.IslandProblems")
rescale_search = _value("solver._rescale_unchanged_search")
newton_converged = _value("solver.newton_converged")

# Choices that read the batch's size, a capacity or the device, and so could change a result.
FUSED_COLLISIONS_FROM = _part("collision_convex._PACK_MIN_CONVEX_PAIRS")
SEEDS_MESH_EXTREMA = _part("collision_convex.should_use_mesh_extrema")
ON_CHIP_ROW_FACTOR = _part("solver._ONCHIP_ROW_FACTOR")
LINE_SEARCH_SETS_FORCES = _part("solver._linesearch_update_efc")
BUCKET_SORT_UP_TO = _part("sort._BUCKET_NCONMAX")

# Stages that simstate replaces.
SORT_ROWS = _part("sort.constraints")
COLLIDE = _part("collision_driver.collision")
SOLVE = _part("solver._solve")
SOLVE_SPARSE_MASS = _part("smooth._solve_LD_sparse")
SPARSE_CONTACT_ROWS = _part("constraint._efc_contact_jac_sparse")
TOUCH_SENSOR = _part("sensor._sensor_touch")
RUN_SENSORS_IF_DUE = _part("sensor._run_if_active")
CHECK_OVERFLOW = _part("forward._check_overflow_builder")

# The first launch of the stage that needs the constraints' weights.
START_OF_CONSTRAINTS = _part("constraint._zero_constraint_counts")

# Sizes that are fixed in the engine's source.
EPA_HORIZON_SIZE = _part("collision_convex.epa_horizon_size")
EPA_FACES_PER_ITERATION = _value("types.MJ_MAX_EPAFACES")
HEIGHT_FIELD_COLLISIONS = _part("collision_convex.ccd_hfield_kernel_builder")
PRISMS = _part("collision_convex.MJ_MAXCONPAIR")
PRISM_DISTANCES = _part("collision_convex.vec_maxconpair")
PRISM_VECTORS = _part("collision_convex.mat_maxconpair")


def _sums(axes: str, *paths: str) -> dict[Part, tuple[str, ...]]:
    return {_part(path): tuple(axes.split()) for path in paths}


# Kernels whose threads add to the same floats or append to the same list, by the feature of a model
# that makes them do so. Each has the axes of its launch. Threads meet along "item" and along
# "contact", which is an index into the pool, and never along "env" or "apart".
TENDON_SUMS = _sums(
    "env item",
    "smooth._joint_tendon",
    "smooth._spatial_site_tendon",
    "smooth._spatial_geom_tendon",
    "smooth._spatial_chain_tendon",
    "smooth._tendon_armature",
    "smooth._tendon_bias",
    "passive._spring_damper_tendon_passive",
    "forward._tendon_actuator_force",
    "derivative._qderiv_tendon_damping",
)
ACTUATOR_SUMS = _sums(
    "env item", "forward._qfrc_actuator", "derivative._qderiv_actuator_passive_actuation_sparse"
)
APPLIED_FORCE_SUMS = _sums("env item", "support._apply_ft_scatter")
FLUID_SUMS = _sums(
    "env item apart", "derivative._qderiv_ellipsoid_fluid", "derivative._qderiv_box_fluid"
)
IMPLICIT_SUMS = _sums("env item apart", "derivative.deriv_rne_cfrcbody_backward")
ADHESIVE_GEOM_SUMS = _sums("contact", "passive._qfrc_adhesion")
ADHESION_ACTUATOR_SUMS = _sums("apart contact item", "smooth._transmission_body_moment")
FORCE_SENSOR_SUMS = _sums("contact", "smooth._cfrc_ext_contact") | _sums(
    "env item",
    "smooth._cfrc_ext_equality",
    "smooth._cfrc_ext_tendon_constraint",
    "smooth._cfrc_ext_tendon_actuator",
    "smooth._cfrc_ext_spatial_tendon",
)
TOUCH_SENSOR_SUMS = _sums("contact apart", "sensor._sensor_touch")
CONTACT_SENSOR_SUMS = _sums("apart contact", "sensor._contact_match_builder")
TENDON_SENSOR_SUMS = _sums("env apart item", "sensor._tendon_actuator_force")
ENERGY_SENSOR_SUMS = _sums(
    "env item",
    "sensor._energy_pos_gravity",
    "sensor._energy_pos_passive_joint",
    "sensor._energy_pos_passive_tendon",
)
