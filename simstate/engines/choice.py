"""Picks an engine and its device, and loads only that engine."""

import mujoco
import torch

from simstate.compute.options import DeviceLike, one_of, resolve_device
from simstate.compute.streams import warp_scope
from simstate.compute.tensors import CPU
from simstate.engines.guarantee import Guarantee
from simstate.engines.protocol import Buffers, Engine, Queries, Settings

ENGINES = ("mujoco", "mujoco_warp")


def resolve_engine(engine: str | None, device: DeviceLike) -> tuple[str, torch.device]:
    if engine is not None:
        one_of("engine", engine, ENGINES)
    resolved = resolve_device("cpu" if engine == "mujoco" and device is None else device)
    if engine == "mujoco" and resolved.type == "cuda":
        raise ValueError("engine='mujoco' runs on a CPU; use device='cpu' or engine='mujoco_warp'")
    return engine or ("mujoco_warp" if resolved.type == "cuda" else "mujoco"), resolved


def prepare_spec(name: str, spec: mujoco.MjSpec, model: mujoco.MjModel, queries: Queries) -> None:
    """Adds what the engine needs in its model, and moves no id. `model` is `spec` compiled."""
    if queries.contacts and model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_SENSOR:
        raise ValueError("add_contact needs sensors; clear mjDSBL_SENSOR in builder.option")
    if name == "mujoco":
        from simstate.engines.mujoco_c import add_contact_sensors

        add_contact_sensors(spec, model, queries.contacts)


def guarantee_for(name: str, model: mujoco.MjModel) -> tuple[Guarantee, str]:
    """What a build would give, and why. Raises as it would for a model that the engine lacks."""
    if name == "mujoco":
        from simstate.engines.mujoco_c import MujocoEngine

        return MujocoEngine.guarantee, MujocoEngine.guarantee_reason
    from simstate.engines.mjwarp.plan import host_model, make_plan, put_model

    plan = make_plan(model, Settings(None, None, None), on_gpu=True)
    with warp_scope(CPU):
        put_model(host_model(model, plan), plan)
    return plan.guarantee, plan.reason


def least_bytes(name: str, model: mujoco.MjModel, settings: Settings) -> dict[str, int]:
    """Less than an env takes, by what for."""
    state = mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_INTEGRATION)
    if name == "mujoco":
        return {"bodies and joints": 8 * (state + 16 * model.nbody)}
    from simstate.engines.mjwarp.capacities import capacities

    nconmax, njmax = capacities(model, settings).values()
    return {
        "bodies and joints": 4 * (state + 60 * model.nbody),
        f"contacts (nconmax={nconmax})": 4 * 32 * nconmax,
        f"constraints (njmax={njmax})": 4 * 12 * njmax,
    }


def make_engine(name: str, model: mujoco.MjModel, buffers: Buffers, settings: Settings) -> Engine:
    if model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_SLEEP:
        raise ValueError("sleeping keeps state that a reset cannot restore; clear mjENBL_SLEEP")
    if name == "mujoco":
        from simstate.engines.mujoco_c import MujocoEngine

        return MujocoEngine(model, buffers, settings)
    from simstate.engines.mjwarp.engine import MujocoWarpEngine

    return MujocoWarpEngine(model, buffers, settings)
