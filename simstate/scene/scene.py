"""A built batch of envs, as its user sees it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import mujoco
import numpy as np
import torch
from torch import Tensor

from simstate.buffers.context import LINKS
from simstate.compute.options import whole_number
from simstate.compute.unfused import Access, unfused
from simstate.rendering.viewpoint import resolve_size
from simstate.scene import plain
from simstate.scene.simulation import Simulation
from simstate.scene.snapshot import Snapshot
from simstate.sensors.camera import Camera, Cameras
from simstate.sensors.contact import Contact, Contacts
from simstate.sensors.site import Site, Sites
from simstate.storage.files import PathLike
from simstate.structs.articulation import Articulation
from simstate.structs.bodies import Actor
from simstate.structs.fields import Field, Parameter
from simstate.structs.names import Names


class Scene:
    """A batch of envs with the same model, which step together. `SceneBuilder.build` returns one.

    Attributes:
        num_envs: The number of envs.
        engine: "mujoco" or "mujoco_warp".
        device: The torch device of every tensor.
        backend: "warp" or "torch", which is what the setters run.
        timestep: The seconds in one substep.
        guarantee: How exactly the physics repeats, as a `Guarantee`.
        guarantee_reason: Why it has that guarantee.
        body_names: The name of each of an env's rows in `rigid_body_state`.
        num_bodies: The number of those rows.
        actors: The `Actor`s by name.
        articulations: The `Articulation`s by name.
        fields: The `Field`s by name.
        parameters: The `Parameter`s by name.
        sites: The `Site`s by name.
        contacts: The `Contact`s by name.
        cameras: The `Camera`s by name.
    """

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation  # for the rest of simstate, and not for users
        self._context = simulation.context
        self._buffers = simulation.buffers
        self._stepper = simulation.stepper
        self.num_envs = simulation.num_envs
        self.engine = simulation.provenance.engine
        self.device = simulation.device
        self.backend = simulation.context.backend
        self.timestep = simulation.timestep
        self.guarantee = simulation.engine.guarantee
        self.guarantee_reason = simulation.engine.guarantee_reason
        self.body_names = simulation.body_names
        self.num_bodies = len(self.body_names)

        contents = simulation.contents
        sensors = simulation.sensors
        self.actors: Mapping[str, Actor] = _named("actor", contents.actors)
        self.articulations: Mapping[str, Articulation] = _named(
            "articulation", contents.articulations
        )
        self.fields: Mapping[str, Field] = _named("field", contents.fields)
        self.parameters: Mapping[str, Parameter] = _named("parameter", contents.parameters)
        self.sites: Mapping[str, Site] = _named("site", sensors.of(Sites).handles)
        self.contacts: Mapping[str, Contact] = _named("contact", sensors.of(Contacts).handles)
        self.cameras: Mapping[str, Camera] = _named("camera", sensors.of(Cameras).handles)

    @property
    def rigid_body_state(self) -> Tensor:
        """The live buffer of every body's `state`, of shape `(num_envs * num_bodies, 13)`.

        Its rows go env by env, in the order of `body_names`, in the world frame and SI units.
        """
        with self._context.lock:
            self._stepper.make_current(LINKS)
            return self._share(self._buffers.bodies).flatten(0, 1)

    @property
    def qpos(self) -> Tensor:
        """The live buffer of every articulation's `qpos`, `(num_envs, n)`, in radians or metres.

        The articulations lie side by side, in the order of adding.
        """
        return self._share(self._buffers.qpos)

    @property
    def qvel(self) -> Tensor:
        """The live buffer of every articulation's `qvel`, `(num_envs, n)`, in rad/s or m/s."""
        return self._share(self._buffers.qvel)

    @property
    def ctrl(self) -> Tensor:
        """The live buffer of every articulation's `ctrl`, of shape `(num_envs, n)`."""
        with self._context.lock:
            return self._context.lend(self._buffers.ctrl)

    @property
    @unfused(Access.READS)
    def time(self) -> Tensor:
        """The seconds simulated since each env's last reset, of shape `(num_envs,)`."""
        with self._context.lock:
            return self._stepper.engine.carried["time"].to(torch.float32, copy=True)

    @property
    def gravity(self) -> Tensor:
        """A copy of each env's gravity, of shape `(num_envs, 3)`, in m/s² and world axes."""
        return self.simulation.quantities["gravity"].read()

    def set_gravity(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Set the gravity of the envs in the bool `mask`, or those at `env_ids`, or else of all.

        It needs `builder.enable("gravity")`.

        Args:
            value: Accelerations in m/s² and world axes, of shape `(3,)` or `(num_envs, 3)`.
        """
        self.simulation.quantities["gravity"].write(value, mask, env_ids)

    def get_mujoco_state(self) -> tuple[Tensor, Tensor]:
        """Read the free bodies and the joints in MuJoCo's own order and frames.

        The actors and articulations lie side by side in the order of adding, each as in its file.
        A free body has its position and wxyz quaternion, and then its linear velocity in world
        axes and its angular velocity in its own. Kinematic actors and fixed bases have no entries.

        Returns:
            Copies of `qpos` and `qvel` in SI units, as float32 of shapes `(num_envs, nq)` and
                `(num_envs, nv)`.
        """
        with self._context.lock:
            return self.simulation.coordinates.read()

    def set_mujoco_state(
        self, qpos: Any, qvel: Any, *, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Write the free bodies and the joints of the selected envs, or all, as MuJoCo has them.

        The order and frames are those of `get_mujoco_state`. The C engine keeps float64 values.

        Args:
            qpos: Positions in metres and radians, of shape `(nq,)` or `(num_envs, nq)`.
            qvel: Velocities in m/s and rad/s, of shape `(nv,)` or `(num_envs, nv)`.
            mask: A bool for each env, of shape `(num_envs,)`.
            env_ids: The positions of some envs, in place of `mask`.
        """
        with self._context.lock:
            self.simulation.coordinates.write(qpos, qvel, mask, env_ids, self._context.scope)

    def to_mujoco(self, env_id: int = 0) -> tuple[mujoco.MjModel, mujoco.MjData]:
        """Copy one env into a plain MuJoCo model, which takes about as long as a build's compile.

        The model has the env's own masses, frictions, gains, sizes, variants and colours. With the
        engine "mujoco", `mujoco.mj_step` then gives the bits of `step`. An actor's body has the
        actor's name, and the parts of an articulation are named as in "robot/knee".

        Args:
            env_id: The position of the env in the batch.

        Returns:
            An `MjModel` and an `MjData` that share nothing with the scene. The data has the env's
                whole state, and what `mujoco.mj_forward` computes from it.
        """
        return plain.to_mujoco(self.simulation, env_id)

    def save_mjcf(self, path: PathLike, env_id: int = 0) -> None:
        """Write the model of `to_mujoco` as an MJCF file, with its state as the keyframe "state".

        Meshes, textures and height fields go into the folder "assets" beside the file, which
        several files can share. An error leaves both as they were.

        Args:
            path: A name that ends in ".xml", whose folder is made if it is missing. A file that
                is there is replaced only if it is an earlier save that was not edited.
            env_id: The position of the env in the batch.
        """
        plain.save_mjcf(self.simulation, path, env_id)

    def step(self, substeps: int = 1) -> None:
        """Advance every env by `substeps` timesteps.

        An env that overflows a capacity becomes NaN. The error comes from this call on a CPU. On a
        GPU it comes from the first `step` after the GPU has got that far, or from `check`. So does
        the error for a bad id or value that a setter got in a CUDA tensor.
        """
        with self._context.lock:
            self.simulation.refuse_in_hook("step")
            self.simulation.step_alone(whole_number("substeps", substeps))

    def reset(self, *, mask: Any = None, env_ids: Any = None, persistent: bool = False) -> None:
        """Return the selected envs, or all, to the state of new ones.

        Args:
            mask: A bool for each env, of shape `(num_envs,)`.
            env_ids: The positions of some envs, in place of `mask`.
            persistent: Whether to reset the persistent fields too.
        """
        with self._context.lock:
            self.simulation.refuse_in_hook("reset")
            self.simulation.reset_alone(self.simulation.select("reset", mask, env_ids), persistent)

    def snapshot(self) -> Snapshot:
        """Copy all that the scene's future depends on, and keep it on the scene's device."""
        with self._context.lock:
            self.simulation.refuse_in_hook("snapshot")
            return self.simulation.state.snapshot()

    def restore(
        self, snapshot: Snapshot, *, mask: Any = None, env_ids: Any = None, only: str | None = None
    ) -> None:
        """Write a snapshot's rows into the selected envs, or all, as a setter would.

        The parameters are restored too if there is no selection.

        Args:
            snapshot: One row for all the selected envs, or a row for each.
            mask: A bool for each env, of shape `(num_envs,)`.
            env_ids: The positions of some envs, in place of `mask`.
            only: "motion" takes the poses, velocities, joints and controls alone, by name, from a
                snapshot of any model, engine or task. Per-env physics, fields and parameters stay,
                and the time and the sensors' memory start anew. "episode" takes those two and the
                fields as well.
        """
        with self._context.lock:
            self.simulation.refuse_in_hook("restore")
            self.simulation.state.restore(snapshot, mask, env_ids, only=only)
            self._stepper.update_shared_buffers()

    def render(self, env_ids: Any = 0, *, size: tuple[int, int] | None = None) -> np.ndarray:
        """Draw one env, or a grid of several, which waits for the device.

        Args:
            env_ids: The position of an env, or a list, slice or bool mask of several.
            size: The width and height in pixels of each env's picture.

        Returns:
            An RGB picture, as uint8 of shape `(height, width, 3)`.
        """
        size = None if size is None else resolve_size(size)
        return self.simulation.renderer.draw_grid(self.simulation.poses_to_draw(env_ids), size)

    def only(self, mask: Any) -> AbstractContextManager[None]:
        """Confine the writes inside a `with` block to some envs. Such blocks can be nested.

        Args:
            mask: A bool for each env, of shape `(num_envs,)`, true where writes may land.
        """
        return self._context.only(mask)

    def check(self) -> None:
        """Wait for the device, and raise for bad input in CUDA tensors or an overflow in a step."""
        with self._context.lock:
            self.simulation.check()

    def overflows(self) -> dict[str, list[int]]:
        """List, for each capacity that has ever been too small, the envs that found it so.

        It waits for the device.
        """
        return self._stepper.engine.overflows.ever()

    def close(self) -> None:
        """Free the engine now, and not when the scene is collected. It raises as `step` does."""
        if self._context.lock.is_inherited:
            return  # the engine is the parent's to free
        with self._context.lock:
            self.simulation.close()

    def _share(self, buffer: Tensor) -> Tensor:
        with self._context.lock:
            self._stepper.note_sharing()
            return self._context.lend(buffer)


def _named(kind: str, handles: Mapping[str, Any]) -> Names[Any]:
    return Names("the scene", kind, handles)
