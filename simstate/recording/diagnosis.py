"""Says which values of an action or a state made a fault."""

from collections.abc import Iterable, Iterator

import mujoco
import numpy as np

from simstate.scene.labels import Labels
from simstate.storage.files import Arrays
from simstate.structs.names import list_briefly
from simstate.vector.faults import NOT_FINITE, Fault

# The parts that can make a `Fault.STATE`. Inputs come first, since the others follow from them.
_INPUTS = ("ctrl/", "physics/force", "physics/torque")
MOTION = ("bodies/", "qpos/", "qvel/")
_OF_A_BODY = {
    "position": range(3),
    "orientation": range(3, 7),
    "linear velocity": range(7, 10),
    "angular velocity": range(10, 13),
}


def diagnose(
    fault: Fault,
    action: Arrays,
    choices: Arrays,
    states: Iterable[Arrays],
    labels: Labels,
    task_cause: str | None,
) -> list[str]:
    """Return a phrase for each cause of a step's fault.

    Args:
        fault: The step's fault.
        action: The parts of its action, by name.
        choices: The ranges of its discrete parts, as an `ActionBuffer` has them.
        states: The states that are known of the step, in their order, with one row each.
        labels: The names of their columns.
        task_cause: What a replay gave as the cause of a `Fault.TASK`, if one did.
    """
    found: list[str] = []
    if Fault.ACTION in fault:
        found += _bad_entries(action, choices)
    if Fault.STATE in fault:
        earliest = next(filter(None, (list(_bad_values(x, labels)) for x in states)), None)
        found += earliest or ["the state was not finite or too large, and has been replaced"]
    if Fault.TASK in fault:
        found.append(task_cause or _task_cause_in(states))
    capacities = Fault(fault & ~NOT_FINITE)
    return found + [f"the capacity {str(kind.name).lower()} overflowed" for kind in capacities]


def _bad_entries(action: Arrays, choices: Arrays) -> Iterator[str]:
    """Yield a phrase for each entry of an action that is not finite, or is no choice."""
    for name, values in action.items():
        for place, value in np.ndenumerate(values):
            phrase = f"{name}{list(place) or ''} is {value}"
            if not np.isfinite(value):
                yield phrase
            elif name in choices and int(value) not in (allowed := range(*choices[name][place])):
                yield f"{phrase}, and its choices are {allowed[0]} to {allowed[-1]}"


def _bad_values(state: Arrays, labels: Labels) -> Iterator[str]:
    """Yield a phrase for each part with values that are not finite, or else too large."""
    for name in (name for kind in (*_INPUTS, *MOTION) for name in state if name.startswith(kind)):
        values = state[name].ravel()
        is_bad = ~np.isfinite(values)
        if not is_bad.any() and not name.startswith("physics/"):
            is_bad = np.abs(values) >= mujoco.mjMAXVAL
        if is_bad.any():
            spans = _OF_A_BODY if name.startswith("bodies/") else labels.spans(name)
            columns = [label for label, span in spans.items() if is_bad[span].any()]
            where = f" in {list_briefly(columns)}" if columns else ""
            yield f"{name} is {values[is_bad][0]:.3g}{where}"


def _task_cause_in(states: Iterable[Arrays]) -> str:
    """Say what stored states show of a `Fault.TASK`."""
    parts = (part for state in states for part in state.items() if part[0].startswith("fields/"))
    fields = dict.fromkeys(name for name, values in parts if np.isnan(values).any())
    cause = "the task gave a NaN in its reward, its observation or a field"
    return f"{cause}; NaN is in {list_briefly(list(fields))}" if fields else cause
