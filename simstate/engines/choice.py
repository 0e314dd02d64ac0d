"""The choice of an engine and its device. Only the chosen engine is loaded."""

import mujoco
import torch

from simstate.compute.options import DeviceLike, one_of, resolve_device
from simstate.compute.streams import warp_scope
from simstate.compute.tensors import CPU
from simstate.engines.guarantee import Guarantee
from simstate.engines.protocol import Buffers, Engine, Queries, Settings

ENGINES = ("mujoco", "mujoco_warp")


def resolve_engine(engine: str | None, device: DeviceLike) -> tuple[str, torch.device]:
    """Return the engine's name and its device. A GPU's default is MuJoCo Warp, a CPU's MuJoCo."""
    if engine is not None:
        one_of("engine", engine, ENGINES)
    resolved = resolve_device("cpu" if engine == "mujoco" and device is None else device)
    if engine == "mujoco" and resolved.type == "cuda":
        raise ValueError("engine='mujoco' runs on a CPU; use device='cpu' or engine='mujoco_warp'")
    return engine or ("mujoco_warp" if resolved.type == "cuda" else "mujoco"), resolved


def prepare_spec(name: str, spec: mujoco.MjSpec, model: mujoco.MjModel, queries: Queries) -> None:
    """Add what the engine needs to `spec`, and move no id. `model` is `spec` compiled."""
    if queries.contacts and model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_SENSOR:
        raise ValueError("add_contact needs sensors; clear mjDSBL_SENSOR in builder.option")
    if name == "mujoco":
        from simstate.engines.mujoco_c import add_contact_sensors

        add_contact_sensors(spec, model, queries.contacts)


def guarantee_for(name: str, model: mujoco.MjModel) -> tuple[Guarantee, str]:
    """Return the guarantee that a build would give, and the reason.

    It raises as a build would for a model that the engine cannot run. MuJoCo Warp's is for a GPU.
    """
    if name == "mujoco":
        from simstate.engines.mujoco_c import MujocoEngine

        return MujocoEngine.guarantee, MujocoEngine.guarantee_reason
    from simstate.engines.mjwarp.plan import host_model, make_plan, put_model

    plan = make_plan(model, Settings(None, None, None), on_gpu=True)
    with warp_scope(CPU):
        put_model(host_model(model, plan), plan)
    return plan.guarantee, plan.reason


def least_bytes(name: str, model: mujoco.MjModel, settings: Settings) -> dict[str, int]:
    """Return a lower bound on the bytes that one env takes, by what they are for."""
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
    """Load the engine called `name`, and make one that steps `buffers`."""
    if model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_SLEEP:
        raise ValueError("sleeping keeps state that a reset cannot restore; clear mjENBL_SLEEP")
    if name == "mujoco":
        from simstate.engines.mujoco_c import MujocoEngine

        return MujocoEngine(model, buffers, settings)
    from simstate.engines.mjwarp.engine import MujocoWarpEngine

    return MujocoWarpEngine(model, buffers, settings)
