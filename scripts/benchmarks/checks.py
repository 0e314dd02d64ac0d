"""What it costs a step to look for NaN in a task's fields and observations."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any
from unittest.mock import patch

from benchmarks.options import Options, random_actions, short_name
from benchmarks.processes import apart, wait_for_turn
from benchmarks.results import Row, Table, microseconds_each
from benchmarks.timing import seconds_over, take_turns, wait
from simstate.vector import nan_checks
from simstate.vector.results import copy_rows


def measure(options: Options) -> Iterator[Table]:
    cases = product(options.tasks, ("NextStep", "SameStep"))
    return apart([partial(with_and_without, *case, options) for case in cases])


def with_and_without(task: str, mode: str, options: Options) -> Table:
    """Two envs take turns at the same steps. The reward's one comparison stays in both."""
    make = partial(options.make, task, autoreset_mode=mode, stagger=True)
    checked = make()
    with (
        patch.object(nan_checks, "_CheckedField", lambda plain, *_: plain),
        patch.object(nan_checks.NanChecks, "columns", return_value=None),
        patch.object(nan_checks.NanChecks, "first_observation", _copy_unchecked),
    ):
        plain = make()
    checks = plain.runner.episodes.nan_checks  # for an eager step, which calls these anew
    checks.columns = lambda _: None
    checks.first_observation = partial(_copy_unchecked, checks)
    actions = random_actions(checked, options.steps)
    wait(options.device)
    wait_for_turn()

    def clock(name: str) -> float:
        env = checked if name == "checked" else plain
        env.reset(seed=0)
        return seconds_over(env.step, actions, options.device)

    seconds = take_turns({x: partial(clock, x) for x in ("checked", "unchecked")}, options.repeats)
    times = {name: microseconds_each(len(actions), each) for name, each in seconds.items()}
    row: Row = {"task": short_name(task), "resets": mode, **times}
    row["share"] = times["checked"].over(times["unchecked"], ".1%")
    return Table("Looking for NaN, µs a step", [row])


def _copy_unchecked(checks: nan_checks.NanChecks, observation: Any, _: Any) -> Any:
    return copy_rows(observation, checks.failed)
