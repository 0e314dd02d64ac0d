"""Draws frames of a scene on a page, with the options of what shows and what the view follows."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mujoco
import numpy as np
import viser

from simstate.engines.optics import DEPTH, RGB, SEGMENTATION
from simstate.scene.simulation import Simulation
from simstate.sensors.camera import Cameras
from simstate.sensors.rays import HeightScans, RayCasts
from simstate.storage.text import printable
from simstate.viewer.bodies import Bodies
from simstate.viewer.frames import Frame, Wanted
from simstate.viewer.layout import SKY, Layout
from simstate.viewer.overlays import Overlays
from simstate.viewer.pieces import collision_pieces, visual_pieces
from simstate.viewer.server import Server

NOTHING = "nothing"
_SHAPES = {"visual": visual_pieces, "collision": collision_pieces}
_CHANNELS = {"rgb": RGB, "depth": DEPTH, "segmentation": SEGMENTATION, NOTHING: 0}
_LAST = 1e9  # the order of the stage's folders, which lie below the others of the panel


class Stage:
    """Draws frames of one scene, and adds the folders "Display" and "Cameras" to the panel.

    It works on the host alone, so any thread may call it. When an option changes it draws the last
    frame again, and calls `on_change`, since the next frame may have to hold more.

    Args:
        server: The page.
        simulation: The insides of the scene, of which it reads only the models.
        on_change: A function that the server's threads call.
        env_offset: The id of the first env, for the label that marks the env in focus in a grid.

    Attributes:
        options: The panel's inputs, by name.
        frame: The last frame that it drew, if any.
    """

    def __init__(
        self,
        server: Server,
        simulation: Simulation,
        on_change: Callable[[], None] = lambda: None,
        env_offset: int = 0,
    ) -> None:
        self.frame: Frame | None = None
        self._server = server
        self._simulation = simulation
        self._on_change = on_change
        self._env_offset = env_offset
        self._lock = threading.RLock()
        self._bodies: dict[str, Bodies] = {}
        model = simulation.renderer.prepare()
        self._layout = Layout(server.viser, simulation)
        self._rows = {NOTHING: -1}
        for row, name in enumerate(map(printable, simulation.body_names)):
            while name in self._rows:
                name += " "
            self._rows[name] = row

        gui = server.viser.gui
        kinds = list(simulation.sensors)
        has_rays = any(isinstance(kind, RayCasts | HeightScans) for kind in kinds)
        lenses = {x: k.lens_of(x) for k in kinds if isinstance(k, Cameras) for x in k.handles}
        with gui.add_folder("Display", order=_LAST + 1):
            followed = list(self._rows)[self._layout.first_row + 1]
            self.options: dict[str, Any] = {
                "follow": gui.add_dropdown("Follow", list(self._rows), initial_value=followed),
                "shapes": gui.add_dropdown("Shapes", list(_SHAPES)),
                "markers": gui.add_checkbox(
                    "Markers", True, visible=bool(simulation.renderer.appearance.markers)
                ),
                "contacts": gui.add_checkbox("Contacts", False, hint="Points and forces"),
                "points": gui.add_checkbox("Ray points", has_rays, visible=has_rays),
            }
            gui.add_button("Reset view").on_click(lambda _: self.reset_view())
        with gui.add_folder("Cameras", order=_LAST, visible=bool(lenses)):
            self.options["channel"] = gui.add_dropdown("Channel", list(_CHANNELS))
            scales = _size_of(model, simulation), _small_force(simulation.model)
            self._overlays = Overlays(server.viser, *scales, lenses)
        for option in self.options.values():
            option.on_update(lambda _: self._changed())
        self._label = server.viser.scene.add_label(
            "/focus", "", anchor="bottom-center", visible=False
        )
        _light(server.viser.scene)

    @property
    def wanted(self) -> Wanted:
        """What a frame needs for all that the options now show."""
        options = self.options
        channel = _CHANNELS[options["channel"].value]
        return Wanted(options["contacts"].value, options["points"].value, channel)

    def show(self, frame: Frame) -> None:
        """Draw a frame, as far as it has what the options ask for."""
        with self._lock:
            if self._server.is_closed:
                return
            self.frame = frame
            shapes = self.options["shapes"].value
            if shapes not in self._bodies:
                pieces = _SHAPES[shapes](self._simulation)
                self._bodies[shapes] = Bodies(self._server.viser.scene, f"/{shapes}", pieces)
            bodies = self._bodies[shapes]
            if not self.options["markers"].value:
                frame = _without_markers(frame, len(self._simulation.body_names))
            placed = bodies.place(frame)
            wanted = self.wanted
            with self._server.viser.atomic():
                row = self._rows[self.options["follow"].value]
                offsets = self._layout.arrange(frame, bodies, placed, row)
                bodies.show(placed, offsets, frame.focus)
                for other in self._bodies.values():
                    if other is not bodies:
                        other.hide()
                self._label.visible = len(frame.envs) > 1
                if self._label.visible:
                    box = bodies.bounds(placed, frame.focus) + offsets[frame.focus]
                    self._label.position = np.append(box.mean(axis=0)[:2], box[1, 2])
                    self._label.text = f"env {self._env_offset + frame.envs[frame.focus]}"
                overlays = self._overlays
                overlays.show_contacts(frame.contacts[:, : None if wanted.contacts else 0], offsets)
                overlays.show_points(frame.points[:, : None if wanted.points else 0], offsets)
                overlays.show_cameras(frame, offsets[frame.focus], bool(wanted.channel))

    def describe_contacts(self) -> list[str]:
        """Return a line on the contacts of the env in focus, if the panel asks for them."""
        if (frame := self.frame) is None or not self.wanted.contacts:
            return []
        newtons = np.linalg.norm(frame.contacts[frame.focus, :, 3:].astype(float), axis=1)
        newtons = newtons[~np.isnan(newtons)]
        largest = f", of up to {newtons.max():.3g} N" if newtons.any() else ""
        return [f"Contacts: {len(newtons) or 'none to show'}{largest}"]

    def reset_view(self) -> None:
        """Aim every tab at the envs again."""
        with self._lock:
            self._layout.forget_aim()
            if self.frame is not None:
                self.show(self.frame)

    def _changed(self) -> None:
        with self._lock:
            if self.frame is not None:
                self.show(self.frame)
        self._on_change()


def _light(scene: viser.SceneApi) -> None:
    """Add a sky and a sun. The default map of light takes seconds to load without a GPU."""
    scene.configure_environment_map(None)
    scene.configure_default_lights(enabled=False)
    scene.set_background_image(np.full((1, 1, 3), SKY, np.uint8), format="png")
    scene.add_light_hemisphere(
        "/sky", ground_color=(170, 170, 175), intensity=1.4, position=(0, 0, 1)
    )
    scene.add_light_directional("/sun", intensity=2.0, cast_shadow=True, position=(0.3, -0.5, 1))


def _without_markers(frame: Frame, rows: int) -> Frame:
    bodies = frame.bodies.copy()
    bodies[:, rows:] = np.nan
    return replace(frame, bodies=bodies)


def _small_force(model: mujoco.MjModel) -> float:
    """Return about a twentieth of the weight of the lightest robot or actor that can move."""
    masses = model.body_subtreemass[model.body_rootid[model.dof_bodyid]]
    return float(masses.min()) / 2 if len(masses) else 1.0


def _size_of(model: mujoco.MjModel, simulation: Simulation) -> float:
    """Return about how many metres the bodies of a new env span."""
    view = simulation.renderer.appearance.camera
    if view.position is not None:
        return float(np.linalg.norm(view.position - view.target)) * 0.7
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    geoms = model.geom_bodyid > 0
    if not geoms.any():
        return 1.0
    return float(np.ptp(data.geom_xpos[geoms], axis=0).max() + 2 * model.geom_rbound[geoms].max())
