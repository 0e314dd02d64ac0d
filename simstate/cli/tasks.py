"""`simstate list`: the registered tasks."""

import inspect
from collections.abc import Sequence

from simstate.storage.text import format_table
from simstate.vector.discovery import registered_tasks


def list_tasks(modules: Sequence[str]) -> None:
    tasks = registered_tasks(modules).items()
    docs = [(task_id, inspect.cleandoc(task.__doc__ or "")) for task_id, task in tasks]
    print(format_table([(task_id, doc.partition("\n")[0]) for task_id, doc in docs]))
