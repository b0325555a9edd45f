"""One function over many configurations, as a table."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from tpukit._core.backend import Backend
from tpukit._kinds.tpu.spec import TpuSpec
from tpukit._model import rules
from tpukit._model.notices import warn
from tpukit._render.progress import say
from tpukit._render.text import counted
from tpukit._runs.digests import task_digests
from tpukit._runs.executor import TpuExecutor
from tpukit._runs.kept_results import KeptResults
from tpukit._runs.tasks import Task
from tpukit.errors import InvalidSpecError, TeardownError

Config = dict[str, Any]
Row = Mapping[str, Any]

_MOST_CONFIGS = 100_000
_OUTDATED = "outdated"
_OWN_COLUMNS = ("result", "error", "attempts", "seconds", _OUTDATED)
_EXAMPLE = "Give one dict for each task, as in [{'lr': lr} for lr in (1e-3, 3e-4)]."


def sweep(
    backend: Backend,
    spec: TpuSpec,
    function: Callable[..., Any],
    given: object,
    tpus: int,
    name: str | None,
) -> pd.DataFrame:
    executor = TpuExecutor(backend, spec, tpus)
    configs = _configs(given)
    _check_arguments(function, configs)
    with contextlib.ExitStack() as stack:
        memory = None
        if name is not None:
            name = rules.name(name, "sweep name")
            kept = KeptResults(backend.home, backend.project, name)
            stack.enter_context(kept.held())
            memory = _Memory(kept, function, configs)
        rows = memory.recall() if memory else {}
        tasks = {
            number: executor.prepare(number, function, (), config)
            for number, config in enumerate(configs)
            if number not in rows
        }
        for task in tasks.values():
            if task.future.done():
                task.future.result()  # It cannot be pickled, and nothing has been created yet.
        # The user has been told of a delete that failed, and must not lose the table to it.
        with contextlib.suppress(TeardownError), executor:
            for number, task in tasks.items():
                if memory:
                    task.future.add_done_callback(partial(memory.keep, number, task))
                executor.start(task)
    if tasks and not rows and not any(task.attempts for task in tasks.values()):
        next(iter(tasks.values())).future.result()  # No TPU came, so a table would say nothing.
    rows |= {number: _row(task) for number, task in tasks.items()}
    return _table(configs, [rows[number] for number in range(len(configs))])


class _Memory:
    """Knows a result by its configuration. Equal configurations are repeats, each with its own."""

    def __init__(
        self, kept: KeptResults, function: Callable[..., Any], configs: Sequence[Config]
    ) -> None:
        self._kept = kept
        try:
            digests = list(task_digests(function, configs))
        except Exception as error:
            raise InvalidSpecError(
                f"The function or a configuration cannot be pickled: {error}",
                hint="Make open files, locks and handles inside the function.",
            ) from error
        seen: Counter[str] = Counter()
        self._code = [code for _, code in digests]
        self._keys = []
        for each, _ in digests:
            self._keys.append(f"{each}-{seen[each]}")
            seen[each] += 1

    def recall(self) -> dict[int, Row]:
        rows: dict[int, Row] = {}
        name, folder = self._kept.name, self._kept.folder
        for number, key in enumerate(self._keys):
            try:
                if record := self._kept.load(key):
                    rows[number] = record
            except Exception as error:
                warn(f"The kept result of task {number} cannot be read, so it runs again: {error}")
        if rows:
            say(f"{name} has {len(rows)} of {counted(len(self._keys), 'result')} in {folder}.")
        rows = {n: {**row, _OUTDATED: row["function"] != self._code[n]} for n, row in rows.items()}
        if older := sum(row[_OUTDATED] for row in rows.values()):
            warn(
                f"The function has changed since it gave {counted(older, 'kept result')} of "
                f"{name}. The table marks those rows as `{_OUTDATED}`. To run all again, give the "
                "sweep another name."
            )
        return rows

    def keep(self, number: int, task: Task, future: Future[Any]) -> None:
        if future.cancelled() or future.exception():
            return
        try:
            self._kept.save(self._keys[number], {**_row(task), "function": self._code[number]})
        except Exception as error:
            say(f"The result of {task.label} is in the table, but could not be kept: {error}")


def _configs(given: object) -> list[Config]:
    if isinstance(given, pd.DataFrame):
        given = given.to_dict("records")
    if isinstance(given, Mapping | str) or not isinstance(given, Iterable):
        raise InvalidSpecError(
            f"configs is a list of dicts, not {type(given).__name__}.", hint=_EXAMPLE
        )
    configs: list[Config] = []
    for each in itertools.islice(given, _MOST_CONFIGS + 1):
        if not (isinstance(each, Mapping) and all(isinstance(key, str) for key in each)):
            raise InvalidSpecError(
                f"Configuration {len(configs)} is not a dict of argument names: {each!r:.200}",
                hint=_EXAMPLE,
            )
        configs.append(dict(each))
    if len(configs) > _MOST_CONFIGS:
        raise InvalidSpecError(f"A sweep has at most {_MOST_CONFIGS:,} configurations.")
    return configs


def _check_arguments(function: Callable[..., Any], configs: Sequence[Config]) -> None:
    """A misspelt key should not wait for a TPU to show."""
    if not callable(function):
        raise InvalidSpecError(f"sweep() takes a function, not {function!r:.200}.")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # Some built-in functions have none.
        return
    for number, config in enumerate(configs):
        try:
            signature.bind(**config)
        except TypeError as error:
            raise InvalidSpecError(
                f"Configuration {number} does not fit the function: {error}.",
                hint=f"Its keys are {list(config)}, and the function takes "
                f"{list(signature.parameters)}.",
            ) from None


def _row(task: Task) -> Row:
    error = task.future.exception()
    return {
        "result": None if error else task.future.result(),
        "error": f"{type(error).__name__}: {error}" if error else None,
        "attempts": task.attempts,
        "seconds": task.seconds,
    }


def _table(configs: Sequence[Config], rows: Sequence[Row]) -> pd.DataFrame:
    keys = dict.fromkeys(key for config in configs for key in config)
    columns = {}
    for key in keys:
        column = key
        while column in _OWN_COLUMNS or (column != key and column in keys):
            column = f"config_{column}"
        columns[column] = _column([config.get(key) for config in configs])
    columns["result"] = _column([row["result"] for row in rows])
    for key, dtype in (("error", "string"), ("attempts", "int64"), ("seconds", "float64")):
        columns[key] = pd.Series([row.get(key) for row in rows], dtype=dtype)
    if any(outdated := [row.get(_OUTDATED, False) for row in rows]):
        columns[_OUTDATED] = pd.Series(outdated)
    return pd.DataFrame(columns)


def _column(values: Sequence[Any]) -> pd.Series[Any]:
    """Numbers get a numeric type, also as JAX's scalars. Other values stay whole in their cells."""
    cells = np.empty(len(values), dtype=object)
    for index, value in enumerate(values):
        is_scalar = isinstance(value, np.ndarray | np.generic) and value.ndim == 0
        cells[index] = value.item() if is_scalar else value
    column = pd.Series(cells, dtype=object)
    kinds = {type(each) for each in cells}
    if kinds - {type(None)} in ({float}, {int, float}):
        return column.astype("float64")
    if kinds == {int, type(None)} and all(abs(each or 0) < 1 << 63 for each in cells):
        return column.astype("Int64")
    return column.infer_objects()
