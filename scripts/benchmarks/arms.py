"""Times end-effector control beside joint control, varied objects beside equal ones, and IK."""

import tempfile
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import trimesh

import simstate as ss
from benchmarks.options import Options, play, random_actions
from benchmarks.processes import run_isolated, wait_for_turn
from benchmarks.results import Table, microseconds_each
from benchmarks.steps import conditions
from benchmarks.timing import graphed, seconds_over, take_turns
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


def measure(options: Options) -> Iterator[Table]:
    """Time each pair of steps in a process of its own, and then the IK of each robot."""
    pairs = {
        "PickCube, pose against joint control": ("PickCube", _POSE, "PickCube", _JOINTS),
        "StackCube, pose against joint control": ("StackCube", _POSE, "StackCube", _JOINTS),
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
    jobs = [partial(steps_of, name, pair, options) for name, pair in pairs.items()]
    has_real = any(metadata.distributions(name="example-robot-data"))
    jobs += [
        partial(solving, name, options)
        for name in ["shipped arm", *_REAL]
        if has_real or name not in _REAL
    ]
    yield from run_isolated(jobs)


def steps_of(name: str, pair: tuple[Any, ...], options: Options) -> Table:
    """Time two tasks' steps in turns, each given as its class or name and then its options."""
    clocks = {}
    envs = []
    for side, (task, keywords) in {"ours": pair[:2], "baseline": pair[2:]}.items():
        if not isinstance(task, str):
            ss.register(f"benchmark/{side}-v0", task)
        task = f"simstate/{task}-v0" if isinstance(task, str) else f"benchmark/{side}-v0"
        env = options.make(task, stagger=True, **keywords)
        env.reset(seed=0)
        actions = random_actions(env, options.steps)
        play(env, actions[:20])
        clocks[side] = partial(seconds_over, env.step, actions.unbind(), env.device)
        envs.append(env)
    wait_for_turn()
    seconds = take_turns(clocks, options.repeats)
    ours, baseline = (microseconds_each(options.steps, x, ",.0f") for x in seconds.values())
    share = baseline.over(ours, ".1%")
    row = {
        "step": name,
        "µs": ours,
        "baseline's µs": baseline,
        "share of its rate": share,
        **conditions(envs[0]),
    }
    return Table("Arms", [row], {name: share})


def solving(name: str, options: Options) -> Table:
    """Time IK from rest, for the poses of joint positions that spread over all their ranges."""
    source: Any = pick_cube.arm_with_gripper()
    tool, rest = "gripper_grasp", [*pick_cube.HOME, 0, 0]
    if name in _REAL:
        file, tool, rest = _REAL[name]
        source = Path(str(metadata.distribution("example-robot-data").locate_file(_ROBOTS)), file)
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
    row = {"robot": name, "µs": cost, "within 1 mm and 1°": f"{share:.2%}"}
    return Table("Inverse kinematics", [row], {f"IK {name}": cost})
