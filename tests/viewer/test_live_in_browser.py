"""A script's env in a real browser."""

import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import torch

import simstate as ss
from viewer.browser import changed

NAME = "<b id=bold>*x*&amp;"


class Spinner(ss.Task):
    """A red bar that turns a little at each step, with markup in its names."""

    timestep, substeps, episode_length = 0.1, 1, None
    action_space = gym.spaces.Box(-1, 1, (1,))

    def build(self, builder):
        self.bar = builder.add_box(NAME, (0.5, 0.1, 0.1), kinematic=True, color=(1, 0, 0))
        self.angle = builder.add_field("angle")
        builder.add_camera(f"camera {NAME}", (8, 8), position=(1, 1, 1))
        builder.set_camera((0, -0.1, 2), (0, 0, 0), follow=self.bar)

    def reset(self):
        pass

    def act(self, action):
        self.angle.set(angle := self.angle.value + 0.2)
        turn = torch.stack([angle.cos(), 0 * angle, 0 * angle, angle.sin()], dim=1)
        self.bar.set_pose(ss.Pose([0, 0, 0], turn))

    def evaluate(self):
        return ss.Outcome(self.angle.value, info={NAME: self.angle.value})

    def observe(self):
        return self.angle.value[:, None]


ss.register("tests/Spinner-v0", Spinner)


def is_drawn(picture):
    red, green, _ = picture.astype(int).transpose(2, 0, 1)
    return 0.01 < (red > green + 80).mean() < 0.5


def test_the_robot_is_drawn_and_moves_until_it_is_paused(open_tab, monkeypatch):
    monkeypatch.setenv("SIMSTATE_VIEWER_PORT", "0")
    env = gym.make_vec("tests/Spinner-v0", 2, render_mode="human", device="cpu")
    env.reset(seed=0)
    viewer = env.runner.watcher
    stop = threading.Event()

    def script():
        while not stop.is_set():
            env.step(torch.zeros(2, 1))

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(script)
        try:
            tab = open_tab(viewer.server.url)
            first = tab.wait_for_picture(is_drawn)
            tab.wait_for_picture(lambda x: is_drawn(x) and changed(first, x) > 0.02)

            tab.click("Pause")
            tab.wait_for_text("Play")
            tab.fill("Env", 1)  # which a paused loop answers, after any step under way
            tab.wait_for_text("Env 1, episode 0")
            step = int(env.episode_step[1])
            tab.wait_for_text(f"step {step}\n")
            paused = tab.still_picture(is_drawn)
            assert env.episode_step[1] == step
            tab.click("Step")
            tab.wait_for_text(f"step {step + 1}\n")
            tab.still_picture(lambda x: is_drawn(x) and changed(paused, x) > 0.02)

            assert f"camera {NAME}" in tab.text() and not tab.page.locator("#bold").count()
            for label in ("Follow", "Info"):
                assert tab.row(label).locator("input:visible").input_value() == NAME
            assert not tab.page.locator(".tabler-icon-share").count()
            assert env.episode_step[1] == step + 1 and tab.foreign_requests == tab.errors == []
            tab.close()
            stop.set()
            running.result(60)  # a closed tab ends the pause
        finally:
            stop.set()
            viewer.server.close()
    env.close()
