"""A new per-env quantity needs nothing but a row of the table and its setter."""

import mujoco
import numpy as np

import simstate as ss
from helpers import assert_close
from simstate.engines.quantities import QUANTITIES
from simstate.engines.quantity import Quantity

SLIDER = """<mujoco><option timestep="0.005" integrator="implicitfast"/><worldbody><body>
<joint name="rail" type="slide" axis="0 0 1" frictionloss="%s"/><geom size="0.1" mass="1"/>
</body></worldbody></mujoco>"""


def test_a_new_row_reaches_the_engine_and_is_reset_and_stored(physics, monkeypatch):
    monkeypatch.setitem(QUANTITIES, "drag", Quantity("drag", "dof", "dof_frictionloss"))
    builder = ss.SceneBuilder()
    slider = builder.add_articulation("slider", mujoco.MjSpec.from_string(SLIDER % 1))
    builder.enable("drag", slider)
    scene = builder.build(3, **physics)
    view = slider._views["drag"]  # what its property and setter would go through
    view.write([[4.0], [20.0]], None, [1, 2])
    scene.step(20)

    expected = []
    for friction in (1, 4, 20):
        model = mujoco.MjModel.from_xml_string(SLIDER % friction)
        data = mujoco.MjData(model)
        mujoco.mj_step(model, data, 20)
        expected.append(data.qvel.copy())
    assert_close(slider.qvel, np.array(expected), atol=1e-4)
    assert scene.snapshot().data.parts()["physics/drag"].tolist() == [[1], [4], [20]]
    scene.reset(env_ids=2)
    assert view.read().tolist() == [[1], [4], [1]]
