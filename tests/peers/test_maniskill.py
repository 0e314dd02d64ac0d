"""ManiSkill's own envs and structs with our setters, against twins that keep ManiSkill's."""

import inspect
import re
from contextlib import nullcontext
from itertools import product

import gymnasium as gym
import mani_skill.envs
import numpy as np
import pytest
import sapien
import torch
from mani_skill.envs.sapien_env import BaseEnv
from mani_skill.envs.scene import ManiSkillScene
from mani_skill.utils.structs import Actor, Articulation, ArticulationJoint, Link, Pose
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv
from sapien_stand_in import CudaArray, stand_in
from torch.utils._python_dispatch import TorchDispatchMode

from helpers import ROOT, assert_same_bits, deterministic, no_host_sync
from simstate.integrations import maniskill

ENVS = 5
MASKS = ([1, 1, 1, 1, 1], [1, 0, 0, 1, 1], [0, 0, 0, 0, 1], [1, 0, 1, 0, 0], [0, 0, 0, 0, 0])


@pytest.fixture
def gpu_backend(monkeypatch, device):
    stand_in(lambda *arguments: monkeypatch.setattr(*arguments, raising=False), device)
    yield
    for owner in (BaseEnv, ManiSkillScene):  # after an `install()` for all envs
        if maniskill._BACKEND in vars(owner):
            delattr(owner, maniskill._BACKEND)


class Shed(BaseEnv):
    """A Panda, and objects that are static, hidden, in some envs only, or merged out of order."""

    SUPPORTED_REWARD_MODES = ("none",)

    def __init__(self, **options):
        super().__init__(robot_uids="panda", **{"num_envs": ENVS} | options)

    def _load_agent(self, options):
        super()._load_agent(options, sapien.Pose())

    def _load_scene(self, options):
        self.cube = self.box("cube")
        self.rare = self.box("rare", [1, 3, 4])
        self.mixed = Actor.merge([self.box("late", [4, 2]), self.box("early", [0, 3])], "mixed")
        self.wall = self.box("wall", kind="static")
        self.marker = self.box("marker", kind="kinematic")
        if self.num_envs == ENVS:
            chains = [self.chain("long", [3, 0], 3), self.chain("short", [4, 1], 2)]
            self.chains = Articulation.merge(chains, "chains")
            self.tips = Link.merge([chain.links[-1] for chain in chains], "tips")

    def box(self, name, envs=None, kind="dynamic"):
        builder = self.scene.create_actor_builder().set_physx_body_type(kind)
        if kind != "kinematic":
            builder.add_box_collision(half_size=[0.02] * 3)
        builder.initial_pose = sapien.Pose([2, len(self.scene.actors), 0])
        return builder.set_scene_idxs(envs if self.num_envs == ENVS else None).build(name)

    def chain(self, name, envs, dof):
        builder = self.scene.create_articulation_builder()
        link = builder.create_link_builder().set_name("root")
        for i in range(dof):
            link = builder.create_link_builder(link).set_name(f"link{i}")
            link.set_joint_name(f"joint{i}")
            link.set_joint_properties("revolute", [[-9, 9]], sapien.Pose(), sapien.Pose())
        builder.initial_pose = sapien.Pose([-2, dof, 0])
        return builder.set_scene_idxs(envs).build(name, fix_root_link=False)


def assign(name):
    return lambda struct, value: setattr(struct, name, value)


def by_joints(name):
    return lambda robot, value: getattr(robot, name)(value, robot.active_joints[5:1:-1])


def by_indices(name):
    indices = torch.tensor([8, 0, 3], dtype=torch.int32)
    return lambda robot, value: getattr(robot, name)(value, joint_indices=indices)


def panda(env):
    return env.agent.robot


# Each write's struct, its setter, and the width of its rows.
WRITES = [
    *(
        (lambda env, name=name: getattr(env, name), assign(part), width)
        for name in ("cube", "rare", "mixed")
        for part, width in (("pose", 7), ("linear_velocity", 3), ("angular_velocity", 3))
    ),
    (lambda env: env.marker, Actor.set_pose, 7),
    (lambda env: panda(env).links[3], assign("pose"), 7),
    (lambda env: env.tips, Link.set_pose, 7),
    *((panda, assign(part), 9) for part in ("qpos", "qvel", "qf")),
    (lambda env: env.chains, Articulation.set_qpos, 3),
    (lambda env: env.scene.articulations["short"], Articulation.set_qvel, 2),
    *(
        (struct, assign(f"root_{part}"), width)
        for struct in (panda, lambda env: env.chains)
        for part, width in (("pose", 7), ("linear_velocity", 3), ("angular_velocity", 3))
    ),
    *(
        (panda, select(f"set_joint_drive{kind}_targets"), width)
        for kind in ("", "_velocity")
        for select, width in ((by_joints, 4), (by_indices, 3))
    ),
]
OF_JOINT = {"qpos": "qpos", "drive_target": "target_qpos", "drive_velocity_target": "target_qvel"}


class IndexedWrites(TorchDispatchMode):
    """Counts the calls of `index_put_` that write into an env's SAPIEN buffers."""

    def __init__(self, env):
        super().__init__()
        self.env, self.count = env.unwrapped, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "index_put" in str(function):
            buffers = [x.untyped_storage().data_ptr() for x in self.env.scene.px.buffers().values()]
            self.count += args[0].untyped_storage().data_ptr() in buffers
        return function(*args, **kwargs or {})


def twins(backend, make=Shed, **options):
    ours, theirs = make(**options), make(**options)
    maniskill.install(ours, backend=backend)
    return ours, theirs


def memory(env):
    env = env.unwrapped
    hidden = [x.before_hide_pose for x in env.scene.actors.values() if x.hidden]
    return torch.cat([x.flatten() for x in (*env.scene.px.buffers().values(), *hidden)])


def reset_only(mask, *envs):
    for env in envs:
        env.scene._reset_mask[:] = torch.tensor(mask, dtype=torch.bool)


def test_every_masked_write_in_maniskills_source_is_replaced(gpu_backend):
    maniskill.install()
    masked = {}
    for owner in {base for x in (Actor, Articulation, ArticulationJoint, Link) for base in x.mro()}:
        for name, member in vars(owner).items():
            function = member.fset if isinstance(member, property) else member
            is_theirs = inspect.isfunction(function) and "mani_skill" in (
                inspect.unwrap(function).__code__.co_filename
            )
            if is_theirs and "_reset_mask[self._scene_idxs]" in inspect.getsource(function):
                masked[owner, name] = function.__code__.co_filename == maniskill.__file__
    assert len(masked) == 14 and all(masked.values())


@pytest.mark.parametrize("in_one_scene", [False, True], ids=["apart", "in one scene"])
def test_each_write_gives_maniskills_own_bits(gpu_backend, device, backend, in_one_scene):
    ours, theirs = twins(backend, parallel_in_single_scene=in_one_scene)
    for env in (ours, theirs):
        env.marker.hide_visual()
    rng = np.random.default_rng(0)
    for (struct, setter, width), mask in product(WRITES, MASKS):
        reset_only(mask, ours, theirs)
        count = sum(mask[env] for env in struct(ours)._scene_idxs)
        shapes = [(count, width), (1, width), (width,)]
        shapes += [(), (1,), (count, 1), (1, 1, width)] if width != 7 else []
        for shape, is_array in product(shapes, (False, True)):
            value = np.asarray(rng.normal(size=shape))
            value = value if is_array else torch.tensor(value, dtype=torch.float32, device=device)
            before = memory(ours)
            setter(struct(theirs), value)
            with deterministic(is_array), IndexedWrites(ours) as indexed:
                setter(struct(ours), value)
            assert_same_bits(memory(ours), memory(theirs))
            assert (memory(ours) != before).sum() == count * width and indexed.count == 0


def test_poses_states_forces_and_showing_give_maniskills_own_bits(gpu_backend, device, backend):
    ours, theirs = twins(backend)
    states = torch.rand(2, 31, generator=torch.Generator().manual_seed(0)).to(device)
    for env in (ours, theirs):
        with IndexedWrites(env) as indexed:
            env.marker.hide_visual()
            reset_only([0, 1, 0, 0, 1], env)
            env.cube.set_pose(sapien.Pose([1, 2, 3]))
            env.rare.set_pose(Pose.create_from_pq(states[:, :3]))
            env.marker.set_pose(Pose.create_from_pq([4, 5, 6]))
            reset_only([1] * ENVS, env)
            env.marker.show_visual()
            env.marker.hide_visual()
            env.marker.set_pose(states[0, :7])
            env.cube.set_state(states[:, :13], env_idx=torch.tensor([0, 3]))
            panda(env).set_state(states, env_idx=torch.tensor([2, 4]))
            reset_only([0] * ENVS, env)
            env.rare.apply_force([1.0, 2.0, 3.0])
            env.mixed.apply_force(force=states[:, :6].reshape(4, 3))
        assert (indexed.count == 0) == (env is ours) and env.scene.px.forces_applied == 2
    assert_same_bits(memory(ours), memory(theirs))
    assert ours.cube.pose.p[4].tolist() == [1, 2, 3]


@pytest.mark.parametrize("name", OF_JOINT)
def test_a_single_joint_is_written_under_any_mask(gpu_backend, device, backend, name):
    """ManiSkill's own setters fail under most masks, so they are compared under the full one."""
    ours, theirs = twins(backend)
    buffer = getattr(ours.scene.px, f"cuda_articulation_{OF_JOINT[name]}").tensor
    rng = np.random.default_rng(0)
    for env in (ours, theirs):
        setattr(panda(env).active_joints[2], name, np.arange(1.0, 6))
        setattr(panda(env).active_joints[4], name, 0.5)
    assert_same_bits(memory(ours), memory(theirs))
    for joint, mask in product((panda(ours).active_joints[6], ours.tips.joint), MASKS):
        reset_only(mask, ours)
        selected = [i for i, env in enumerate(joint._scene_idxs) if mask[env]]
        values = rng.random(len(selected), np.float32)
        expected = buffer.cpu().numpy().copy()
        for i, value in zip(selected, values, strict=True):
            expected[joint._physx_articulations[i].gpu_index, joint.active_index[i]] = value
        with deterministic():
            setattr(joint, name, values)
        assert_same_bits(buffer, expected)
    reset_only(MASKS[1], theirs)
    with pytest.raises((IndexError, RuntimeError), match="broadcast|shape"):
        setattr(panda(theirs).active_joints[6], name, 0.5)


def play(env, seed):
    """Steps with partial resets and a reconfiguration, and returns all that it saw."""
    device = env.unwrapped.device
    seen = [env.reset(seed=seed)[0]]
    actions = torch.rand(9, *env.action_space.shape, generator=torch.Generator().manual_seed(0))
    for step, action in enumerate(2 * actions.to(device) - 1):
        seen += [env.step(action)[0], memory(env)]
        if step % 4 == 2:
            envs = torch.tensor([1, 3][: 1 + step // 4], device=device)
            seen.append(env.reset(seed=seed + step, options={"env_idx": envs})[0])
        if step == 4:
            seen.append(env.reset(seed=seed, options={"reconfigure": True})[0])
    return torch.cat([each.flatten() for each in seen])


@pytest.mark.parametrize(
    ("task", "control"),
    [("PickCube-v1", "pd_joint_delta_pos"), ("PegInsertionSide-v1", "pd_joint_delta_pos_vel")],
)
def test_a_task_plays_the_same_under_the_flag(gpu_backend, backend, task, control):
    def make():
        return ManiSkillVectorEnv(gym.make(task, num_envs=4, control_mode=control))

    ours, theirs = twins(backend, make)
    with deterministic(), IndexedWrites(ours) as indexed:
        seen = play(ours, seed=0)
    with IndexedWrites(theirs) as indexed_by_them:
        assert_same_bits(seen, play(theirs, seed=0))
    assert indexed.count == 0 and indexed_by_them.count > 50
    assert seen.isfinite().all() and not torch.equal(seen, play(ours, seed=1))


def test_the_docs_example_covers_the_reset_inside_make(gpu_backend):
    page = (ROOT / "docs" / "other-simulators.md").read_text(encoding="utf-8")
    [example] = re.findall(r"^```python\n(# pick_cube.py\n.*?)^```", page, re.M | re.S)
    names = {}
    with deterministic(False):
        exec(example, names)
        assert torch.are_deterministic_algorithms_enabled()
    assert names["obs"].shape == (16, 42) and names["obs"].isfinite().all()
    assert "linear_velocity" in vars(gym.make("PickCube-v1").unwrapped.cube)[maniskill._VIEWS]


def test_a_wrong_length_raises_before_sapien_gets_anything(gpu_backend, device, backend):
    env = Shed()
    maniskill.install(env, backend=backend)
    reset_only([1, 1, 0, 1, 0], env)
    before = memory(env)
    with pytest.raises(
        ValueError, match=r"rare.pose takes one row.*(\(2, 7\).*reset|reset.*made 2)"
    ):
        env.rare.set_pose(torch.ones(3, 7, device=device))
        env.scene._gpu_apply_all()
    with pytest.raises(AssertionError, match="Static objects"):
        env.wall.set_pose(sapien.Pose())
    with pytest.raises(AssertionError, match="inactive joints"):
        panda(env).joints[0].drive_target = 0.0
    assert_same_bits(memory(env), before)


def test_a_buffer_that_moves_is_followed(gpu_backend, device, backend):
    env = Shed()
    with torch.inference_mode():
        maniskill.install(env, backend=backend)
        panda(env).set_qf(1.0)
    old = env.scene.px.cuda_articulation_qf.tensor
    panda(env).set_qf(2.0)
    env.scene.px.cuda_articulation_qf = CudaArray(old.shape, device)
    panda(env).set_qf(3.0)
    assert old.max() == 2 and (panda(env).qf == 3).all()


def test_on_a_gpu_no_write_waits(gpu_backend, device, backend):
    env = Shed()
    maniskill.install(env, backend=backend)
    reset_only(MASKS[1], env)
    joint = (lambda env: env.tips.joint, assign("drive_target"), 1)
    for struct, setter, width in [*WRITES, joint]:
        count = sum(MASKS[1][i] for i in struct(env)._scene_idxs)
        setter(struct(env), torch.zeros(width))  # makes the view
        before = memory(env)
        values = torch.full((count, width), 7.0, device=device)
        with deterministic(), no_host_sync() if device == "cuda" else nullcontext():
            setter(struct(env), values[0] + 1)
            setter(struct(env), values)
        assert (memory(env) - before == 7).sum() == count * width


def test_the_cpu_backend_is_left_as_it_is():
    env = Shed(num_envs=1, sim_backend="physx_cpu", render_backend="none")
    maniskill.install(env)
    env.cube.set_pose(sapien.Pose([1, 2, 3]))
    assert env.cube._objs[0].pose.p.tolist() == [1, 2, 3]
    env.close()
    for other in (env, gym.make("CartPole-v1"), "PickCube-v1"):
        with pytest.raises(TypeError, match="takes a ManiSkill env"):
            maniskill.install(other)


def test_another_release_gets_a_warning(monkeypatch):
    monkeypatch.setattr(mani_skill, "__version__", "3.1.0")
    monkeypatch.setattr(maniskill, "_route", lambda *_, **__: None)
    monkeypatch.setattr(maniskill, "_follow_scenes", lambda: None)
    with pytest.warns(UserWarning, match="this is 3.1.0"):
        maniskill._replace_setters.__wrapped__()
