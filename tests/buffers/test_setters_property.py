"""Every setter, selector and value form, against a plain NumPy loop."""

from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest
import torch
import warp as wp
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import simstate as ss
from helpers import add_yard, assert_same_bits, deterministic, no_host_sync

SPECIAL = np.array([0x7FC01234, 0x80000000, 0x7F800000, 1], np.uint32).view(np.float32)
XYZW = [0, 1, 2, 6, 3, 4, 5]
JOINT_PARTS = ("qpos", "qvel", "qf", "target_qpos", "target_qvel")
QUATERNIONS = {"pose": 3, "state": 3, "fixed pose": 3, "named qpos": 0}  # their first columns


@cache
def targets(num_envs, device, backend):
    """Name -> (setter, row shape, a reader of all the storage, env -> its place there)."""
    builder = ss.SceneBuilder()
    yard = add_yard(builder)
    fields = {
        "scalar": builder.add_field("scalar"),
        "grid": builder.add_field("grid", (2, 3), dtype=int),
        "flags": builder.add_field("flags", 2, dtype=bool),
    }
    scene = builder.build(num_envs, device=device, backend=backend)
    bodies, found = scene.rigid_body_state, {}

    def body(name, columns):
        row = scene.body_names.index(name)
        return (len(columns),), lambda: bodies, lambda env: (env * scene.num_bodies + row, columns)

    def joints(buffer, columns):
        return (len(columns),), lambda: buffer, lambda env: (env, columns)

    crane, crawler = yard.crane, yard.crawler
    found["pose"] = (yard.box.set_pose, *body("box", [*range(7)]))
    found["linear"] = (yard.box.set_linear_velocity, *body("box", [7, 8, 9]))
    found["angular"] = (crawler.set_angular_velocity, *body("crawler", [10, 11, 12]))
    found["state"] = (crawler.set_state, *body("crawler", [*range(13)]))
    found["fixed pose"] = (crane.set_pose, *body("crane", [*range(7)]))
    found["qpos"] = (crawler.set_qpos, *joints(scene.qpos, [6, 7]))
    found["named qpos"] = (
        named(crane.set_qpos, joints=["swivel", "lift"]),
        *joints(scene.qpos, [2, 3, 4, 5, 0]),
    )
    found["qvel"] = (crane.set_qvel, *joints(scene.qvel, [0, 1, 2, 3, 4]))
    found["ctrl"] = (
        named(crawler.set_ctrl, actuators=["hip", "knee"]),
        *joints(scene.ctrl, [3, 2]),
    )
    for name, field in fields.items():
        found[name] = (field.set, field.shape, lambda field=field: field.value, lambda env: env)
    found = {name: (scene, *target) for name, target in found.items()}
    return found | foreign_targets(num_envs, device, backend)


def named(setter, **names):
    return lambda value, **selector: setter(value, **names, **selector)


def foreign_targets(num_envs, device, backend):
    """The same over other simulators' layouts. An env that lacks the target has no place."""
    total, found = 3 * num_envs, {}
    shuffled = np.random.default_rng(0).permutation(total)[:num_envs]
    even = np.arange(num_envs) * 3 + 1
    gaps = np.where(np.arange(num_envs) % 3 == 1, -1, shuffled)

    def add(name, owner, setter, tensor, rows, columns):
        def place(env):
            return (rows[env], columns) if rows[env] >= 0 else None

        found[f"foreign {name}"] = (owner, setter, (len(columns),), lambda: tensor, place)

    whole = torch.zeros(13, total, device=device).T
    buffer = ss.RigidBodyBuffer(whole, backend=backend, quat_order="xyzw")
    add("pose", buffer, buffer.actor(shuffled).set_pose, whole, shuffled, XYZW)
    add("state", buffer, buffer.actor(even).set_state, whole, even, [*XYZW, *range(7, 13)])
    add("gaps", buffer, buffer.actor(gaps).set_linear_velocity, whole, gaps, [7, 8, 9])

    wide = torch.zeros(total, 22, device=device)
    spatial = wp.from_torch(wide[:, :6], wp.spatial_vector)
    bodies = ss.RigidBodyBuffer.from_parts(
        pose=wp.from_torch(wide[:, 7:14], wp.transform),
        linear_velocity=spatial,
        angular_velocity=spatial,
        force=wide[:, 14:18],
        torque=wide[:, 18:21],
        backend=backend,
    )
    pose = [7 + column for column in XYZW]
    add("pieces", bodies, bodies.actor(gaps).set_state, wide, gaps, [*pose, *range(6)])
    add("angular", bodies, bodies.actor(even).set_angular_velocity, wide, even, [3, 4, 5])
    add("force", bodies, bodies.actor(shuffled).set_force, wide, shuffled, [14, 15, 16])

    padded = torch.zeros(total, 25, device=device)
    parts = dict(zip(JOINT_PARTS, padded.split(5, dim=1), strict=True))
    joints = ss.JointBuffer(**parts, backend=backend)
    arm = joints.articulation(gaps, 3, bodies.actor(even), names=["hip", "knee", "ankle"])
    leg = joints.articulation(even, 4)
    add("qpos", joints, leg.set_qpos, padded, even, [0, 1, 2, 3])
    add("qvel", joints, arm.set_qvel, padded, gaps, [5, 6, 7])
    add("qf", joints, named(leg.set_qf, joints=[-1, 1]), padded, even, [13, 11])
    targets = named(arm.set_target_qpos, joints=["ankle", "h.p"])
    add("target_qpos", joints, targets, padded, gaps, [17, 15])
    add("target_qvel", joints, named(arm.set_target_qvel, joints=1), padded, gaps, [21])
    roots = np.where(gaps < 0, -1, even)
    add("root", joints, arm.set_pose, wide, roots, pose)
    add("root torque", bodies, arm.set_torque, wide, roots, [18, 19, 20])
    return found


def containers(device):
    return {
        "list": lambda array: array.tolist(),
        "array": lambda array: array,
        "host tensor": torch.tensor,
        "tensor": lambda array: torch.tensor(array, device=device),
        "strided": lambda array: torch.tensor(np.stack([array, array], -1), device=device)[..., 1],
    }


def draw_selector(draw, n, device):
    """The setter's keywords, the envs that they name in order, and the row counts allowed."""
    contain = containers(device)[draw(st.sampled_from(list(containers(device))))]
    kind = draw(st.sampled_from(["mask", "ids", "slice", "int", "none"]))
    if kind == "mask":
        mask = np.array(draw(st.lists(st.booleans(), min_size=n, max_size=n)))
        return {"mask": contain(mask)}, np.flatnonzero(mask).tolist(), ["per env", "per selected"]
    if kind == "ids":
        ids = draw(st.lists(st.integers(-n, n - 1), max_size=2 * n))
        array = np.array(ids, draw(st.sampled_from([np.int64, np.int32])))
        return {"env_ids": contain(array)}, [i % n for i in ids], ["per selected"]
    if kind == "slice":
        span = draw(st.slices(n))
        return {"env_ids": span}, list(range(n))[span], ["per selected"]
    if kind == "int":
        index = draw(st.integers(-n, n - 1))
        return {"env_ids": index}, [index % n], ["per selected"]
    return {}, list(range(n)), ["per env"]


def draw_value(draw, shape, device):
    """A value in some form, and the same numbers as an array."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    dtype = draw(st.sampled_from([np.float32, np.float64, np.float16, np.int64, np.bool_]))
    array = np.asarray(rng.integers(0, 2, shape) * rng.normal(0, 50, shape)).astype(dtype)
    forms = containers(device) | {
        "transposed": lambda a: torch.tensor(a.T.copy(), device=device).permute(
            list(range(a.ndim))[::-1]
        ),
        "reversed": lambda a: np.flip(np.flip(a).copy()),
        "grad": lambda a: torch.tensor(a, device=device, requires_grad=a.dtype.kind == "f"),
    }
    if shape[-1:] == (7,):
        forms["pose"] = lambda a: ss.Pose(torch.tensor(a[..., :3], device=device), a[..., 3:])
    if shape and shape[0] > 1 and draw(st.integers(0, 4)) == 0:
        expanded = torch.tensor(array[:1], device=device).expand(shape)
        return expanded, np.broadcast_to(array[:1], shape)
    return forms[draw(st.sampled_from(list(forms)))](array), array


def as_stored(name, numbers):
    """With its quaternions scaled to unit length, and whether each row's is zero."""
    if name not in QUATERNIONS:
        return numbers, np.zeros(numbers.shape[:1], bool)
    numbers, start = numbers.astype(np.float32), QUATERNIONS[name]
    q = numbers[..., start : start + 4]
    square = np.square(q).cumsum(axis=-1)[..., 3:]
    q /= np.sqrt(np.where((abs(square - 1) > 1e-5) & (square > 0), square, np.float32(1)))
    return numbers, square[..., 0] == 0


@pytest.mark.parametrize("flag", [False, True], ids=["plain", "deterministic"])
@settings(
    max_examples=1000,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_every_write_equals_a_numpy_loop(device, backend, flag, data):
    draw = data.draw
    n = draw(st.sampled_from([7, 3, 1]))  # 7 and 3 are also widths of rows
    everything = targets(n, device, backend)
    name = draw(st.sampled_from(list(everything)))
    owner, setter, row_shape, read, place = everything[name]
    selector, envs, layouts = draw_selector(draw, n, device)
    scope = draw(st.none() | st.lists(st.booleans(), min_size=n, max_size=n))
    only = nullcontext()
    if scope is not None:
        given = containers(device)[draw(st.sampled_from(["list", "strided"]))](np.array(scope))
        is_compact = name.startswith("foreign") and draw(st.booleans())
        only = owner.only(given, compact=True) if is_compact else owner.only(given)
        if is_compact and "env_ids" not in selector:
            layouts = ["compact"] * 3
    layout = draw(st.sampled_from([*layouts, "bare row", "one row"]))
    leads = {"per env": (n,), "per selected": (len(envs),), "compact": (sum(scope or []),)}
    lead = (leads | {"bare row": (), "one row": (1,)})[layout]
    value, numbers = draw_value(draw, (*lead, *row_shape), device)

    expected = read().cpu().numpy().copy()
    numbers, is_zero = as_stored(name, numbers)
    refused = False
    for position, env in enumerate(envs):
        indices = {"per env": env, "per selected": position, "compact": sum((scope or [])[:env])}
        index = (indices | {"bare row": ..., "one row": 0})[layout]
        if (scope is None or scope[env]) and place(env) is not None:
            expected[place(env)] = numbers[index]
            refused |= is_zero[index].any() and env not in envs[position + 1 :]

    outcome = pytest.raises(ValueError, match="not zero") if refused else nullcontext()
    with outcome, deterministic(flag), only:
        setter(value, **selector)
        owner.check()
    if not refused:
        assert_same_bits(read(), expected)


def test_special_floats_keep_their_bits(device, backend):
    for name in ("pose", "named qpos", "foreign pose", "foreign pieces", "foreign target_qpos"):
        _, setter, (width,), read, place = targets(3, device, backend)[name]
        row = np.resize(SPECIAL, width)
        setter(torch.tensor(row, device=device), mask=[False, False, True])
        assert_same_bits(read()[place(2)], row)


def present(num_envs, place):
    return [env for env in range(num_envs) if place(env) is not None]


def old_and_new(name, row_shape, device):
    """Two rows that differ everywhere."""
    old, new = torch.zeros(row_shape, device=device), torch.ones(row_shape, device=device)
    if (start := QUATERNIONS.get(name)) is not None:
        old[start], new[start : start + 4] = 1, 0.5
    return old, new


@pytest.mark.parametrize("count", [0, 1, 4, 7, 8])
def test_one_row_is_broadcast_under_the_deterministic_flag(device, backend, count):
    for name, (_, setter, row_shape, read, place) in targets(8, device, backend).items():
        old, new = old_and_new(name, row_shape, device)
        for selector in ({"env_ids": torch.arange(count)}, {"mask": torch.arange(8) < count}):
            for flag in (False, True):
                setter(old)
                with deterministic(flag):
                    setter(new[None], **selector)
                for env in present(8, place):
                    assert (read()[place(env)] == (new if env < count else old)).all()


@pytest.mark.cuda
@pytest.mark.parametrize("flag", [False, True], ids=["plain", "deterministic"])
def test_setters_never_wait_for_the_device(backend, flag):
    mask = torch.arange(5, device="cuda") % 2 == 0
    ids = torch.tensor([4, 0, -3, 0, 4], device="cuda")
    for name, (owner, setter, row_shape, read, place) in targets(5, "cuda", backend).items():
        old, new = old_and_new(name, row_shape, "cuda")
        ones, on_host = new.expand(5, *row_shape).contiguous(), new.cpu().numpy()
        with deterministic(flag), no_host_sync():
            setter(old)
            setter(ones[0], env_ids=slice(0, 1))
            setter(on_host, env_ids=[2])
            setter(ones.double(), env_ids=ids)
            with owner.only(mask):
                setter(ones, mask=mask | True)
            if name.startswith("foreign"):
                with owner.only(mask, compact=True):
                    setter(ones[:3])
        for env in present(5, place):
            assert (read()[place(env)] == (old if env % 2 else new)).all()


@pytest.mark.cuda
@pytest.mark.parametrize("flag", [False, True], ids=["plain", "deterministic"])
def test_a_graph_writes_what_its_mask_and_values_hold_at_each_replay(backend, flag):
    mask = torch.zeros(7, dtype=torch.bool, device="cuda")
    rng = np.random.default_rng(0)
    for name, (owner, setter, row_shape, read, place) in targets(7, "cuda", backend).items():
        for is_compact in [False, True] if name.startswith("foreign") else [False]:
            values = torch.ones(3 if is_compact else 7, *row_shape, device="cuda")

            def write(owner=owner, setter=setter, values=values, is_compact=is_compact):
                with owner.only(mask, compact=True) if is_compact else owner.only(mask):
                    setter(values)

            graph = torch.cuda.CUDAGraph()
            mask.copy_(torch.arange(7) < 3)
            with deterministic(flag):
                write()
                with torch.cuda.graph(graph):
                    write()
            for envs in ([1, 4, 6], [0, 2, 5]):
                numbers = rng.normal(0, 50, values.shape).astype(np.float32)
                expected = read().cpu().numpy().copy()
                for position, env in enumerate(envs):
                    if place(env) is not None:
                        row = position if is_compact else env
                        expected[place(env)] = as_stored(name, numbers)[0][row]
                mask.copy_(torch.isin(torch.arange(7), torch.tensor(envs)))
                values.copy_(torch.tensor(numbers))
                graph.replay()
                owner.check()
                assert_same_bits(read(), expected)
            if is_compact:
                mask.logical_not_()
                graph.replay()
                with pytest.raises(ValueError, match="mask, which made 4 rows"):
                    owner.check()
                assert_same_bits(read(), expected)
