"""The browser's helpers, on a bare viser server."""

import numpy as np
import viser

from viewer.browser import HOST, changed


def red_columns(picture):
    return np.nonzero(picture[..., 0].astype(int) - picture[..., 2] > 60)[1]


def test_a_tab_sees_a_box_and_drives_the_controls(open_tab):
    server = viser.ViserServer(HOST, port=0, verbose=False)
    try:
        server.scene.configure_environment_map(None)  # which takes a CPU seconds to prepare
        box = server.scene.add_box("/box", color=(255, 0, 0), dimensions=(1, 1, 1))
        slider = server.gui.add_slider("Along y", 0.0, 2.0, 0.1, 0.0)
        slider.on_update(lambda _: setattr(box, "position", (0, slider.value, 0)))
        check = server.gui.add_checkbox("Check", False)
        number = server.gui.add_number("Number", 0)
        choice = server.gui.add_dropdown("Choice", ["first", "second"])
        button = server.gui.add_button("Press")
        button.on_click(lambda _: server.gui.add_markdown("It was pressed"))

        tab = open_tab(f"http://{HOST}:{server.get_port()}")
        before = tab.still_picture(lambda picture: len(red_columns(picture)) > 100)
        tab.drag("Along y", 1)
        tab.wait_until(lambda: slider.value == 2)
        after = tab.still_picture(lambda picture: changed(before, picture) > 0.01)
        assert red_columns(after).mean() > red_columns(before).mean() + 10

        tab.toggle("Check")
        tab.fill("Number", 7)
        tab.choose("Choice", "second")
        tab.click("Press")
        tab.wait_for_text("It was pressed")
        assert (check.value, number.value, choice.value) == (True, 7, "second")
        assert tab.foreign_requests == tab.errors == []
    finally:
        server.stop()
