"""The pages of a recording and of a model, through their inputs and in a browser."""

import html
import queue
import threading
from contextlib import ExitStack, contextmanager
from math import nan, pi

import mujoco
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import assert_close, assert_same_bits, make, random_actions
from simstate.cli.main import main
from simstate.recording.reader import Reader
from simstate.recording.remake import remake_to_watch
from simstate.recording.timeline import ReplayEnv
from simstate.viewer.frames import Wanted, read_frame
from simstate.viewer.model import ModelViewer
from simstate.viewer.recording import RecordingViewer
from simstate.viewer.server import Server
from viewer.browser import changed

CARTPOLE = "simstate/Cartpole-v0"
ARM = """<mujoco><compiler angle="radian"/><default><geom type="capsule" size="0.04"/></default>
  <worldbody><body name="base" pos="0 0 1"><freejoint/><geom type="sphere" size="0.1"/>
    <body name="upper"><joint name="&lt;b&gt;lift" axis="0 1 0" range="-1.5 0.5"/>
      <geom fromto="0 0 0 0.5 0 0" rgba="1 0 0 1"/>
      <body name="lower" pos="0.5 0 0"><joint name="elbow" type="ball" range="0 1"/>
        <geom fromto="0 0 0 0.2 0 0"/>
        <body name="jaw" pos="0.2 0 0"><joint name="spin"/><geom type="sphere" pos="0.1 0 0"/>
          <body name="tip"><joint name="follower" type="slide"/><geom type="sphere"/></body>
    </body></body></body></body>
    <body name="goal" mocap="true"><geom type="sphere" contype="0" conaffinity="0"/></body>
  </worldbody><equality><joint joint1="follower" joint2="spin" polycoef="0 0.1 0 0 0"/></equality>
  <keyframe><key name="bent" qpos="2 0 1 0.8 0 0.6 0  -1  0.96 0.28 0 0  5 0.5" mpos="1 2 3"/>
  </keyframe></mujoco>"""


@contextmanager
def viewing(monkeypatch, kind, *arguments):
    """Runs the command in a thread, and yields its viewer and its server."""
    viewers, codes, run = queue.Queue(), [], kind.run
    monkeypatch.setattr(kind, "run", lambda viewer: viewers.put(viewer) or run(viewer))
    command = ["view", *map(str, arguments), "--port=0"]
    thread = threading.Thread(target=lambda: (codes.append(main(command)), viewers.put(None)))
    thread.start()
    viewer = viewers.get(timeout=300)
    assert viewer is not None
    with viewer._server as server:
        yield viewer, server
    thread.join()
    assert codes == [0]


@pytest.fixture
def page_of():
    """Opens a recording's page, which the test then serves itself."""
    with ExitStack() as servers:

        def page_of(path):
            reader = Reader(path)
            alone = ReplayEnv(remake_to_watch(reader.manifest, None, {}), reader.manifest)
            return RecordingViewer(reader, alone, servers.enter_context(Server(port=0)))

        yield page_of


def served(viewer):
    """Returns what the page says, once it has done all that is asked."""
    viewer.serve()
    while viewer.timeline and not viewer.timeline.is_complete:
        viewer.serve()
    return html.unescape(viewer.episodes._summary.content + viewer._status.content)


def recorder(path, task=CARTPOLE, num_envs=4, **options):
    env = ss.Recorder(
        make(task, num_envs, **{"device": "cpu", "on_fault": "ignore"} | options), path
    )
    env.reset(seed=1)
    return env


def test_the_slider_reaches_a_recorded_fault(tmp_path, monkeypatch, open_tab):
    env = recorder(tmp_path, "simstate/Ant-v0")
    for step in range(1, 15):
        env.step(torch.tensor([[0], [0], [nan if step == 13 else 0.3], [0]]).expand(4, 8))
    env.close()
    with viewing(monkeypatch, RecordingViewer, tmp_path) as (viewer, server):
        tab = open_tab(server.url)
        tab.wait_for_text("Env 2, episode 0: terminated, fault ACTION")
        start = tab.still_picture()
        tab.drag("At step", 1)
        tab.wait_for_text("Fault ACTION: action[0] is nan")
        assert "Step 13 of 13" in tab.text() and "The picture is of step 12" in tab.text()
        end = tab.still_picture(lambda picture: changed(start, picture) > 0.002)
        tab.drag("At step", 0)
        tab.wait_for_text("Step 0 of 13")
        back = tab.still_picture(lambda picture: changed(start, picture) == 0)
        assert changed(end, back) > 0.002 and "Fault ACTION" not in tab.text()

        tab.click("Play")
        tab.wait_for_text("Step 13 of 13")
        tab.wait_until(lambda: viewer.pace.is_paused)
        tab.click("Back")
        tab.wait_for_text("Step 12 of 13")
        tab.choose("Episode", "env 3, episode 0")
        tab.wait_for_text("Step 0 of 14")
        assert tab.foreign_requests == tab.errors == []


def test_the_page_draws_what_the_live_batch_had(tmp_path, page_of, physics):
    """Under MuJoCo Warp the contacts are those of the replay's step."""
    env = recorder(tmp_path, "tests/Yard-v0", ending=0, **physics)
    live = []
    for action in random_actions(env, 6):
        env.step(action)
        live.append(read_frame(env.unwrapped.scene.simulation, range(2, 3), Wanted(contacts=True)))
    env.close()
    viewer = page_of(tmp_path)
    viewer.stage.options["contacts"].value = True
    viewer.episodes.pick(2, 0)
    served(viewer)

    def listed(frame):
        rows = frame.contacts[0][~np.isnan(frame.contacts[0, :, 0])]
        return rows[np.lexsort(rows.T)]

    for step in (6, 2, 5):
        viewer.slider.value = step
        assert f"Step {step} of 6" in served(viewer)
        for plot in (viewer._reward_plot, viewer._other_plot):
            steps, *_, is_shaded = plot.handle.data
            assert steps[is_shaded == 1].tolist() == list(range(1, step + 1))
            assert steps[is_shaded == 0].tolist() == list(range(step, 7))
        assert_same_bits(viewer.stage.frame.bodies, live[step - 1].bodies)
        assert_same_bits(listed(viewer.stage.frame), listed(live[step - 1]))
    assert len(listed(live[5])) and listed(live[5])[:, 3:].any()
    newtons = np.linalg.norm(listed(live[4])[:, 3:], axis=1)
    assert f"Contacts: {len(newtons)}, of up to {newtons.max():.3g} N" in served(viewer)
    assert viewer._series["steps"].tolist() == [1, 2, 3, 4, 5, 6]


def test_any_error_of_the_task_in_a_replay_leaves_the_page_up(tmp_path, page_of, monkeypatch):
    env = recorder(tmp_path)
    env.step(torch.zeros(4, 1))
    env.close()
    viewer = page_of(tmp_path)
    monkeypatch.setattr(type(env.unwrapped.task), "act", lambda _, action: action[3])
    assert "it does not replay here: index 3 is out of bounds" in served(viewer)


def test_the_replay_of_a_watched_env_opens_no_viewer(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SIMSTATE_VIEWER_PORT", "0")
    env = recorder(tmp_path, render_mode="human")
    env.step(torch.zeros(4, 1))
    env.close()
    assert "viewer:" in capsys.readouterr().out
    assert main(["replay", str(tmp_path), "--env=0", "--episode=0"]) == 0
    assert "viewer:" not in capsys.readouterr().out


def test_a_long_list_has_pages_and_finds_an_env(tmp_path, page_of):
    env = recorder(tmp_path, num_envs=150, episode_length=2, autoreset_mode="SameStep")
    for step in range(4):
        env.step(torch.zeros(150, 1).index_fill(0, torch.tensor([77]), nan if step == 3 else 0))
    env.close()
    viewer = page_of(tmp_path)
    inputs = viewer.episodes.inputs
    assert "300 episodes, 1 with a fault, on 3 pages" in served(viewer)
    assert inputs["episode"].value == "1. env 77, episode 1: fault ACTION, 2 steps"
    inputs["page"].value = 3
    served(viewer)
    assert inputs["episode"].options[-1].startswith("300. env 149, episode 1")
    for text, expected in [
        ("149", "Env 149, episode 0"),
        ("150", "holds no episode of env 150"),
        ("<b>", "an env is a whole number, got '<b>'"),
        ("", "Env 77, episode 1"),
    ]:
        inputs["env"].value = text
        assert expected in served(viewer) and "<b>" not in viewer.episodes._summary.content
    viewer.episodes.pick(5, 1)
    assert "Env 5, episode 1" in served(viewer)


def test_a_recording_may_grow_and_lose_files_while_it_is_open(tmp_path, page_of):
    env = recorder(tmp_path)
    viewer = page_of(tmp_path)
    assert "0 episodes" in served(viewer) and "may still grow" in served(viewer)
    for steps, env_id in ((3, 0), (6, 2)):
        for _ in range(3):
            env.step(torch.zeros(4, 1))
        env.flush()
        viewer.episodes.ask_to_read_again()
        assert f"Env {env_id}, " in served(viewer) and f"Step 0 of {steps}" in served(viewer)
        viewer.episodes.inputs["episode"].value = viewer.episodes.inputs["episode"].options[2]
    env.close()

    other = page_of(tmp_path)
    (tmp_path / "chunk-000001.safetensors").unlink()
    assert "chunk-000001.safetensors is missing" in served(other) and other.timeline is None
    other.episodes.ask_to_read_again()
    with pytest.warns(UserWarning, match="are lost"):
        assert "Steps 4 to 6 of the recording are lost" in served(other)
    assert "Step 0 of 3" in served(other)


def test_a_joints_slider_moves_the_drawn_robot(tmp_path, monkeypatch, open_tab):
    (tmp_path / "arm.xml").write_text(ARM)

    def height_of_red(picture):
        return -np.nonzero(picture[..., 0].astype(int) - picture[..., 2] > 60)[0].mean()

    with viewing(monkeypatch, ModelViewer, tmp_path / "arm.xml") as (_, server):
        tab = open_tab(server.url)
        level = tab.still_picture(lambda picture: (picture[..., 0] > 2.0 * picture[..., 2]).any())
        tab.drag("<b>lift", 0)
        raised = tab.still_picture(lambda picture: changed(level, picture) > 0.002)
        assert height_of_red(raised) > height_of_red(level) + 2
        tab.click("Reset joints")
        tab.still_picture(lambda picture: changed(level, picture) == 0)
        assert tab.foreign_requests == tab.errors == []


def test_sliders_and_keyframes_pose_a_model_as_mujoco_does(tmp_path, monkeypatch):
    (tmp_path / "arm.xml").write_text(ARM)
    model = mujoco.MjModel.from_xml_string(ARM)
    data = mujoco.MjData(model)

    def check(viewer):
        viewer.serve()
        mujoco.mj_kinematics(model, data)
        rows = zip(viewer._scene.simulation.body_names, viewer.stage.frame.bodies[0], strict=True)
        drawn = {name: row for name, row in rows if "/" in name}
        assert {"robot/tip", "robot/goal"} <= drawn.keys()
        for name, row in drawn.items():
            assert_close(row[:3], data.body(name.removeprefix("robot/")).xpos)

    def run(viewer):
        joints = viewer.joints
        ends = {name: (sliders[0].min, sliders[0].max) for name, sliders in joints.items()}
        assert ends["<b>lift"] == (-1.5, 0.5) and ends["elbow"] == (-1, 1)
        assert ends["spin"] == pytest.approx((-pi, 5), abs=1e-4)  # as far as the keyframe
        assert joints["follower"][0].disabled and not joints["spin"][0].disabled
        check(viewer)

        joints["<b>lift"][0].value = 9  # typed, and beyond its limit
        joints["spin"][0].value = 2
        joints["elbow"][1].value = 0.6
        viewer.base[1].value = 0.5
        viewer.base[5].value = pi / 2
        data.qpos = [0, 0.5, 1, 1, 0, 0, 1, 0.5, np.cos(0.3), 0, np.sin(0.3), 0, 2, 0.2]
        check(viewer)
        assert joints["follower"][0].value == pytest.approx(0.2)

        for slider in joints["elbow"]:
            slider.value = 1
        viewer.serve()
        assert_close(viewer._robot.get_qpos("elbow")[0, 0], np.cos(0.5))

        viewer.keyframe.value = "0: bent"
        viewer._ask_for_keyframe()
        mujoco.mj_resetDataKeyframe(model, data, 0)
        check(viewer)

    monkeypatch.setattr(ModelViewer, "run", run)
    assert main(["view", str(tmp_path / "arm.xml"), "--port=0", "--traceback"]) == 0
