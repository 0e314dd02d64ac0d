"""A scene's options: the user's, or else a file's, or else ours."""

from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import assert_close, compiled, make
from simstate.assets.options import FIELDS, stated_options

GYMNASIUM = sorted((Path(gym.__file__).parent / "envs" / "mujoco" / "assets").glob("*.xml"))
BALL = '<worldbody><body pos="0 0 1"><freejoint/><geom size="0.1"/></body></worldbody>'
EULER, FAST = mujoco.mjtIntegrator.mjINT_EULER, mujoco.mjtIntegrator.mjINT_IMPLICITFAST
CONTACT, GRAVITY = (
    int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{x}")) for x in ("CONTACT", "GRAVITY")
)


def ball(attributes="", flags=""):
    option = f"<option {attributes}><flag {flags}/></option>"
    return mujoco.MjSpec.from_string(f"<mujoco>{option}{BALL}</mujoco>")


def builder_of(*models, **options):
    builder = ss.SceneBuilder(**options)
    for name, model in zip("abcd", models, strict=False):
        builder.add_articulation(name, model)
    return builder


@pytest.mark.parametrize("path", GYMNASIUM, ids=lambda path: path.stem)
def test_each_of_gymnasiums_models_follows_plain_mujoco(path):
    builder = ss.SceneBuilder()
    robot = builder.add_articulation("robot", path)
    scene = builder.build(1, device="cpu")
    model = mujoco.MjSpec.from_file(str(path)).compile()
    data, rng = mujoco.MjData(model), np.random.default_rng(0)
    for _ in range(10):
        data.ctrl = rng.uniform(*model.actuator_ctrlrange.T).astype(np.float32)
        robot.set_ctrl(data.ctrl)
        scene.step(5)
        mujoco.mj_step(model, data, 5)
    assert abs(data.qpos - model.qpos0).max() > 0.001
    assert_close(scene.snapshot().data.parts()["engine/qpos"][0], data.qpos, atol=1e-6)


def test_a_file_goes_before_our_defaults_even_where_it_states_mujocos():
    option = compiled(builder_of(ball())).opt
    assert (option.timestep, option.integrator) == (0.005, FAST)
    stated = ball('timestep="0.002" integrator="Euler"')
    option = compiled(builder_of(ball(), stated, ball('impratio="10"'), stated)).opt
    assert (option.timestep, option.integrator, option.impratio) == (0.002, EULER, 10)


def test_each_field_is_known_to_be_stated():
    enums = {"integrator": "Euler", "cone": "pyramidal", "jacobian": "auto", "solver": "Newton"}
    for name in set(FIELDS) - {
        "disableflags",
        "enableflags",
        "disableactuator",
        "fricmix",
        "solmix",
    }:
        value = enums.get(name) or " ".join(map(str, np.ravel(getattr(mujoco.MjOption(), name))))
        assert [key.field for key in stated_options(ball(f'{name}="{value}"'))] == [name]


def test_a_spec_that_was_changed_in_code_counts_and_is_left_alone():
    spec = ball()
    spec.option.gravity = (0, 0, -1)
    assert compiled(builder_of(spec)).opt.gravity[2] == -1 and spec.option.timestep == 0.002


@pytest.mark.parametrize("first", ["user", "file"])
def test_the_user_goes_before_a_file_even_with_our_default(first):
    builder = ss.SceneBuilder(timestep=0.005)

    def choose():
        builder.option.integrator = FAST
        builder.option.gravity[2] = -9.81
        np.copyto(builder.option.wind, [1, 0, 0])
        builder.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_GRAVITY

    def add():
        stated = 'timestep="0.1" integrator="RK4" gravity="0 0 0" wind="0 2 0" cone="elliptic"'
        builder.add_articulation("a", ball(stated, 'contact="disable" gravity="enable"'))

    for act in (choose, add) if first == "user" else (add, choose):
        act()
    option = compiled(builder).opt
    assert (option.timestep, option.integrator, option.gravity[2]) == (0.005, FAST, -9.81)
    assert option.wind.tolist() == [1, 0, 0] and option.disableflags == CONTACT | GRAVITY
    assert option.cone == builder.option.cone == mujoco.mjtCone.mjCONE_ELLIPTIC
    builder.option.disableflags &= ~CONTACT
    assert compiled(builder).opt.disableflags == GRAVITY


def test_files_that_disagree_are_refused_until_the_user_chooses():
    builder = builder_of(
        ball('integrator="RK4"', 'contact="disable"'),
        ball('integrator="Euler"', 'contact="enable"'),
    )
    message = (
        "integrator is mjINT_RK4 in 'a' and mjINT_EULER in 'b'; disableflags is with "
        "mjDSBL_CONTACT in 'a' and without mjDSBL_CONTACT in 'b'. Choose .* builder.option.integ"
    )
    with pytest.raises(ValueError, match=message):
        builder.build(1, device="cpu")
    builder.option.integrator, builder.option.disableflags = EULER, 0
    assert compiled(builder).opt.integrator == EULER
    with pytest.raises(AttributeError, match="no option 'gravty'"):
        builder.option.gravty = 0


class Falling(ss.Task):
    substeps, action_space = 2, gym.spaces.Discrete(1)

    def build(self, builder):
        self.ball = builder.add_articulation("ball", ball('timestep="0.02"'))
        self.seen = self.dt

    def act(self, action):
        pass

    def evaluate(self):
        return ss.Outcome()

    def observe(self):
        return self.ball.linear_velocity


@pytest.mark.parametrize(("own", "dt"), [({}, 0.04), ({"timestep": 0.005}, 0.01)])
def test_a_task_has_its_files_timestep_unless_it_sets_one(own, dt):
    env = make(type("Task", (Falling,), own), 1, device="cpu")
    env.reset(seed=0)
    assert env.task.dt == env.task.seen == dt
    assert_close(env.step(torch.zeros(1, dtype=int))[0], [0, 0, -9.81 * dt])


def test_a_task_that_read_a_timestep_which_a_file_then_replaced_is_refused():
    class Early(Falling):
        def build(self, builder):
            self.rate = 1 / self.dt
            super().build(builder)

    with pytest.raises(ValueError, match="while that was 0.005, and it then became 0.02"):
        make(Early, 1, device="cpu")


@pytest.mark.parametrize("friction", [1e-4, 3e-3])
@pytest.mark.parametrize("slippery", ["ground", "box"])
def test_a_very_low_friction_brakes_a_box_by_that_much(physics, slippery, friction):
    builder, frictions = ss.SceneBuilder(), {slippery: friction}
    builder.add_ground(friction=frictions.get("ground"))
    box = builder.add_box("box", 0.02, friction=frictions.get("box"), pose=ss.Pose([0, 0, 0.02]))
    scene = builder.build(1, **physics)
    box.set_linear_velocity([1, 0, 0])
    scene.step(400)
    assert_close(box.pose.p[0, 2], 0.02, atol=1e-3)
    assert float(1 - box.linear_velocity[0, 0]) == pytest.approx(friction * 9.81 * 2, rel=0.03)


def test_only_a_friction_that_needs_elliptic_cones_asks_for_them():
    builder = builder_of(ball('cone="pyramidal"'))
    for i, options in enumerate([{"friction": 0}, {"friction": 0.01}, {}]):
        builder.add_sphere(f"plain{i}", 0.1, **options)
    builder.add_sphere("ghost", 0.1, friction=0.001, collide=False)
    assert builder.option.cone == mujoco.mjtCone.mjCONE_PYRAMIDAL
    builder.add_sphere("ice", 0.1, friction=0.001)
    with pytest.raises(ValueError, match=r"ELLIPTIC in 'ice', whose friction of 0\.001 is too low"):
        builder.build(1, device="cpu")
    builder.option.cone = mujoco.mjtCone.mjCONE_PYRAMIDAL
    assert compiled(builder).opt.cone == mujoco.mjtCone.mjCONE_PYRAMIDAL
