"""Which guarantee a model gets on MuJoCo Warp, and what that rests on."""

import ast
import re
import runpy

import mujoco
import mujoco_warp as mjw
import pytest
import warp as wp
from mujoco_warp import DeterminismType
from mujoco_warp._src import solver
from warp._src.types import type_scalar_type

import simstate as ss
from guarantee_scenes import GENERATED, KINDS
from helpers import ROOT
from simstate.compute.compiling import Variant
from simstate.compute.streams import capture_warp
from simstate.engines.mjwarp import features, private, sums
from simstate.engines.mjwarp.plan import make_plan
from simstate.engines.protocol import Declared, Settings
from simstate.verification.model import ModelTrial

TENDON = '<tendon><fixed><joint joint="j0" coef="1"/></fixed></tendon>'


def pendulums(dofs, extra="", option=""):
    bodies = "".join(
        f'<body pos="{i} 0 1"><joint name="j{i}"/><geom size="0.1"/></body>' for i in range(dofs)
    )
    xml = f"<mujoco><option {option}/><worldbody>{bodies}</worldbody>{extra}</mujoco>"
    return mujoco.MjSpec.from_string(xml)


def plan(spec, guarantee=None, njmax=None):
    return make_plan(spec.compile(), Settings(guarantee, None, njmax), on_gpu=True)


def test_guarantees_are_ordered():
    assert ss.Guarantee.NONE < ss.Guarantee.REPEATABLE < ss.Guarantee.BATCH_INVARIANT


def test_every_test_scene_is_granted_the_guarantee_whatever_its_room():
    for make in (KINDS | GENERATED).values():
        spec = make()
        for asked, njmax in ((None, None), (ss.Guarantee.REPEATABLE, 5000)):
            chosen = plan(spec, asked, njmax)
            assert chosen.guarantee is ss.Guarantee.BATCH_INVARIANT
            assert not chosen.determinism & DeterminismType.ATOMICS
    assert plan(spec, ss.Guarantee.NONE).determinism == DeterminismType.NONE


def test_the_reason_says_what_a_large_scene_costs():
    assert "costs" in plan(pendulums(97)).reason and "costs" not in plan(pendulums(96)).reason


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (pendulums(49, option='solver="CG"'), "cg with over 48 degrees"),
        (pendulums(2, option='integrator="discrete"'), "the integrator type discrete"),
        (pendulums(2, option='iterations="0"'), "no iterations"),
        (pendulums(2, '<option><flag speculative="enable"/></option>'), "the flag speculative"),
        (pendulums(2, '<option><flag fwdinv="enable"/></option>'), "fwdinv"),
    ],
)
def test_a_feature_that_is_not_listed_withholds_the_guarantee(spec, reason):
    chosen = plan(spec)
    assert (chosen.guarantee, chosen.determinism) == (ss.Guarantee.REPEATABLE, DeterminismType.ALL)
    assert reason in chosen.reason
    with pytest.raises(ValueError, match=f"{reason}.*engine='mujoco'"):
        plan(spec, ss.Guarantee.BATCH_INVARIANT)


def test_a_count_that_is_not_listed_withholds_the_guarantee(monkeypatch):
    monkeypatch.setattr(features, "_COUNTS", features._COUNTS.replace("ntendon", ""))
    assert plan(pendulums(2)).guarantee is ss.Guarantee.BATCH_INVARIANT
    assert "counts as ntendon" in plan(pendulums(2, TENDON)).reason


def test_each_listed_feature_is_in_a_test_scene():
    models = [make().compile() for make in (KINDS | GENERATED).values()]
    for field, (enum, _, known) in features._KINDS.items():
        values = {int(x) for model in models for x in features._values(model, field)}
        assert {features._short(enum(value)) for value in values} == set(known.split())


def test_a_feature_that_mujoco_warp_lacks_is_named():
    builder = ss.SceneBuilder()
    builder.option.solver = mujoco.mjtSolver.mjSOL_PGS
    builder.add_sphere("ball", 0.1)
    with pytest.raises(ValueError, match="PGS.*engine='mujoco'"):
        builder.build(1, device="cpu", engine="mujoco_warp")
    assert builder.build(1, engine="mujoco").guarantee is ss.Guarantee.BATCH_INVARIANT


def adds_floats_atomically(kernel):
    """Whether the kernel's own body has an atomic sum into an array of floats."""
    floats = {
        each.label
        for each in kernel.adj.args
        if type_scalar_type(getattr(each.type, "dtype", int)) is wp.float32
    }
    targets = re.findall(r"wp\.atomic_(?:add|sub)\((\w+)", ast.unparse(kernel.adj.tree))
    return bool(floats.intersection(targets))


def test_no_kernel_that_a_step_launches_is_left_to_race(monkeypatch):
    launched = set()
    for name in ("everything, sparse, elliptic, noslip", "everything, sparse, implicit"):
        options = {"device": "cpu", "engine": "mujoco_warp"}
        engine, missing = ModelTrial(KINDS[name](), 1, 1, 0, options).build(1).simulation.engine, []
        listing = engine.dispatcher._intercepting(engine.model, engine.data, missing)
        with monkeypatch.context() as patch, listing:
            patch.setattr(Variant, "is_compiled", lambda *_: False)
            capture_warp(engine._device, lambda e=engine: mjw.step(e.model, e.data))
        launched |= {kernel for each in missing for kernel in each.module.kernels.values()}
    racing = {private.part_of(x).name for x in launched if adds_floats_atomically(x)}
    assert racing == {
        "_apply_ft_scatter",  # ordered where two bodies that take forces share a joint
        "deriv_rne_body2jnt_sparse",  # adds once to each entry
        "_efc_contact_jac_sparse",  # its sums are made again
    }
    ordered = sums.racing_sums(engine._host, Declared())
    assert len([x for x in launched if x.key.endswith("_in_order")]) >= len(ordered) > 20


def test_only_one_module_names_the_private_parts_of_mujoco_warp():
    sources = {x: x.read_text(encoding="utf-8") for x in (ROOT / "simstate").rglob("*.py")}
    assert [x.name for x, text in sources.items() if "mujoco_warp._src" in text] == ["private.py"]
    importing = (x for x, text in sources.items() if re.search("(import|from) mujoco_warp", text))
    assert {path.parent.name for path in importing} == {"mjwarp"}


def test_a_private_part_that_mujoco_warp_lacks_is_named(monkeypatch):
    assert len(private.PARTS) > 50
    for part in private.PARTS:
        assert part.find() is not None
        with monkeypatch.context() as patch:
            patch.delattr(part.owner, part.name)
            with pytest.raises(ImportError, match=f"lacks {part.module}.{part.name}, which"):
                runpy.run_path(private.__file__)


def test_other_users_of_mujoco_warp_get_it_unchanged():
    def parts():
        return [wp.launch, wp.launch_tiled, *(part.find() for part in private.PARTS)]

    before, builder = parts(), ss.SceneBuilder()
    builder.add_sphere("ball", 0.1)
    engine = builder.build(1, device="cpu", engine="mujoco_warp").simulation.engine
    with pytest.raises(ZeroDivisionError):
        engine.dispatcher.run(lambda *_: 1 / (parts() == before), engine.model, engine.data)
    assert parts() == before


@pytest.mark.cuda
@pytest.mark.parametrize(("dofs", "cone"), [(1, 0), (32, 0), (33, 0), (48, 0), (1, 1), (32, 1)])
def test_a_dense_model_gets_the_on_chip_solver_whatever_its_room(dofs, cone):
    builder, found = ss.SceneBuilder(), []
    builder.option.cone = cone
    builder.add_articulation("robot", pendulums(dofs))
    engine = builder.build(2, device="cuda", njmax=4000).simulation.engine

    def ask(model, data):
        found.extend([solver._megakernel_supported(model), solver._megakernel_onchip(model, data)])

    engine.dispatcher.run(ask, engine.model, engine.data)
    assert found == [True, True]
