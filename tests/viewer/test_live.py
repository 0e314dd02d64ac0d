"""The viewer of a running env: its controls, and that it changes and costs nothing."""

import math
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import benchmark
import simstate as ss
from helpers import Yard, assert_close, assert_same_bits, make, no_host_sync, random_actions
from learning import SMALL, hash_of, run_script, script
from simstate.viewer import live, pace
from simstate.viewer.live import LiveViewer
from simstate.viewer.plots import Plot
from simstate.viewer.server import Server
from viewer.page import HOST, is_free, refresh, show_everything, status, tab, until, watched

CARTPOLE = "simstate/Cartpole-v0"


class Seen(Yard):
    """Has one of all that the viewer reads."""

    def build(self, builder):
        super().build(builder)
        builder.add_marker(self.yard.goal)
        self.eye = builder.add_camera("eye", (8, 8), position=(1, 1, 1))
        self.rays = builder.add_rays("rays", self.yard.box, [[1, 0, -0.1], [0, 0, 1]])

    def observe(self):
        return super().observe() | {"eye": self.eye.rgb, "rays": self.rays.distances}


ss.register("tests/Viewed-v0", Seen)


@pytest.fixture
def every_frame(monkeypatch):
    """Makes a frame due at each step."""
    monkeypatch.setattr(live, "_SHORTEST", 0)
    monkeypatch.setattr(live, "_LONGEST", 0)


def cartpoles(num_envs=4, device="cpu", **options):
    env = make(CARTPOLE, num_envs, device=device, **options)
    env.reset(seed=0)
    return env, torch.zeros(num_envs, 1, device=device)


def waits_paused(viewer):
    """Returns an event that is set whenever a step is found not to be due."""
    event = threading.Event()
    claim = viewer.pace._claim

    def spy():
        left = claim()
        if left == math.inf:
            event.set()
        return left

    viewer.pace._claim = spy
    return event


def test_watching_changes_no_result_and_no_recorded_bit(physics, tmp_path, every_frame):
    def run(folder, watch, seed=0):
        env = ss.Recorder(make("tests/Viewed-v0", 3, **physics), tmp_path / folder)
        actions = random_actions(env.unwrapped, 10)
        with watch(env) as viewer:
            results = [env.reset(seed=seed)]
            for step, action in enumerate(actions):
                if viewer:
                    show_everything(viewer)
                    viewer.stage.options["shapes"].value = ("visual", "collision")[step % 2]
                    viewer.jump_to_lowest()
                results.append(env.step(action))
                if viewer:
                    frame = refresh(viewer)
                    assert_same_bits(frame.pictures["eye"][1], results[-1][0]["eye"][frame.focus])
            results.append(env.unwrapped.runner.state.table.read())
        chunks = [load_file(x) for x in sorted((tmp_path / folder).glob("chunk*"))]
        return results, chunks

    def unwatched(env):
        return mock.MagicMock(__enter__=lambda _: None, __exit__=lambda *_: env.close())

    (seen, seen_chunks), (plain, plain_chunks) = run("seen", watched), run("plain", unwatched)
    assert_same_bits(seen, plain)
    assert_same_bits(seen_chunks, plain_chunks)
    hashes = next(name for name in plain_chunks[0] if "hash" in name)
    other = run("other", unwatched, seed=1)[1]
    assert other[0][hashes].tobytes() != plain_chunks[0][hashes].tobytes()


@pytest.mark.parametrize("speeds", [["full speed"], ["full speed", "full speed", "4x"]])
def test_training_gives_the_same_weights_when_it_is_watched(
    device, speeds, tmp_path, capsys, every_frame
):
    """On a GPU the second case runs the rollout as its graph and step by step in turn."""
    viewers, frames, tabs = [], [], ExitStack()

    def iterate(run, env, ppo):
        if (viewer := env.batch.core.runner.watcher) is not None:
            if not viewers:
                assert viewer.pace.is_free
                viewers.append(viewer)
                tabs.enter_context(tab(viewer.server))
                show_everything(viewer)
            viewer.pace.speed.value = speeds[run.iteration % len(speeds)]
            frames.append(viewer.stage.frame)
        return script().iterate(run, env, ppo)

    flags = [*SMALL, f"--device={device}", "--iterations=7", "--logger=none"]
    view = ["--view", f"--host={HOST}", "--port=0"]
    with tabs:
        assert run_script(*flags, *view, "--out", tmp_path / "seen", iterate=iterate) == 0
    assert run_script(*flags, "--out", tmp_path / "plain", iterate=iterate) == 0
    assert hash_of(tmp_path / "seen") == hash_of(tmp_path / "plain")
    (viewer,) = viewers
    assert len(frames[-1].envs) == 16 and (frames[-1].bodies != frames[2].bodies).any()
    assert [step for step, _ in viewer.plots.history][:40] == list(range(1, 41))
    assert capsys.readouterr().out.count(viewer.server.url) == 1
    assert is_free(viewer.server.viser.get_port())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--port=0"], "--host and --port need --view"),
        (["--view", "--play"], "--view shows training"),
        (["--view", "--port=70000"], "port must be"),
    ],
)
def test_training_refuses_bad_flags_before_it_makes_a_folder(flags, message, tmp_path, capsys):
    assert run_script(*SMALL, *flags, "--out", tmp_path / "run") == 1
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_with_no_tab_nothing_is_read_and_with_one_only_the_envs_that_show(device, every_frame):
    env, actions = cartpoles(8, device, env_offset=100)
    viewer = LiveViewer(env, Server(HOST, 0), speed="full speed")
    rollout = env.capture(lambda: [env.step(actions)[1] for _ in range(2)])
    with mock.patch.object(live, "start_frame", wraps=live.start_frame) as read:
        for _ in range(3):
            rollout()
        env.reset()
        graph = rollout._graph
        assert not read.called
        with tab(viewer.server):
            rollout()
            assert read.called and rollout._graph is graph
            viewer.grid.value = "4"
            for typed, envs, focus in ((102, (2, 6), 0), (107, (4, 8), 3), (3, (0, 4), 0)):
                viewer.env_id.value = typed
                frame = refresh(viewer)
                assert (frame.envs, frame.focus) == (range(*envs), focus)
                poses = env.scene.rigid_body_state.view(8, -1, 13)[slice(*envs), :, :7]
                assert_same_bits(frame.bodies, poses)
            assert "Env 100, episode 1, step 2" in status(viewer)
            env.reset(seed=list(range(8)))
            assert "Env 100 (global id 0), episode 0, step 0" in status(viewer)
    env.close()


@pytest.mark.cuda
def test_at_full_speed_a_step_never_waits_for_the_gpu(every_frame):
    env = make("tests/Viewed-v0", 4, device="cuda")
    env.reset(seed=0)
    actions = random_actions(env, 12)
    with watched(env) as viewer:
        show_everything(viewer)
        env.step(actions[0])
        first = refresh(viewer)
        for action in actions[1:]:
            with no_host_sync():
                env.step(action)
            torch.cuda.synchronize()
        assert viewer.stage.frame is not first
        assert len(viewer.plots.history) >= 10


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_plots_have_every_step_of_the_env_in_focus(mode):
    env = make(Yard, 3, device="cpu", autoreset_mode=mode, episode_length=5)
    env.reset(seed=0)
    with watched(env) as viewer:
        viewer.env_id.value = 2
        results = [env.step(action) for action in random_actions(env, 12)]
        refresh(viewer)
        tips = [f"crane/tip[{i}]" for i in range(3)]
        assert viewer.plots.choice.options == ("steps", *tips, "fault")
        viewer.plots.choice.value = "crane/tip[1]"
        viewer.plots.draw()
        steps, rewards, _ = viewer.plots._reward.handle.data
        resets = [i + 1 for i, x in enumerate(results) if mode == "NextStep" and (x[2] | x[3])[2]]
        assert steps.tolist() == [i + 1 for i in range(12) if i not in resets]
        assert (len(steps) < 12) == (mode == "NextStep")
        results = [x for i, x in enumerate(results) if i not in resets]
        assert_close(rewards, [float(x[1][2]) for x in results], atol=0)
        expected = [float(x[4].get("final_info", x[4])["crane"]["tip"][2, 1]) for x in results]
        assert_close(viewer.plots._info.handle.data[1], expected, atol=0)


def test_a_plot_makes_up_no_values_and_gives_zeros_an_axis_up_to_one():
    with Server(HOST, 0) as server:
        plot = Plot(server.viser.gui, "value")
        plot.show(np.arange(3), np.array([np.inf, np.nan, -np.inf]))
        assert np.isnan(plot.handle.data[1]).all()
        plot.show(np.arange(3), np.zeros(3))
        assert plot.handle.data[1].max() == 0 and plot.handle.data[2].max() == 1
        plot.show(np.arange(3), np.array([0, np.nan, 1e-3]))
        assert np.array(plot.handle.data).tolist() == [[0, 2], [0, 1e-3], [0, 1e-3]]


def test_the_buttons_jump_to_the_lowest_reward_and_through_the_faults(device):
    env = make(Yard, 8, device=device, env_offset=40, ending=0.0, on_fault="ignore")
    env.reset(seed=0)
    actions = random_actions(env, 3)
    with watched(env) as viewer:
        viewer.jump_to_lowest()
        assert "No env has a reward yet" in status(viewer)
        reward = env.step(actions[0])[1]
        viewer.jump_to_fault()
        assert "No env has had a fault" in status(viewer)
        viewer.jump_to_lowest()
        assert refresh(viewer).envs[0] == reward.argmin() == viewer.env_id.value - 40

        actions[1, [2, 6], 0] = torch.nan
        for action in actions[1:]:
            env.step(action)
            env.scene.check()
        viewer.env_id.value = 43
        for expected in (46, 42, 46):
            viewer.jump_to_fault()
            assert f"Env {expected}, episode 1, step 0<br>" in status(viewer)
            assert "Its last fault was ACTION, in episode 0." in status(viewer)
            assert f"RECORDING --env {expected - 40} --episode 0" in status(viewer)


def test_a_steps_contacts_are_not_shown_with_another_state(physics):
    env = make(Yard, 1, ending=0.0, **physics)
    env.reset(seed=0)
    start = env.snapshot()
    with watched(env) as viewer:
        show_everything(viewer)
        env.task.yard.box.set_pose(ss.Pose([5, 0, 0.045]))
        env.step(random_actions(env, 1)[0])
        assert (refresh(viewer).contacts[0, :, 0] > 4).sum() >= 4
        assert "Contacts: " in status(viewer)
        env.restore(start)
        assert not (refresh(viewer).contacts[0, :, 0] > 4).any()


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_pause_holds_the_steps_until_the_last_tab_closes(device, is_captured):
    env, actions = cartpoles(device=device)
    viewer = LiveViewer(env, Server(HOST, 0), speed="full speed")

    def steps():
        return [env.step(actions)[1] for _ in range(4)]

    work = env.capture(steps) if is_captured else steps
    for _ in range(2):
        work()
    is_waiting = waits_paused(viewer)
    with ThreadPoolExecutor(1) as pool:
        try:
            with tab(viewer.server):
                with tab(viewer.server):
                    viewer.pace.speed.value = "0.05x"
                    viewer.pace.set_paused(True)
                    done = pool.submit(work)
                    until(lambda: is_waiting.is_set() and "step 8" in viewer._status.content)
                    viewer.pace.grant_step()
                    until(lambda: "step 9" in viewer._status.content)
                viewer.env_id.value = 3  # the page still answers
                until(lambda: "Env 3, episode 0, step 9" in viewer._status.content)
                assert viewer.pace.is_paused and not done.done()
            done.result(60)
            assert viewer.pace.is_free and env.episode_step.tolist() == [12] * 4
        finally:
            viewer.server.close()
    env.close()


def test_ctrl_c_ends_a_pause_and_leaves_the_env_as_it_was():
    env, actions = cartpoles()
    with watched(env) as viewer:
        viewer.pace.set_paused(True)
        is_waiting = waits_paused(viewer)
        main = threading.get_ident()
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(
            target=lambda: is_waiting.wait(60) and signal.pthread_kill(main, signal.SIGINT)
        ).start()
        try:
            with pytest.raises(KeyboardInterrupt):
                env.step(actions)
        finally:
            signal.signal(signal.SIGINT, before)
        viewer.pace.set_paused(False)
        env.step(actions)
        assert env.episode_step.tolist() == [1] * 4


def test_only_a_viewer_that_owns_the_loop_offers_a_reset():
    for owns_loop in (False, True):
        env, actions = cartpoles()
        with watched(env, owns_loop=owns_loop) as viewer:
            labels = [x.label for x in viewer.server.viser.gui._gui_input_handle_from_uuid.values()]
            assert ("Reset" in labels) == owns_loop and "Pause" in labels
            if owns_loop:
                assert not viewer.wait()
                viewer.pace.set_paused(True)
                env.step(actions)  # its owner waits, and not the step
                viewer.ask_for_reset()
                assert viewer.wait()
                viewer.pace.grant_step()
                assert not viewer.wait()


def test_a_tab_that_opens_on_an_idle_cpu_env_shows_it():
    env, _ = cartpoles()
    with watched(env) as viewer:
        until(lambda: "Env 0, episode 0, step 0" in viewer._status.content)


@pytest.mark.parametrize(("speed", "seconds"), [("real time", 2), ("0.25x", 8), ("full speed", 0)])
def test_steps_keep_to_the_speed(speed, seconds):
    now = [0.0]

    def sleep(length):
        now[0] += length + 0.001  # which must not add up

    with Server(HOST, 0) as server, mock.patch.object(pace, "time") as clock:
        clock.monotonic = lambda: now[0]
        controls = pace.Pace(server, 0.02, speed, needs_a_tab=True)
        controls._changed = mock.Mock(wait=sleep)
        for _ in range(101):
            controls.wait(lambda: False)
    assert np.isclose(now[0], seconds, atol=0.002)


def test_the_benchmark_times_training_and_says_when_it_has_no_browser(learner):
    flags = ["--device=cpu", "--num-envs=4", "--steps=1", "--repeats=1"]
    options = benchmark._options(benchmark._parser().parse_args(flags))
    with mock.patch("shutil.which", return_value=None):
        (row,) = benchmark.viewer.training(CARTPOLE, options).rows
    assert row["no tab"].median > 0 and row["a tab"] == "Chromium is not on the PATH"
