"""Where on a page each env is drawn, and where its tabs look."""

import math
from typing import Any

import numpy as np
import viser

from simstate.engines.surface import terrain_geoms
from simstate.rendering.viewpoint import default_view
from simstate.scene.simulation import Simulation
from simstate.sensors.site import Site
from simstate.viewer.bodies import Bodies, Placed, is_sound, to_linear
from simstate.viewer.frames import Frame

SKY = (218, 228, 240)
_GAP = 1.15  # from one env of a grid to the next, in sizes of an env
_BACK = 1.25  # times as far as a picture's camera, since the panel leaves a narrower view
_CLEAR, _HAZY = 2, 10  # where the haze begins and ends, in distances from the eye to its target
_NEAR = 0.01  # m, where the view begins; less for a target that is nearer than a metre
_LEAST_FAR = 1000.0  # m, where it ends at the earliest
_LEAST_ON_TERRAIN = 4.0  # m that such a distance counts as, so that the terrain around shows


class Layout:
    """Moves envs into a grid, and follows a body by moving the world, so that tabs still orbit.

    On a terrain the envs stay where they are. Otherwise each gets a cell of the grid, in whose
    middle a robot that can travel is held while the view follows it. A row of -1 is no body.

    Attributes:
        first_row: The row of the body that pictures follow, or else of a robot that can travel,
            or of a lone actor.
    """

    def __init__(self, server: viser.ViserServer, simulation: Simulation) -> None:
        self._server = server
        self._viewpoint = view = simulation.renderer.appearance.camera
        self._has_terrain = bool(len(terrain_geoms(simulation.renderer.prepare())))
        robots = simulation.contents.articulations.values()
        floating = [_row_of(simulation, robot) for robot in robots if not robot.fixed_base]
        self.first_row = _row_of(simulation, view.body)
        if view.position is None and floating:
            self.first_row = floating[0]
        elif view.position is None and len(simulation.body_names) == 1 and not robots:
            self.first_row = 0  # a lone actor fills the view, and would leave it at once
        self._travellers = {self.first_row, *floating}
        self._origin = np.zeros(3)  # the point of the world that lies at the page's origin
        self._spacing = 1.0
        self._aimed_for: tuple[int, int] | None = None  # the number of envs, and the followed row
        server.on_client_connect(self._add_haze)

    def forget_aim(self) -> None:
        """Have the next `arrange` aim every tab at the envs again."""
        self._aimed_for = None

    def arrange(self, frame: Frame, bodies: Bodies, placed: Placed, row: int) -> np.ndarray:
        """Return what to add to each env's positions, `(n, 3)`, for a view that follows `row`.

        It aims the tabs when the number of envs or the followed body has changed.
        """
        count = len(frame.envs)
        anchors = np.tile(self._origin, (count, 1))
        if row >= 0:
            points = frame.bodies[:, row, :3]
            is_there = is_sound(points)
            if is_there[frame.focus]:
                self._origin = anchors[:] = points[frame.focus].astype(float)
            if row in self._travellers and not self._has_terrain:
                anchors[is_there, :2] = points[is_there, :2]
        if self._aimed_for is None or self._aimed_for[0] != count:
            boxes = np.array([bodies.bounds(placed, index) for index in range(count)])
            self._spacing = _GAP * np.ptp(boxes[frame.focus], axis=0).max()
            boxes += (self._cells(frame) - anchors)[:, None]
            self._aim(np.stack([boxes[:, 0].min(axis=0), boxes[:, 1].max(axis=0)]), count, row)
        elif self._aimed_for[1] != row and row >= 0:
            for client in self._server.get_clients().values():
                camera = client.camera
                camera.position = camera.position - camera.look_at  # `look_at` moves with it
        self._aimed_for = (count, row)
        return self._cells(frame) - anchors

    def _cells(self, frame: Frame) -> np.ndarray:
        """Return each env's place in the grid, from that of the env in focus, `(n, 3)`."""
        count = len(frame.envs)
        cells = np.zeros((count, 3))
        if not self._has_terrain:
            cells[:, 1], cells[:, 0] = np.divmod(np.arange(count), math.ceil(math.sqrt(count)))
        return self._spacing * (cells - cells[frame.focus])

    def _aim(self, box: np.ndarray, count: int, row: int) -> None:
        """Look at one env as the task's pictures do, or else frame a box on the page."""
        view = self._viewpoint
        eye, target = default_view(box, box, view.fov)
        is_tasks = count == 1 and row == self.first_row and not view.is_attached
        if is_tasks and view.position is not None and view.target is not None:
            target = view.target - self._origin * (row < 0)
            eye = target + _BACK * (view.position - view.target)
        cameras: list[Any] = [client.camera for client in self._server.get_clients().values()]
        for camera in (self._server.initial_camera, *cameras):
            camera.position = eye
            camera.look_at = target
            camera.fov = math.radians(view.fov)

    async def _add_haze(self, client: viser.ClientHandle) -> None:
        """Fade what is far into the sky, and clip nothing else, however far a tab zooms."""

        async def follow(camera: viser.CameraHandle) -> None:
            distance = float(np.linalg.norm(camera.position - camera.look_at))
            reach = max(distance, _LEAST_ON_TERRAIN * self._has_terrain)
            color = to_linear(np.array(SKY) / 255)
            client.scene.configure_fog(_CLEAR * reach, _HAZY * reach, color=color)
            camera.near = _NEAR * min(distance, 1)
            camera.far = max(_LEAST_FAR, _HAZY * reach)

        client.camera.on_update(follow)
        await follow(client.camera)


def _row_of(simulation: Simulation, body: Any) -> int:
    """Return the row of a body, or of the body that a site is on, or -1 for the world."""
    body = body.body if isinstance(body, Site) else body
    owner = next((x[0] for x in simulation.contents.handles.values() if body in x), None)
    return -1 if owner is None else simulation.body_names.index(owner.name)
