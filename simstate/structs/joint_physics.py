"""The per-env physics of an articulation's links, joints and actuators."""

from typing import Any

from torch import Tensor

from simstate.buffers.view import View
from simstate.structs.base import Struct
from simstate.structs.layout import ArticulationLayout
from simstate.structs.names import Selection


class JointPhysics(Struct):
    """The physical values of an `Articulation`. Each setter needs its `SceneBuilder.enable`."""

    _layout: ArticulationLayout

    @property
    def link_masses(self) -> Tensor:
        """Every link's mass in kg, of shape `(num_envs, len(links_map))`."""
        return self._views["link_mass"].read()

    @property
    def link_frictions(self) -> Tensor:
        """Every link's sliding friction coefficient, of shape `(num_envs, len(links_map))`."""
        return self._views["link_friction"].read()

    @property
    def damping(self) -> Tensor:
        """The joints' own damping, of shape `(num_envs, dof)`, in N m s/rad or N s/m."""
        return self._views["damping"].read()

    @property
    def armature(self) -> Tensor:
        """The inertia of each joint's rotor, of shape `(num_envs, dof)`, in kg m² or kg."""
        return self._views["armature"].read()

    @property
    def kp(self) -> Tensor:
        """Each position servo's stiffness, `(num_envs, len(actuator_names))`, in N m/rad or N/m.

        It is 0 for any other actuator.
        """
        return self._views["kp"].read()

    @property
    def kd(self) -> Tensor:
        """Each servo's velocity gain, `(num_envs, len(actuator_names))`, in N m s/rad or N s/m.

        It is a position servo's damping or a velocity servo's gain, and 0 for any other actuator.
        """
        return self._views["kd"].read()

    @property
    def link_inertia_scales(self) -> Tensor:
        """Every link's `inertia_scale`, of shape `(num_envs, len(links_map))`."""
        return self._views["link_inertia_scale"].read()

    @property
    def link_softnesses(self) -> Tensor:
        """Every link's `softness` in seconds, of shape `(num_envs, len(links_map))`."""
        return self._views["link_softness"].read()

    @property
    def friction_loss(self) -> Tensor:
        """The joints' dry friction, of shape `(num_envs, dof)`, in N m or N."""
        return self._views["friction_loss"].read()

    @property
    def stiffness(self) -> Tensor:
        """Each joint's own spring, `(num_envs, len(joint_names))`, in N m/rad or N/m."""
        return self._views["stiffness"].read()

    @property
    def joint_ranges(self) -> Tensor:
        """Each env's `joint_limits`, `(num_envs, len(joint_names), 2)`, in radians or metres."""
        return self._views["joint_range"].read()

    @property
    def gear(self) -> Tensor:
        """Each actuator's gear, which multiplies its force, `(num_envs, len(actuator_names))`."""
        return self._views["gear"].read()

    @property
    def force_limit(self) -> Tensor:
        """Each actuator's largest force, `(num_envs, len(actuator_names))`, in N m or N.

        It is the force before the gear, and infinite where there is no limit.
        """
        return self._views["force_limit"].read()

    @property
    def delay(self) -> Tensor:
        """The substeps after which a control takes effect, as floats of shape `(num_envs,)`."""
        return self._views["delay"].read()

    def set_link_masses(
        self, value: Any, *, links: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the masses of the selected links, or of all, and their inertias in proportion.

        Args:
            value: Positive masses in kg, of shape `(k,)` or `(num_envs, k)` for `k` links.
        """
        self._select("link_mass", "links", links).write(value, mask, env_ids)

    def set_link_frictions(
        self, value: Any, *, links: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the sliding friction of the selected links, or of all.

        Args:
            value: Coefficients that are not negative, of shape `(k,)` or `(num_envs, k)`.
        """
        self._select("link_friction", "links", links).write(value, mask, env_ids)

    def set_damping(
        self, value: Any, *, joints: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the damping of the selected joints, or of all.

        Args:
            value: Damping in N m s/rad or N s/m, of shape `(k,)` or `(num_envs, k)` for `k`
                degrees of freedom.
        """
        self._select("damping", "qvel", joints).write(value, mask, env_ids)

    def set_armature(
        self, value: Any, *, joints: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the rotor inertia of the selected joints, or of all.

        Args:
            value: Inertias in kg m² or kg, of shape `(k,)` or `(num_envs, k)` for `k` degrees of
                freedom.
        """
        self._select("armature", "qvel", joints).write(value, mask, env_ids)

    def set_kp(
        self, value: Any, *, actuators: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the stiffness of the selected position servos, or of all.

        Args:
            value: Gains in N m/rad or N/m, of shape `(k,)` or `(num_envs, k)` for `k` servos.
        """
        self._select("kp", "actuators", actuators).write(value, mask, env_ids)

    def set_kd(
        self, value: Any, *, actuators: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the velocity gain of the selected servos, or of all.

        Args:
            value: Gains in N m s/rad or N s/m, of shape `(k,)` or `(num_envs, k)` for `k` servos.
        """
        self._select("kd", "actuators", actuators).write(value, mask, env_ids)

    def set_link_inertia_scales(
        self, value: Any, *, links: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Scale the inertias of the selected links, or of all, and leave their masses as they are.

        Args:
            value: Positive factors, of shape `(k,)` or `(num_envs, k)` for `k` links.
        """
        self._select("link_inertia_scale", "links", links).write(value, mask, env_ids)

    def set_link_softnesses(
        self, value: Any, *, links: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the time constant of the contacts of the selected links, or of all.

        Args:
            value: Positive times in seconds, of shape `(k,)` or `(num_envs, k)` for `k` links.
        """
        self._select("link_softness", "links", links).write(value, mask, env_ids)

    def set_friction_loss(
        self, value: Any, *, joints: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the dry friction of the selected joints, or of all.

        Args:
            value: Forces in N m or N, of shape `(k,)` or `(num_envs, k)` for `k` degrees of
                freedom.
        """
        self._select("friction_loss", "qvel", joints).write(value, mask, env_ids)

    def set_stiffness(
        self, value: Any, *, joints: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the springs of the selected joints, or of all, which pull towards their `springref`.

        Args:
            value: Stiffness in N m/rad or N/m, of shape `(k,)` or `(num_envs, k)` for `k` joints.
        """
        self._select("stiffness", "joints", joints).write(value, mask, env_ids)

    def set_joint_ranges(
        self, value: Any, *, joints: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the limits of the selected joints, or of all. Each must have limits in its file.

        Args:
            value: Lower and upper limits in radians or metres, of shape `(k, 2)` or
                `(num_envs, k, 2)` for `k` joints.
        """
        self._select("joint_range", "joints", joints).write(value, mask, env_ids)

    def set_gear(
        self, value: Any, *, actuators: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the gear of the selected actuators, or of all.

        A servo's target, gains and limits are its motor's, which turns `gear` times as far as the
        joint does.

        Args:
            value: Ratios, of shape `(k,)` or `(num_envs, k)` for `k` actuators.
        """
        self._select("gear", "actuators", actuators).write(value, mask, env_ids)

    def set_force_limit(
        self, value: Any, *, actuators: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the largest force of the selected actuators, or of all.

        The force that a speed limit leaves at any speed changes in proportion.

        Args:
            value: Positive forces in N m or N, of shape `(k,)` or `(num_envs, k)` for `k`
                actuators.
        """
        self._select("force_limit", "actuators", actuators).write(value, mask, env_ids)

    def set_delay(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Delay the controls of all the servos and motors that were added with a `max_delay`.

        Args:
            value: Whole substeps up to `max_delay`, as one number or of shape `(num_envs,)`.
        """
        self._views["delay"].write(value, mask, env_ids)

    def _select(self, part: str, columns: str, selection: Selection) -> View:
        return self._layout.columns[columns].select(self._views[part], selection)
