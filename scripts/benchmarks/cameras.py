"""Times steps that observe through a camera, beside MuJoCo Warp's bare physics and renderer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mujoco
import numpy as np
import warp as wp

import simstate as ss
from benchmarks.arms import real_robot
from benchmarks.options import Options, play, random_actions
from benchmarks.processes import run_isolated, wait_for_turn
from benchmarks.results import Row, Table, microseconds_each, rates
from benchmarks.steps import PhysicsBaseline, conditions
from benchmarks.timing import seconds_over, take_turns, wait
from simstate.compute.streams import capture_warp, warp_scope
from simstate.rendering.viewpoint import looking_at
from simstate_envs import PickCube, StackCube, vision

NUM_ENVS = 1024
_MOST_DIFFERENT = 0.002  # the share of pixels, on edges, whose depth may differ between renderers


def measure(options: Options) -> Iterator[Table]:
    """Time an arm of primitives, also compiled, and a Panda with its visual meshes."""
    jobs = [partial(camera_steps, "PickCube", PickCube, {}, options)]
    if options.on_gpu:
        jobs.append(
            partial(camera_steps, "PickCube, compiled", PickCube, {"compile": True}, options)
        )
    if (panda := real_robot("Panda")) is not None:
        jobs.append(partial(camera_steps, "StackCube, Panda", StackCube, {"robot": panda}, options))
    return run_isolated(jobs)


def camera_steps(
    name: str, task: type[ss.Task], keywords: dict[str, Any], options: Options
) -> Table:
    """Time a task with one 128 x 128 RGB-D camera, and with resets that keep coming."""
    count = min(options.num_envs, NUM_ENVS)
    ss.register("benchmark/Seen-v0", _with_a_camera_in_its_model(task))
    make = partial(options.make, "benchmark/Seen-v0", count, stagger=True, **keywords)
    env, blind = make(obs_mode="rgbd"), make()
    settle, timed = random_actions(env, 2 * options.steps).chunk(2)
    physics = PhysicsBaseline(make(graph=False), settle, timed)

    def clock(each: Any) -> float:
        each.reset(seed=0)
        play(each, settle)
        return seconds_over(each.step, timed.unbind(), options.device)

    clock(env)
    render = _engines_renderer(env)
    wait(options.device)
    wait_for_turn()
    clocks = {
        "step": partial(clock, env),
        "with no camera": partial(clock, blind),
        "the engine's physics": partial(physics.seconds, slice(None)),
        "its renderer": partial(seconds_over, lambda _: render(), timed, options.device),
    }
    seconds = take_turns(clocks, options.repeats)
    physics.check(env)
    bare = np.add(seconds["the engine's physics"], seconds["its renderer"]).tolist()
    rate = rates(count * options.steps, seconds["step"])
    share = rate.over(rates(count * options.steps, bare), ".1%")
    row: Row = {"task": name, "frames a second": rate, "share of the engine's rate": share}
    row |= {f"{k}, µs": microseconds_each(options.steps, x, ",.0f") for k, x in seconds.items()}
    return Table(
        "Cameras", [row | conditions(env)], {f"frames {name}": rate, f"camera {name}": share}
    )


def _with_a_camera_in_its_model(task: Any) -> type[ss.Task]:
    """Give a task's model for pictures the front camera and a sun, which MuJoCo Warp draws with."""

    class Seen(task):
        def build(self, builder: ss.SceneBuilder) -> None:
            super().build(builder)
            appearance = builder.blueprint.appearance
            appearance.markers.clear()
            apply_to = appearance.apply_to

            def apply_with_camera(spec: mujoco.MjSpec, draft: mujoco.MjModel) -> None:
                apply_to(spec, draft)
                pose = looking_at(**vision.FRONT) * ss.Pose(q=(0, 1, 0, 0))
                spec.worldbody.add_camera(pos=pose.p.tolist(), quat=pose.q.tolist(), fovy=60)
                spec.worldbody.add_light(type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)

            vars(appearance)["apply_to"] = apply_with_camera

    return Seen


def _engines_renderer(env: Any) -> Callable[[], None]:
    """Return what has MuJoCo Warp draw an env's present state, once its depths are seen to agree.

    It leaves out the kinematics, and the unpacking of the pictures.
    """
    import mujoco_warp as mjw

    simulation = env.scene.simulation
    drawn = simulation.renderer.prepare()
    camera = env.scene.cameras["front"]
    with warp_scope(env.device):
        model = mjw.put_model(drawn)
        data = mjw.make_data(drawn, nworld=env.num_envs, nconmax=1, njmax=1)
        context = mjw.create_render_context(
            drawn, env.num_envs, camera.size, render_rgb=True, render_depth=True, render_seg=False
        )
        rows = np.array(simulation.buffers.body_rows)[1:]
        poses = env.scene.rigid_body_state.view(env.num_envs, -1, 13)[:, rows, :7].cpu()
        poses = np.insert(poses.numpy(), 0, ss.Pose().raw_pose.numpy(), axis=1)
        offsets = ss.Pose(drawn.geom_pos, drawn.geom_quat)
        mjw.kinematics(model, data)
        mjw.camlight(model, data)
        geoms = ss.Pose.from_raw(poses[:, drawn.geom_bodyid]) * offsets
        data.geom_xpos.assign(geoms.p.contiguous().numpy())
        data.geom_xquat.assign(geoms.q.contiguous().numpy())

        def draw() -> None:
            mjw.refit_bvh(model, data, context)
            mjw.render(model, data, context)

        draw()
    differs = (wp.to_torch(context.depth_data) - camera.depth.flatten(1)).abs() > 1e-3
    if differs.float().mean() > _MOST_DIFFERENT:
        raise AssertionError("the camera gave other depths than its baseline")
    graph = capture_warp(env.device, draw)

    def replay(_: object = (model, data, context)) -> None:  # which the graph points into
        with warp_scope(env.device):
            wp.capture_launch(graph)

    return replay
