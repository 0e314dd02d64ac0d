import mujoco
import pytest
from mujoco_warp import DeterminismType
from mujoco_warp._src import solver
from simstate.engines.warp_plan import make_plan

import simstate as ss
from simstate.engines.protocol import Settings

TENDON = '<tendon><fixed><joint joint="j0" coef="1"/></fixed></tendon>'
TWO_MOTORS = '<actuator><motor joint="j0"/><motor joint="j0"/></actuator>'


def pendulums(dofs, extra="", option=""):
    bodies = "".join(
        f'<body pos="{i} 0 1"><joint name="j{i}"/><geom size="0.1"/></body>' for i in range(dofs)
    )
    xml = f"<mujoco><option {option}/><worldbody>{bodies}</worldbody>{extra}</mujoco>"
    return mujoco.MjSpec.from_string(xml)


def plan(spec, guarantee=None, njmax=None, on_gpu=True):
    return make_plan(spec.compile(), Settings(guarantee, None, njmax), 4096, on_gpu)


def test_guarantees_are_ordered():
    assert ss.Guarantee.NONE < ss.Guarantee.REPEATABLE < ss.Guarantee.BATCH_INVARIANT


@pytest.mark.parametrize("spec", [pendulums(48), pendulums(32, option='cone="elliptic"')])
def test_a_model_within_the_limits_needs_only_the_sorts(spec):
    for asked in (None, ss.Guarantee.REPEATABLE, ss.Guarantee.BATCH_INVARIANT):
        chosen = plan(spec, asked)
        assert chosen.guarantee is ss.Guarantee.BATCH_INVARIANT
        assert chosen.determinism == DeterminismType.CONTACTS | DeterminismType.CONSTRAINT
    assert plan(spec, ss.Guarantee.NONE).determinism == DeterminismType.NONE


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (pendulums(49), "49 degrees of freedom"),
        (pendulums(33, option='cone="elliptic"'), "33 degrees of freedom, over 32"),
        (pendulums(2, option='solver="CG"'), "not Newton"),
        (pendulums(2, option='jacobian="sparse"'), "sparse"),
        (pendulums(2, option='integrator="implicit"'), "integrator"),
        (pendulums(2, option='density="1"'), "fluid"),
        (pendulums(2, TENDON), "tendons"),
        (pendulums(2, TWO_MOTORS), "several actuators"),
    ],
)
def test_a_model_beyond_them_is_only_repeatable(spec, reason):
    chosen = plan(spec)
    assert (chosen.guarantee, chosen.determinism) == (ss.Guarantee.REPEATABLE, DeterminismType.ALL)
    assert reason in chosen.reason
    with pytest.raises(ValueError, match=f"{reason}.*engine='mujoco'"):
        plan(spec, ss.Guarantee.BATCH_INVARIANT)


def test_a_feature_that_mujoco_warp_lacks_is_named():
    builder = ss.SceneBuilder()
    builder.option.solver = mujoco.mjtSolver.mjSOL_PGS
    builder.add_sphere("ball", 0.1)
    with pytest.raises(ValueError, match="PGS.*engine='mujoco'"):
        builder.build(1, device="cpu", engine="mujoco_warp")
    assert builder.build(1, engine="mujoco").guarantee is ss.Guarantee.BATCH_INVARIANT


@pytest.mark.cuda
def test_the_slow_settings_come_with_one_warning():
    builder = ss.SceneBuilder()
    builder.add_articulation("robot", pendulums(2, TENDON))
    with pytest.warns(UserWarning, match="slower.*tendons") as caught:
        scene = builder.build(2, device="cuda")
    assert len(caught) == 1
    assert scene.guarantee is ss.Guarantee.REPEATABLE and "tendons" in scene.guarantee_reason


@pytest.mark.cuda
@pytest.mark.parametrize(("dofs", "cone"), [(1, 0), (32, 0), (33, 0), (48, 0), (1, 1), (32, 1)])
def test_our_limits_lie_within_mujoco_warps(dofs, cone):
    builder = ss.SceneBuilder()
    builder.option.cone = cone
    builder.add_articulation("robot", pendulums(dofs))
    engine = builder.build(2, device="cuda", njmax=336, guarantee="batch_invariant")._engine
    assert solver._megakernel_supported(engine.model)
    assert solver._megakernel_onchip(engine.model, engine.data)
