"""The command `view`, which shows a task, a model or a recording in a browser until Ctrl-C."""

import shlex
from collections.abc import Callable
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import gymnasium as gym

from simstate.cli.policies import TrainedPolicy, simple_policy
from simstate.compute.options import whole_number
from simstate.random.counters import resolve_seed
from simstate.recording.listing import describe_recording, find_rows
from simstate.recording.reader import Reader
from simstate.recording.remake import remake_to_watch
from simstate.recording.timeline import ReplayEnv
from simstate.scene.builder import SceneBuilder
from simstate.storage.text import printable
from simstate.train.folder import Folder
from simstate.vector.discovery import find_task
from simstate.vector.env import TaskVectorEnv
from simstate.verification.model import is_model, needs_ground

NUM_ENVS = 16
Options = list[tuple[str, Any]]

# The flags of each kind of source, beside --host and --port.
_FLAGS = {
    "task": ("policy", "actions", "num_envs", "seed", "device", "backend", "engine", "options"),
    "model": ("fixed_base", "package_dirs"),
    "recording": ("env", "episode", "task", "device", "options"),
}


def view(source: str, host: str | None, port: int | None, **flags: Any) -> None:
    """Show what `source` names. The `flags` that the user left out are `None` or empty."""
    kind = _kind_of(source)
    stated = {name: value for name, value in flags.items() if value not in (None, [])}
    if foreign := [_as_flag(name) for name in stated if name not in _FLAGS[kind]]:
        raise ValueError(
            f"{source} is a {kind}, which takes no {' or '.join(foreign)}; its flags are "
            f"{', '.join(map(_as_flag, _FLAGS[kind]))}, --host and --port"
        )
    import_module("simstate.viewer")  # which says what to install before anything slow is done
    shows: dict[str, Callable[..., None]] = {
        "task": _view_task,
        "model": _view_model,
        "recording": _view_recording,
    }
    shows[kind](source, (host, port), **stated)


def _kind_of(source: str) -> str:
    path = Path(source)
    if is_model(source) and not path.is_dir():
        return "model"
    if path.is_dir() and Folder(path).has_run:
        raise ValueError(
            f"{source} is a training run; watch its policy with "
            f"`simstate view TASK --policy {shlex.quote(source)}`"
        )
    return "recording" if path.exists() else "task"


def _as_flag(name: str) -> str:
    """Return the flag of an argument. Those that may be repeated have a plural name."""
    singular = {"options": "option", "package_dirs": "package_dir"}.get(name, name)
    return f"--{singular.replace('_', '-')}"


def _view_task(
    source: str,
    address: tuple[str | None, int | None],
    policy: str | None = None,
    actions: str | None = None,
    num_envs: int = NUM_ENVS,
    seed: int = 0,
    options: Options | None = None,
    **compute: Any,
) -> None:
    from simstate.viewer.live import LiveViewer
    from simstate.viewer.server import Server

    if policy is not None and actions is not None:
        raise ValueError("give --policy or --actions, and not both")
    try:
        task_id = find_task(source)
    except ValueError as error:
        raise ValueError(f"{error}. Nor is there a recording at that path") from None
    whole_number("--num-envs", num_envs)
    resolve_seed(seed)
    keywords = compute | dict(options or ())
    trained = None if policy is None else TrainedPolicy(policy, task_id)
    if trained is None:
        wrapped = gym.make_vec(task_id, num_envs, **keywords)
    else:
        with trained.naming_moved_models(given=keywords):
            wrapped = gym.make_vec(task_id, num_envs, **(trained.options | keywords))
    with closing(wrapped):
        env = cast(TaskVectorEnv, wrapped.unwrapped)
        observation, _ = env.reset(seed=seed)
        act = (
            simple_policy(env, actions, seed) if trained is None else trained.bind(env, observation)
        )
        with Server(*address) as server:
            viewer = LiveViewer(env, server, owns_loop=True)
            while not server.is_closed:
                if viewer.wait():
                    observation, _ = env.reset()
                else:
                    observation, *_ = env.step(act(observation))


def _view_model(source: str, address: tuple[str | None, int | None], **loading: Any) -> None:
    from simstate.viewer.model import ModelViewer
    from simstate.viewer.server import Server

    builder = SceneBuilder()
    robot = builder.add_articulation("robot", source, **loading)
    imported = builder.blueprint.robots["robot"].imported
    if needs_ground(imported.model):
        builder.add_ground()
    with closing(builder.build(1, device="cpu")) as scene:
        scene.simulation.renderer.prepare()  # so that a bad mesh is reported before the address
        with Server(*address) as server:
            server.set_title(Path(source).name)
            ModelViewer(scene, robot, imported, server).run()


def _view_recording(
    source: str,
    address: tuple[str | None, int | None],
    env: int | None = None,
    episode: int | None = None,
    task: str | None = None,
    options: Options | None = None,
    **device: str,
) -> None:
    from simstate.viewer.recording import RecordingViewer
    from simstate.viewer.server import Server

    if episode is not None and env is None:
        raise ValueError("name an episode with both --env and --episode")
    recording = Reader(source)
    manifest = recording.manifest
    print(printable(describe_recording(recording)))
    rows = find_rows(recording, recording.trajectories(), env, episode)
    if not len(rows) and manifest.chunks is not None:
        raise ValueError(f"{source} holds no episode")
    with closing(remake_to_watch(manifest, task, device | dict(options or ()))) as batch:
        alone = ReplayEnv(batch, manifest)
        with Server(*address) as server:
            viewer = RecordingViewer(recording, alone, server)
            if env is not None:
                viewer.episodes.pick(env, episode)
            viewer.run()
