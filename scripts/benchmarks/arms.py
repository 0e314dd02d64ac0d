"""Times end-effector control beside joint control, varied objects beside equal ones, and IK."""

import tempfile
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trimesh

import simstate as ss
from benchmarks.options import Options, random_actions
from benchmarks.processes import run_isolated, wait_for_turn
from benchmarks.results import Row, Table, microseconds_each
from benchmarks.steps import conditions
from benchmarks.timing import check_equal, graphed, seconds_over, take_turns, wait
from simstate_envs import PickClutter, StackCube, pick_clutter, pick_cube, stack_cube

_MESHES = 64
_ROBOTS = "cmeel.prefix/share/example-robot-data/robots"
# Each robot's file in example-robot-data, its tool, and its pose at rest.
_REAL = {
    "Panda": (
        "panda_description/urdf/panda.urdf",
        "panda_hand_tcp",
        [0, 0.39, 0, -1.96, 0, 2.36, 0.785, 0, 0],
    ),
    "UR5": ("ur_description/urdf/ur5_robot.urdf", "tool0", [0, -1.57, 1.57, -1.57, -1.57, 0]),
}
_JOINTS = {"control_mode": "pd_joint_delta_pos"}
_POSE = {"control_mode": "pd_ee_delta_pose"}


class _OtherCube(StackCube):
    """StackCube, whose cube is a box or a pebble: the same in all envs, or one of its own."""

    def __init__(self, kind: str, varied: bool) -> None:
        super().__init__()
        self.kind = kind
        self.varied = varied

    def add_cube(self, builder: ss.SceneBuilder) -> ss.Actor:
        if self.kind == "mesh":
            pebbles = _pebbles()
            add = builder.add_variants if self.varied else builder.add_compound
            return add("cube", pebbles if self.varied else pebbles[:1])
        cube = super().add_cube(builder)
        builder.enable(["size"] * self.varied, cube)
        return cube

    def reset(self) -> None:
        super().reset()
        if self.varied and self.kind == "mesh":
            self.cube.set_variant(self.rng.integers("variant", 0, _MESHES))
        elif self.varied:
            self.cube.set_size(self.rng.uniform("size", 0.015, stack_cube.HALF_SIZE, shape=3))


class _SameClutter(PickClutter):
    """PickClutter, with the same ten objects in all envs, and no variants."""

    def add_object(self, builder: ss.SceneBuilder, i: int, **options: Any) -> ss.Actor:
        shape = pick_clutter.SHAPES[i % len(pick_clutter.SHAPES)]
        return builder.add_compound(f"object_{i}", shape, **options)  # type: ignore[arg-type]

    def draw_shapes(self) -> None:
        pass

    def variants(self) -> list[Any]:
        return [self.target.value[:, None]] * len(self.objects)


def _pebbles() -> list[ss.shapes.Shape]:
    """Return convex meshes of 42 vertices, each with other proportions."""
    scales = np.random.RandomState(0).uniform(0.016, stack_cube.HALF_SIZE, (_MESHES, 3))
    with tempfile.TemporaryDirectory() as folder:
        trimesh.creation.icosphere(subdivisions=1).export(path := Path(folder, "pebble.obj"))
        return [ss.shapes.Mesh(path, scale=scale.tolist()) for scale in scales]


def real_robot(name: str) -> Path | None:
    """Return the file of "Panda" or "UR5", or `None` if example-robot-data is not installed."""
    for package in metadata.distributions(name="example-robot-data"):
        return Path(str(package.locate_file(_ROBOTS)), _REAL[name][0])
    return None


def measure(options: Options) -> Iterator[Table]:
    """Time each pair of steps in a process of its own, and then the IK of each robot."""
    pairs: dict[str, tuple[Any, ...]] = {
        "PickCube, each with random actions": ("PickCube", _POSE, "PickCube", _JOINTS),
        "StackCube, each with random actions": ("StackCube", _POSE, "StackCube", _JOINTS),
        "PegInsertion against StackCube": ("PegInsertion", {}, "StackCube", {}),
        "PickClutter, drawn shapes against fixed": ("PickClutter", {}, _SameClutter, {}),
    }
    for kind in ("size", "mesh"):
        ours, theirs = ({"kind": kind, "varied": x} for x in (True, False))
        pairs[f"StackCube, a {kind} for each env against one"] = (
            _OtherCube,
            ours,
            _OtherCube,
            theirs,
        )
    jobs = [partial(same_motion, task, options) for task in ("PickCube", "StackCube")]
    jobs += [partial(steps_of, name, pair, options) for name, pair in pairs.items()]
    jobs += [partial(solving, x, options) for x in ["shipped arm", *filter(real_robot, _REAL)]]
    yield from run_isolated(jobs)


def same_motion(task: str, options: Options) -> Table:
    """Time pose control beside joint control that is given the very targets which it chose.

    Random actions of the two kinds move an arm differently, and so make other contacts.
    """
    modes = ("pd_ee_delta_pose", "pd_joint_pos")
    envs = [options.make(f"simstate/{task}-v0", stagger=True, control_mode=x) for x in modes]
    poses = random_actions(envs[0], options.steps)
    targets = []
    for env in envs:
        env.reset(seed=0)
    for action in poses:
        envs[0].step(action)
        targets.append(torch.cat([envs[0].task.arm.ctrl[:, :7], action[:, 6:]], dim=1))
        envs[1].step(targets[-1])
    check_equal(envs[0].task.cube.state, envs[1].task.cube.state, "pose control")
    check_equal(envs[0].task.arm.qpos, envs[1].task.arm.qpos, "pose control")
    return _in_turns(f"{task}, pose against joint control", envs, [poses, targets], options)


def steps_of(name: str, pair: tuple[Any, ...], options: Options) -> Table:
    """Time two tasks under random actions. Each is given as its class or name, and its options."""
    envs = []
    for side, (task, keywords) in {"ours": pair[:2], "baseline": pair[2:]}.items():
        if not isinstance(task, str):
            ss.register(f"benchmark/{side}-v0", task)
        task = f"simstate/{task}-v0" if isinstance(task, str) else f"benchmark/{side}-v0"
        envs.append(options.make(task, stagger=True, **keywords))
    return _in_turns(name, envs, [random_actions(env, options.steps) for env in envs], options)


def _in_turns(name: str, envs: list[Any], actions: list[Any], options: Options) -> Table:
    """Time an env's steps beside its baseline's, each from a reset."""

    def clock(side: int) -> float:
        envs[side].reset(seed=0)
        return seconds_over(envs[side].step, list(actions[side]), options.device)

    wait(options.device)
    wait_for_turn()
    seconds = take_turns({side: partial(clock, side) for side in (0, 1)}, options.repeats)
    ours, baseline = (microseconds_each(options.steps, x, ",.0f") for x in seconds.values())
    share = baseline.over(ours, ".1%")
    row: Row = {"step": name, "µs": ours, "baseline's µs": baseline, "share of its rate": share}
    return Table("Arms", [row | conditions(envs[0])], {name: share})


def solving(name: str, options: Options) -> Table:
    """Time IK from rest, for the poses of joint positions that spread over all their ranges."""
    source: Any = pick_cube.arm_with_gripper()
    tool, rest = "gripper_grasp", [*pick_cube.HOME, 0, 0]
    if name in _REAL:
        _, tool, rest = _REAL[name]
        source = real_robot(name)
    builder = ss.SceneBuilder()
    arm = builder.add_articulation("arm", source, default_qpos=rest)
    scene = builder.build(options.num_envs, device=options.device, engine=options.engine)
    site = {**arm.links_map, **arm.sites_map}[tool]
    rng = ss.Random(0, options.num_envs, device=options.device)
    arm.set_qpos(rng.uniform("qpos", *arm.joint_limits.T))
    targets = site.pose
    scene.reset()
    solve = partial(arm.solve_ik, site, targets)
    call = graphed(solve) if options.on_gpu else solve
    wait_for_turn()
    clock = partial(seconds_over, lambda _: call(), range(options.steps), options.device)
    cost = microseconds_each(
        options.steps, take_turns({name: clock}, options.repeats)[name], ",.0f"
    )
    arm.set_qpos(solve()[0])
    is_near = (site.pose.p - targets.p).norm(dim=1) < 1e-3
    share = float((is_near & (site.pose.angle_to(targets) < np.radians(1))).float().mean())
    row: Row = {"robot": name, "µs": cost, "within 1 mm and 1°": f"{share:.2%}"}
    return Table("Inverse kinematics", [row], {f"IK {name}": cost})
