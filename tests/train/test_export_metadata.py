"""What an exported policy says of its robot is what the simulator does."""

from importlib import metadata

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch

import robots
import simstate as ss
from exported import Exported, train
from helpers import ROOT, assert_same_bits
from learning import hash_of, same_step, script
from simstate.rl import RslRlEnv
from simstate.train.interface import describe_env, with_formulas
from simstate.wrappers import NormalizeObservation, NormalizeReward

pytestmark = pytest.mark.usefixtures("learner")
GO2 = "cmeel.prefix/share/example-robot-data/robots/go2_description/urdf/go2.urdf"
GO2 = metadata.distribution("example-robot-data").locate_file(GO2)
RIG = """<mujoco><compiler angle="radian"/><default><geom size="0.05" contype="0"/></default>
  <worldbody><body name="base"><geom/>
    <body name="upper" pos="0 0 1"><joint name="hip" range="-1 2"/><geom/>
      <body name="hand" pos="0 0 1"><joint name="wrist" type="ball"/><geom/>
        <body name="lower" pos="0 1 1"><joint name="knee" type="slide" range="0 0.5"/><geom/>
  </body></body></body></body></worldbody>
  <tendon><fixed name="rope"><joint joint="knee" coef="2"/></fixed></tendon>
  <actuator>
    <position name="second" joint="knee" kp="30" kv="3" forcerange="-7 7" ctrlrange="0 0.4"/>
    <position name="first" joint="hip" kp="20" kv="2" gear="2"/>
    <general name="pull" tendon="rope" gainprm="0.1" biastype="affine" biasprm="0 -5 -1"/>
    <velocity name="idle" joint="hip" kv="4"/>
  </actuator></mujoco>"""


class Rig(ss.Task):
    """A user's task, whose actuators are in another order than its joints and its actions."""

    timestep, substeps, episode_length = 0.004, 3, 50
    action_space = gym.spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, style="plain"):
        self.style = style

    def build(self, builder):
        self.rig = builder.add_articulation(
            "rig", mujoco.MjSpec.from_string(RIG), default_qpos={"hip": 0.3, "knee": 0.1}
        )
        builder.enable("gains", self.rig)
        self.memory = builder.add_field("memory")
        self.reach = builder.add_parameter("reach", 0.25)

    def reset(self):
        self.rig.set_kp(self.rng.uniform("kp", 100, 200, shape=2), actuators=["first", "second"])
        self.memory.set(self.rng.uniform("bias", 0, 0.01))
        self.rig.set_qpos(self.rng.uniform("hip", 1.0, 1.1, shape=1), joints="hip")

    def act(self, action):
        hip = 0.3 - self.reach.value * action[:, 2]
        if self.style == "filtered":
            self.memory.set(0.9 * hip + 0.1 * self.memory.value)
            hip = self.memory.value
        elif self.style == "biased":
            hip = hip + self.memory.value  # as a calibration error is
        elif self.style == "clocked":
            hip = hip + 0.1 * (0.2 * self.episode_step).sin()
        elif self.style == "damped":
            hip = hip - 0.01 * self.rig.qvel[:, 0]
        elif self.style == "squashed":
            hip = hip.tanh()
        elif self.style == "mixed":
            hip = hip + 0.01 * action[:, 1]
        elif self.style == "noisy":
            hip = hip + 0.01 * torch.rand_like(hip)
        elif self.style == "late":
            hip = torch.where(self.episode_step > 20, 0, hip)
        elif self.style.startswith("held"):
            hip = 0.625 + self.memory.value * (self.style != "held")
        elif self.style == "rare":  # in one env, far into the batch
            hip = hip + 0.1 * (torch.arange(self.num_envs) == 200)
        knee = self.rig.get_qpos("knee")[:, 0] + 0.02 * action[:, 0]
        if self.style == "wound":  # past its ctrlrange, to which only the engine clips it
            knee = self.rig.ctrl[:, 0] + 0.02 * action[:, 0]
        controls = torch.stack([knee, hip, 255 * action[:, 1].clamp(0, 1)], dim=1)
        self.rig.set_ctrl(controls, actuators=["second", "first", "pull"])

    def before_substep(self, i):
        if self.style == "overwritten":
            self.rig.set_ctrl(-self.rig.get_qpos("hip").square(), actuators="first")

    def evaluate(self):
        return ss.Outcome(-self.rig.qpos[:, 0])

    def observe(self):
        return self.rig.qpos


class AnyModel(ss.Task):
    def __init__(self, file):
        self.file = ROOT / "tests" / "models" / file

    def build(self, builder):
        self.robot = builder.add_articulation("a robot", self.file)
        self.action_space = gym.spaces.Box(-1, 1, (99,))

    def act(self, action):
        self.robot.set_ctrl(action[:, : self.robot.ctrl.shape[1]])

    def evaluate(self):
        return ss.Outcome()

    def observe(self):
        return self.robot.qpos


ss.register("tests/Rig-v0", Rig)
ss.register("tests/AnyModel-v0", AnyModel)


def describe(env):
    return with_formulas(describe_env(env), env.batch.core)


def control_of(formula, actions, position, control):
    """As the manual gives it."""
    base = {None: 0, "position": position, "control": control}[formula["relative_to"]]
    action = np.clip(actions[:, formula["index"]], *formula["clip"])
    return np.clip(base + formula["offset"] + formula["scale"] * action, *formula["range"])


def assert_formulas_hold(env, actuators, steps=6):
    """Over real steps, and returns how many actuators have a formula."""
    generator = torch.Generator().manual_seed(0)
    known = [x for x in actuators if "from_action" in x]
    for step in range(steps):
        before = {k: (x.qpos, x.ctrl) for k, x in env.env.scene.articulations.items()}
        actions = 1.5 * torch.randn(env.num_envs, env.num_actions, generator=generator)
        goes_on = ~env.step(actions)[2].numpy()
        for each in known if step else ():
            robot = env.env.scene.articulations[each["articulation"]]
            column = robot.actuator_names.index(each["name"])
            qpos, ctrl = (x.numpy() for x in before[each["articulation"]])
            position = qpos[:, robot.joint_names.index(each["joint"])]
            expected = control_of(each["from_action"], actions.numpy(), position, ctrl[:, column])
            limits = env.env.scene.simulation.model.actuator(f"{robot.name}/{each['name']}")
            given = robot.ctrl[:, column].numpy()
            given = given.clip(*limits.ctrlrange) if limits.ctrllimited else given
            assert goes_on.any()
            np.testing.assert_allclose(given[goes_on], expected[goes_on], atol=1e-5)
    return len(known)


@pytest.mark.parametrize(
    ("task", "options", "count"),
    [
        ("Ant", {}, 8),
        ("Humanoid", {}, 21),
        ("PushCube", {}, 7),
        ("PickCube", {"control_mode": "pd_joint_target_delta_pos"}, 8),
        ("Handover", {}, 2),  # the grippers: the arms' targets come from inverse kinematics
        ("StackCube", {"robot": "panda"}, 8),
        ("StackCube", {"robot": "panda", "control_mode": "pd_joint_pos"}, 8),
        ("StackCube", {"control_mode": "pd_joint_vel"}, 8),
    ],
)
def test_the_formulas_give_the_controls_of_a_shipped_task(task, options, count):
    options = options | ({"robot": robots.unseen("panda")} if "robot" in options else {})
    env = RslRlEnv(same_step(f"simstate/{task}-v0", 16, **options), seed=0)
    interface = describe(env)
    assert assert_formulas_hold(env, interface.actuators) == count
    if "robot" in options:
        elbow = interface.joints[3]
        assert (elbow["name"], elbow["gravity_compensation"]) == ("panda_joint4", 1)
        assert elbow["limits"] == [-3.0718, -0.0698]
        assert elbow["start_range"] == pytest.approx([-2.39, -2.39], abs=0.08)
        assert interface.actuators[3]["velocity_limit"] == 2.175
        follows = {"leader": "panda_finger_joint1", "offset": 0, "multiplier": 1}
        assert [x.get("mimic") for x in interface.joints] == [*[None] * 8, follows]


def test_a_go2_with_randomised_gains_has_its_nominal_ones_and_no_path(tmp_path):
    servos = "--option=servos={'kp': {'.*calf.*': 40, '.*': 25}, 'kd': 0.5}"
    flags = [f"--option=robot={GO2}", "--option=terrain=flat", servos]
    train(
        tmp_path,
        "simstate/QuadrupedRough-v0",
        *flags,
        "--option=stance=[0.1, 0.8, -1.5, 0.1, 0.8, -1.5, 0.1, 0.8, -1.5, 0.1, 0.8, -1.5]",
    )
    found = Exported(tmp_path / "policy.onnx").metadata
    legs = ("FL", "FR", "RL", "RR")
    names = [f"{leg}_{part}_joint" for leg in legs for part in ("hip", "thigh", "calf")]
    assert [x["name"] for x in found["joints"]] == [x["joint"] for x in found["actuators"]] == names
    assert [x["default_position"] for x in found["joints"]] == [0.1, 0.8, -1.5] * 4
    servos = [(x["type"], x["kp"], x["kd"], x["force_limit"]) for x in found["actuators"]]
    assert servos == [*[("position", 25, 0.5, 23.7)] * 2, ("position", 40, 0.5, 45.43)] * 4
    lines = [[x["from_action"][key] for key in ("scale", "offset")] for x in found["actuators"]]
    assert lines == [[0.25, 0.1], [0.25, 0.8], [0.25, -1.5]] * 4
    assert found["control_period"] == 0.02 and found["action_high"] == [5] * 12
    assert [(x["name"], x["size"]) for x in found["observation_groups"]] == [
        ("command", 5),
        ("proprioception", 135),
    ]
    content = (tmp_path / "policy.onnx").read_bytes()
    assert not any(x in content for x in (b"example-robot", b"site-packages", b".py", b".urdf"))


def test_a_users_own_task_is_described_as_its_model_and_its_curriculum_have_it(tmp_path):
    def build(run):
        env, ppo = script().build(run)
        collect = ppo.collect
        ppo.collect = lambda *x, **y: env.env.task.reach.set(0.75) or collect(*x, **y)
        return env, ppo

    train(tmp_path, "tests/Rig-v0", build=build)
    found = Exported(tmp_path / "policy.onnx").metadata
    assert (found["control_period"], found["action_low"]) == (0.012, [None] * 3)
    assert (found["iterations"], found["weights_sha256"]) == (1, hash_of(tmp_path))
    hip, wrist, knee = found["joints"]
    assert (hip["type"], hip["default_position"], hip["limits"]) == ("hinge", 0.3, [-1, 2])
    assert 1 < hip["start_range"][0] < hip["start_range"][1] < 1.1
    assert (wrist["type"], wrist["default_position"]) == ("ball", [1, 0, 0, 0])
    assert (knee["type"], knee["default_position"], knee["start_range"]) == (
        "slide",
        0.1,
        [0.1] * 2,
    )

    keys = ("name", "type", "joint", "gear", "kp", "kd", "force_limit")
    assert [tuple(map(x.get, keys)) for x in found["actuators"]] == [
        ("second", "position", "knee", 1, 30, 3, 7),
        ("first", "position", "hip", 2, 20, 2, None),
        ("pull", "other", None, None, 5, 1, None),
        ("idle", "velocity", "hip", 1, 0, 4, None),
    ]
    keys, free = ("index", "clip", "scale", "offset", "relative_to", "range"), [None, None]
    assert [tuple(x["from_action"][key] for key in keys) for x in found["actuators"]] == [
        (0, free, 0.02, 0, "position", [0, 0.4]),
        (2, free, -0.75, 0.3, None, free),
        (1, free, 255, 0, None, [0, 255]),
        (0, free, 0, 0, None, free),
    ]


@pytest.mark.parametrize(
    ("style", "count"),
    [
        *((x, 32) for x in ("filtered", "clocked", "damped", "squashed", "mixed", "overwritten")),
        *[("noisy", 32), ("wound", 32), ("biased", 1), ("late", 64), ("rare", 256)],
    ],
)
def test_a_control_that_no_formula_gives_has_none(style, count):
    env = RslRlEnv(same_step("tests/Rig-v0", count, style=style), seed=0)
    if style == "late":
        env.episode_length_buf = torch.arange(count) % 40
    known = [x["name"] for x in describe(env).actuators if "from_action" in x]
    assert known == ["first" if style == "wound" else "second", "pull", "idle"]


@pytest.mark.parametrize("style", ["held", "held by env"])
def test_a_servo_that_no_action_moves_has_its_target_if_all_envs_share_it(style):
    env = RslRlEnv(same_step("tests/Rig-v0", 8, style=style), seed=0)
    actuators = describe(env).actuators
    if style == "held":
        assert control_of(actuators[1]["from_action"], np.ones((1, 3)), 0, 0) == 0.625
    else:
        assert "from_action" not in actuators[1]


@pytest.mark.parametrize("mode", ["pd_joint_delta_pos", "pd_joint_target_delta_pos"])
def test_a_step_has_the_range_that_no_env_has_come_near(mode):
    found = describe(RslRlEnv(same_step("simstate/StackCube-v0", 64, control_mode=mode), seed=0))
    ranges = [x["from_action"]["range"] for x in found.actuators[:7]]
    np.testing.assert_allclose(ranges, [x["limits"] for x in found.joints[:7]], atol=1e-6)


@pytest.mark.parametrize("task", ["simstate/Quadruped-v0", "simstate/StackCube-v0"])
def test_describing_changes_no_bit_of_the_envs(task, device):
    def play(describes):
        env = RslRlEnv(same_step(task, 8, device), seed=3)
        results = []
        for step in range(6):
            if describes and step % 2 == 0:
                assert all("from_action" in x for x in describe(env).actuators)
            obs, reward, *_ = env.step(env.get_observations()["policy"][:, : env.num_actions].sin())
            results += [obs["policy"], reward]
        return results

    assert_same_bits(play(True), play(False))


@pytest.mark.parametrize("file", ["everything.xml", "kitchen_sink/scene.xml", "hopper.urdf"])
def test_every_kind_of_joint_and_actuator_is_described(file):
    env = RslRlEnv(same_step("tests/AnyModel-v0", 32, file=file), seed=0)
    interface, robot = describe(env), env.env.task.robot
    assert [x["name"] for x in interface.joints] == robot.joint_names
    assert [x["name"] for x in interface.actuators] == robot.actuator_names
    assert [x.get("kp", 0) for x in interface.actuators] == pytest.approx(robot.kp[0].tolist())
    model = env.env.scene.to_mujoco(0)[0]
    indices = [x["from_action"]["index"] for x in interface.actuators if "from_action" in x]
    assert indices == model.actuator_ctrladr[model.actuator_ctrlnum == 1].tolist()


def test_compiled_hooks_have_the_same_formulas_before_their_first_step(device):
    envs = (same_step("simstate/Cartpole-v0", 4, device, compile=x) for x in (False, True))
    plain, compiled = (describe(RslRlEnv(env, seed=0)).actuators for env in envs)
    assert compiled == plain and "from_action" in plain[0]


class Halving(gym.vector.VectorActionWrapper):
    def actions(self, actions):
        return actions / 2


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize("wrapper", [NormalizeReward, Halving, NormalizeObservation])
def test_a_wrapper_that_the_file_lacks_is_named(tmp_path, monkeypatch, capsys, wrapper):
    monkeypatch.setattr(script(), "RslRlEnv", lambda env, seed: RslRlEnv(wrapper(env), seed=seed))
    train(tmp_path, "simstate/Cartpole-v0")
    err = capsys.readouterr().err
    if wrapper is NormalizeObservation:
        assert "whose statistics no checkpoint holds" in err and not list(tmp_path.glob("*.onnx"))
        return
    found, is_lacking = Exported(tmp_path / "policy.onnx").metadata, wrapper is Halving
    assert found["wrappers"] == ["Halving"] * is_lacking
    assert ("lacks the env's wrappers (Halving)" in err) == is_lacking
    assert ("from_action" in found["actuators"][0]) != is_lacking
