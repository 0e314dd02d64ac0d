"""Where a scene is granted the guarantee, no bit differs on a GPU, and the result is MuJoCo's."""

import numpy as np
import pytest

import simstate as ss
from guarantee_scenes import GENERATED, KINDS
from helpers import MODELS
from simstate.cli.main import main
from simstate.verification import model
from simstate.verification.model import ModelTrial

SCENES = KINDS | GENERATED
CHECKS = ["stays finite", "twice", "reversed", "a subset", "two envs", "alone"]
WHEEL = """<robot name="wheel"><link name="stand"/>
  <link name="wheel"><inertial><mass value="1"/><origin xyz="0.1 0 0"/>
    <inertia ixx="0.1" iyy="0.1" izz="0.1" ixy="0" ixz="0" iyz="0"/></inertial></link>
  <joint name="axle" type="continuous"><parent link="stand"/><child link="wheel"/>
    <axis xyz="0 1 0"/></joint></robot>"""


def after_20_steps(name, seed=0, **options):
    return ModelTrial(SCENES[name](), 8, 20, seed, options).run(range(8))[20]


@pytest.mark.cuda
@pytest.mark.parametrize("name", SCENES)
def test_no_bit_differs(name):
    report = ss.verify(SCENES[name](), 4096 if name in KINDS else 1024, 100, device="cuda")
    results = [(check.name, check.result) for check in report.checks]
    assert results == [(check, "passed") for check in CHECKS], report

    ours, other = (after_20_steps(name, seed, device="cuda")["engine/qpos"] for seed in (0, 1))
    assert (ours != other).any(axis=1).all()
    # The two engines give a box other contact points, so a few numbers may be far off.
    errors = abs(ours - after_20_steps(name, engine="mujoco")["engine/qpos"])
    assert np.median(errors) < 0.1 * np.median(abs(ours - other)) and errors.max() < 0.15


@pytest.mark.parametrize(
    ("name", "atol"),
    [
        ("everything, sparse", 1e-5),
        ("everything, sparse, elliptic, noslip", 1e-3),
        ("two humanoids with hands", 3e-3),
    ],
)
def test_the_ordered_sums_of_mujoco_warp_are_mujocos(name, atol, device):
    ours = after_20_steps(name, device=device, engine="mujoco_warp")
    expected = after_20_steps(name, engine="mujoco")
    assert np.median(abs(ours["engine/qpos"] - expected["engine/qpos"])) < 1e-6
    np.testing.assert_allclose(ours["engine/qpos"], expected["engine/qpos"], atol=atol)
    for sensor in (x for x in expected if x.startswith("sensor ")):
        np.testing.assert_allclose(ours[sensor], expected[sensor], atol=0.02, err_msg=sensor)


@pytest.mark.parametrize("kind", ["MJCF", "URDF"])
def test_verify_takes_a_model_file(capsys, tmp_path, kind, device):
    (tmp_path / "wheel.urdf").write_text(WHEEL)
    path = MODELS / "crawler.xml" if kind == "MJCF" else tmp_path / "wheel.urdf"
    command = ["verify", str(path), f"--device={device}", "--steps=25", "--num-envs=9"]
    assert main(command) == 0
    out = capsys.readouterr().out
    assert "9 envs, 25 steps" in out and "\nBATCH_INVARIANT: " in out and "ok: 6 passed" in out
    assert "BATCH_INVARIANT held on this device" in out


def test_verify_finds_a_model_whose_envs_depend_on_their_position(monkeypatch):
    start = ModelTrial.start

    def by_position(trial, scene, ids):
        start(trial, scene, range(len(ids)))

    monkeypatch.setattr(model.ModelTrial, "start", by_position)
    report = ss.verify(MODELS / "crawler.xml", steps=10, device="cpu")
    assert [x.name for x in report.checks if x.result == "failed"] == CHECKS[2:]
    assert "step 10, env 6: " in report.checks[-1].detail and "did not hold" in str(report)


def test_verify_gives_a_model_its_options_and_says_what_it_cannot_check():
    path = MODELS / "crawler.xml"
    report = ss.verify(path, 2, 50, device="cpu", timestep=1e9)
    assert not report.ok and "held" not in str(report)
    assert [x.result for x in ss.verify(path, 1, 5, device="cpu").checks][2:] == ["skipped"] * 4
    plain, number, name = (
        ModelTrial(path, 1, 10, 0, {"integrator": x, "device": "cpu"}).run([0])[10]["engine/qpos"]
        for x in ("Euler", 1, "RK4")
    )
    assert (number == name).all() and (plain != name).any()
    report = ss.verify(path, 2, 200, device="cpu", engine="mujoco_warp", guarantee="none", njmax=1)
    assert [check.result for check in report.checks] == ["passed", *["skipped"] * 5]
    assert "overflowed, so it ran with" in str(report) and "held" not in str(report)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["none.xml"], "there is no model file"),
        ([MODELS], "is not a model"),
        ([MODELS / "crawler.xml", "--option=foo=1"], "self_collision"),
        ([MODELS / "crawler.xml", "--option=cone=round"], "'round'"),
        ([MODELS / "crawler.xml", "--option=timestep=-1"], "timestep must be"),
    ],
)
def test_verify_names_what_is_wrong_with_a_model_or_its_options(capsys, arguments, cause):
    assert main(["verify", *map(str, arguments), "--device=cpu"]) == 1
    assert cause in capsys.readouterr().err
