"""The time from a new builder to a built scene, at a usual size and at ten times that."""

from collections.abc import Callable, Iterator
from functools import partial

import simstate as ss
from benchmarks.options import Options
from benchmarks.results import Readings, Row, Table
from benchmarks.timing import take_turns, wall_seconds
from simstate_envs import quadruped

Add = Callable[[ss.SceneBuilder, str, ss.Pose], object]
_SCENES: dict[str, tuple[int, Add]] = {
    "quadrupeds": (10, lambda x, name, pose: x.add_articulation(name, quadruped.MODEL, pose=pose)),
    "free boxes": (100, lambda x, name, pose: x.add_box(name, 0.05, pose=pose)),
}


def measure(options: Options) -> Iterator[Table]:
    def build(add: Add, count: int) -> None:
        builder = ss.SceneBuilder()
        builder.add_ground()
        for i in range(count):
            add(builder, f"thing{i}", ss.Pose([i % 32, i // 32, 0.4]))
        builder.build(1, device=options.device, engine=options.engine).close()

    for name, (usual, add) in _SCENES.items():
        builds = {count: partial(build, add, count) for count in (usual, 10 * usual)}
        clocks = {k: partial(wall_seconds, x, options.device) for k, x in builds.items()}
        small, large = (Readings(x, ".2f") for x in take_turns(clocks, options.repeats).values())
        row: Row = {"scene": f"{usual} {name}", "as it is": small, "ten times as many": large}
        yield Table("Building one env, s", [row | {"ratio": large.over(small, ".1f")}])
