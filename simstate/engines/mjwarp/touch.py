"""Makes a touch sensor read a contact's force less its adhesion, as MuJoCo's does.

MuJoCo Warp's sensor adds up the solver's forces alone, which also resist the adhesive pull.
"""

from dataclasses import replace

import mujoco
import mujoco_warp as mjw
import warp as wp

from simstate.compute.launch import MODULE
from simstate.engines.mjwarp import private
from simstate.engines.mjwarp.dispatch import Changes, Launch
from simstate.engines.sensing import has_adhesive_contacts, has_sensor

wp.set_module_options(MODULE)


@wp.kernel
def _subtract_adhesion(
    used_in: wp.array[int],
    envs_in: wp.array[int],
    rows_in: wp.array2d[int],
    adhesion_in: wp.array[float],
    forces_out: wp.array2d[float],
) -> None:
    """Takes it from each contact's first row, which the sensor counts with either kind of cone."""
    contact = wp.tid()
    if contact < used_in[0]:
        env = envs_in[contact]
        row = rows_in[contact, 0]
        if row >= 0 and row < forces_out.shape[1]:
            forces_out[env, row] = forces_out[env, row] - adhesion_in[contact]


def net_of_adhesion(model: mujoco.MjModel) -> Changes:
    """Changes nothing for a model without both touch sensors and adhesive contacts."""
    if not (has_sensor(model, "TOUCH") and has_adhesive_contacts(model)):
        return Changes()
    # Sensors with a history run in a conditional node of the graph, where nothing may be allocated.
    # Each kernel also checks for itself whether its sensor is due.
    always = {private.RUN_SENSORS_IF_DUE: lambda _model, _due, run, **_: run()}
    return Changes(always, {private.TOUCH_SENSOR: _rewrite})


def _rewrite(launch: Launch, model: mjw.Model, data: mjw.Data) -> list[Launch]:
    contact = data.contact
    net = wp.clone(data.efc.force)
    inputs = [data.nacon, contact.worldid, contact.efc_address, contact.adhesion, net]
    arguments = [net if each is data.efc.force else each for each in launch.arguments]
    return [Launch(_subtract_adhesion, data.naconmax, inputs), replace(launch, arguments=arguments)]
