"""A stand-in for SAPIEN's `PhysxGpuSystem`, under which ManiSkill takes its GPU code paths.

SAPIEN downloads PhysX's GPU library at run time, and needs a GPU. This has the same buffers as
plain tensors on any device, and moves them to and from one of SAPIEN's CPU systems per sub-scene.
"""

from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import sapien
import torch
from mani_skill.envs import sapien_env
from mani_skill.envs.utils.system.backend import BackendInfo
from mani_skill.utils import sapien_utils
from sapien import physx
from sapien.wrapper import urdf_loader

JOINT_BUFFERS = ("qpos", "qvel", "qacc", "qf", "target_qpos", "target_qvel")
Scene = sapien.Scene


class CudaArray:
    def __init__(self, shape, device):
        self.tensor = torch.zeros(shape, device=device)

    def torch(self):
        return self.tensor.view(self.tensor.shape)  # SAPIEN gives a new tensor each time


class SubScene(Scene):
    def __init__(self, systems):
        self.cpu = physx.PhysxCpuSystem()
        super().__init__([self.cpu])
        self.shared = systems[0]
        self.shared.scenes.append(self)

    @property
    def physx_system(self):
        return self.shared


class GpuSystem:
    row_of = {}  # the id of a body or an articulation -> its row

    def __init__(self, device):
        self.device = device.torch
        self.scenes = []
        self.offsets = {}
        self.forces_applied = 0

    def set_scene_offset(self, scene, offset):
        self.offsets[id(scene)] = np.float32(offset)

    def get_scene_offset(self, scene):
        return self.offsets[id(scene)]

    def gpu_init(self):
        """Rigid dynamics come first, and then each articulation's links, padded to the most."""
        systems = [scene.cpu for scene in self.scenes]
        self.bodies = [body for x in systems for body in x.rigid_dynamic_components]
        links = [link for x in systems for link in x.articulation_link_components]
        self.articulations = [link.articulation for link in links if link.is_root]
        self.links = [each.links for each in self.articulations]
        most_links = max(map(len, self.links), default=0)
        self.row_of.update({id(body): row for row, body in enumerate(self.bodies)})
        for row, articulation in enumerate(self.articulations):
            self.row_of[id(articulation)] = row
            for link in self.links[row]:
                self.row_of[id(link)] = len(self.bodies) + row * most_links + link.index
        rows = len(self.bodies) + len(self.articulations) * most_links
        self.cuda_rigid_body_data = CudaArray((rows, 13), self.device)
        self.cuda_rigid_body_force = CudaArray((rows, 4), self.device)
        shape = (len(self.articulations), max((x.dof for x in self.articulations), default=0))
        for name in JOINT_BUFFERS:
            setattr(self, f"cuda_articulation_{name}", CudaArray(shape, self.device))

    def buffers(self):
        return {name: x.tensor for name, x in vars(self).items() if isinstance(x, CudaArray)}

    def step(self):
        for scene in self.scenes:
            scene.cpu.timestep = self.timestep
            scene.cpu.step()

    # From the buffers to the physics.

    def _states(self, bodies):
        states = self.cuda_rigid_body_data.tensor.cpu().numpy()
        return [(body, states[self.row_of[id(body)]]) for body in bodies]

    def gpu_apply_rigid_dynamic_data(self):
        for body, state in self._states(self.bodies):
            body.entity.pose = sapien.Pose(state[:3], state[3:7])
            if not body.kinematic:
                body.linear_velocity = state[7:10]
                body.angular_velocity = state[10:]

    def gpu_apply_rigid_dynamic_force(self):
        self.forces_applied += 1

    def gpu_apply_articulation_root_pose(self):
        for root, state in self._states(links[0] for links in self.links):
            root.articulation.root_pose = sapien.Pose(state[:3], state[3:7])

    def gpu_apply_articulation_root_velocity(self):
        for root, state in self._states(links[0] for links in self.links):
            if root.joint.type != "fixed":
                root.articulation.root_linear_velocity = state[7:10]
                root.articulation.root_angular_velocity = state[10:]

    def _joint_rows(self, name):
        rows = getattr(self, f"cuda_articulation_{name}").tensor.cpu().numpy()
        return [(x, row[: x.dof]) for x, row in zip(self.articulations, rows, strict=True)]

    def _apply_joints(self, name):
        for articulation, row in self._joint_rows(name):
            setattr(articulation, name, row)

    def _apply_targets(self, name, attribute):
        for articulation, row in self._joint_rows(name):
            for joint, target in zip(articulation.active_joints, row, strict=True):
                setattr(joint, attribute, [target])

    def gpu_apply_articulation_target_position(self):
        self._apply_targets("target_qpos", "drive_target")

    def gpu_apply_articulation_target_velocity(self):
        self._apply_targets("target_qvel", "drive_velocity_target")

    # From the physics to the buffers.

    def _fetch_bodies(self, bodies):
        states = self.cuda_rigid_body_data.tensor.cpu().numpy()
        for body in bodies:
            pose = body.entity_pose
            row = [pose.p, pose.q, body.linear_velocity, body.angular_velocity]
            states[self.row_of[id(body)]] = np.concatenate(row)
        self.cuda_rigid_body_data.tensor.copy_(torch.tensor(states))

    def gpu_fetch_rigid_dynamic_data(self):
        self._fetch_bodies(self.bodies)

    def gpu_fetch_articulation_link_pose(self):
        self._fetch_bodies(link for links in self.links for link in links)

    def _fetch_joints(self, name):
        tensor = getattr(self, f"cuda_articulation_{name}").tensor
        for row, articulation in zip(tensor, self.articulations, strict=True):
            row[: articulation.dof] = torch.tensor(getattr(articulation, name))

    def __getattr__(self, name):
        verb, _, part = name.partition("_articulation_")
        if verb in ("gpu_apply", "gpu_fetch") and part in ("qpos", "qvel", "qf"):
            return partial(self._apply_joints if verb == "gpu_apply" else self._fetch_joints, part)
        if verb in ("gpu_fetch", "gpu_update"):  # the others are up to date, or never read
            return lambda: None
        raise AttributeError(name)

    def gpu_create_contact_pair_impulse_query(self, pairs):
        return SimpleNamespace(pairs=pairs, cuda_impulses=CudaArray((len(pairs), 3), self.device))

    def gpu_query_contact_pair_impulses(self, query):
        contacts = [contact for scene in self.scenes for contact in scene.cpu.get_contacts()]
        for row, (a, b) in zip(query.cuda_impulses.tensor, query.pairs, strict=True):
            impulse = sapien_utils.get_pairwise_contact_impulse(contacts, a.entity, b.entity)
            row.copy_(torch.tensor(impulse))


def stand_in(patch, device):
    """Make every ManiSkill env a GPU one, with its tensors on `device` and no renderer.

    `patch` is a function such as `setattr`.
    """
    sim_device = SimpleNamespace(is_cuda=lambda: True, torch=torch.device(device))
    backend = BackendInfo(sim_device.torch, sim_device, "physx_cuda", None, "none")
    row = property(lambda self: GpuSystem.row_of[id(self)])
    patch(sapien_env, "parse_sim_and_render_backend", lambda *_: backend)
    patch(sapien, "Scene", SubScene)
    for module in (sapien.render, urdf_loader):
        patch(module, "RenderMaterial", MagicMock())
    for name in vars(sapien.ActorBuilder):
        if name.startswith("add_") and "visual" in name:
            patch(sapien.ActorBuilder, name, lambda builder, *_, **__: builder)
    patch(physx, "PhysxGpuSystem", GpuSystem)
    patch(physx, "enable_gpu", lambda: None)
    patch(physx.PhysxRigidDynamicComponent, "gpu_pose_index", row)
    patch(physx.PhysxArticulationLinkComponent, "gpu_pose_index", row)
    patch(physx.PhysxArticulation, "gpu_index", row)
