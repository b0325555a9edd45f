"""``history()``: a row for each request that was made from this machine."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, date, datetime, time, timedelta
from typing import TYPE_CHECKING, Any

from tpukit._catalog.accelerators import parse_accelerator
from tpukit._core import defaults, driver_history
from tpukit._core.backend import Backend
from tpukit._core.past_requests import history_file
from tpukit._lifecycle.history_updates import catch_up
from tpukit._model import cost
from tpukit._model.durations import Duration, moment, parse_duration
from tpukit._model.lives import DRIVER_VM, JobNote, Life
from tpukit._model.notices import warn
from tpukit._render import frames, spend
from tpukit.errors import InvalidSpecError, TpukitError

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = {
    **dict.fromkeys(("name", "zone", "type", "tier"), frames.TEXT),
    **dict.fromkeys(("requested", "ready", "ended"), frames.TIME),
    "outcome": frames.TEXT,
    "cost": frames.NUMBER,
    **dict.fromkeys(("wait", "lifetime"), frames.DURATION),
    **dict.fromkeys(("reason", "kind"), frames.TEXT),
    "exit_code": frames.COUNT,
    "last_lines": frames.TEXT,
    "jobs": "object",
    **dict.fromkeys(("ready_is_noticed", "ended_is_noticed", "cost_is_upper_bound"), frames.FLAG),
    "billed_from": frames.TIME,
    "pauses": "object",
}
_SHOWN = ("name", "zone", "type", "tier", "requested", "wait", "ended", "outcome", "cost")
FORMATS: frames.Formats = {
    "requested": lambda row: spend.time_text(row["requested"]),
    "ready": lambda row: spend.time_text(row["ready"], row.get("ready_is_noticed", False)),
    "ended": lambda row: spend.time_text(row["ended"], row.get("ended_is_noticed", False)),
    "cost": lambda row: cost.bounded(row["cost"], row.get("cost_is_upper_bound", False)),
}
# Without a network, Google's calls are retried for much longer than anyone would wait for a table.
_GOOGLE_SECONDS = 10
_ROWS_AT_ONCE = 2000

Since = Duration | date | None


def history_frame(backend: Backend, since: Since = None) -> pd.DataFrame:
    minor = [name for name in COLUMNS if name not in _SHOWN]
    rows = _rows(backend, since, ask_google=True)
    summary = spend.Summary(backend.clock.now())
    # In parts, since 100,000 rows as dictionaries would take much memory and slow Python down.
    parts = [frames.frame(itertools.islice(rows, _ROWS_AT_ONCE), COLUMNS, minor, FORMATS, summary)]
    while part := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        parts.append(frames.frame(part, COLUMNS))
    return frames.stacked(parts)


def history_rows(
    backend: Backend, since: Since = None, *, ask_google: bool = True
) -> list[dict[str, Any]]:
    """The rows of `history()`. Without `ask_google` this reads only the file."""
    return list(_rows(backend, since, ask_google=ask_google))


def _rows(backend: Backend, since: Since, *, ask_google: bool) -> Iterator[dict[str, Any]]:
    _start_of(since, backend.clock.now())
    defaults.require_running(backend)
    file = history_file(backend)
    problem = _update(backend) if ask_google else None
    now, prices, jobs = backend.clock.now(), backend.profile.prices, defaultdict(list)
    for uid, job in file.jobs():
        jobs[uid].append(job)
    price = functools.cache(functools.partial(_per_hour, prices))
    lives = file.lives(_start_of(since, now))
    if problem:
        warn(f"This history may be out of date. {problem}")
    return (
        _row(each, price(each.accelerator, each.slices, each.tier, each.zone), jobs, now)
        for each in lives
    )


def _update(backend: Backend) -> str | None:
    """Ask Google about what is open. Returns what went wrong, if anything did."""
    failures: list[Exception] = []

    def work() -> None:
        try:
            history = backend.context.history
            try:
                driver_history.fetch(backend)
            finally:
                catch_up(backend.context)
            if not history.flush() or history.failure:
                failures.extend(filter(None, [history.failure]))
        except Exception as error:
            failures.append(error)

    run = contextvars.copy_context().run
    thread = threading.Thread(target=run, args=[work], name="tpukit-history-update", daemon=True)
    thread.start()
    thread.join(_GOOGLE_SECONDS)
    if thread.is_alive():
        return f"Google has not answered within {_GOOGLE_SECONDS} seconds. Try again later."
    if failures and not isinstance(failures[0], TpukitError):
        raise failures[0]
    return str(failures[0]) if failures else None


def _start_of(since: Since, now: float) -> float:
    """A date or time without a zone is in UTC, like the times that tpukit shows."""
    if since is None:
        return 0
    if isinstance(since, str) and "-" in since:
        with contextlib.suppress(ValueError):
            since = datetime.fromisoformat(since.strip())
    if isinstance(since, date):
        start = since if isinstance(since, datetime) else datetime.combine(since, time())
        return start.replace(tzinfo=start.tzinfo or UTC).timestamp()
    try:
        return now - parse_duration(since, "since")
    except InvalidSpecError:
        raise InvalidSpecError(
            f"since must be a positive duration or a date, not {since!r}.",
            hint="Write it as '12h', '7d' or '2026-03-01'.",
        ) from None


def _per_hour(
    overrides: Mapping[str, float], accelerator: str, slices: int, tier: str, zone: str
) -> float | None:
    if accelerator == DRIVER_VM:
        return cost.DRIVER_VM_PER_HOUR
    with contextlib.suppress(InvalidSpecError):
        return cost.per_hour((parse_accelerator(accelerator), slices), tier, zone, overrides)
    return None


def _row(
    life: Life, per_hour: float | None, all_jobs: Mapping[str, Sequence[JobNote]], now: float
) -> dict[str, Any]:
    jobs = all_jobs.get(life.uid, ())
    (outcome, reason), seconds = life.verdict, life.billed_seconds(now)
    spent = None if per_hour is None else round(per_hour * seconds / 3600, 4)
    last_job = jobs[-1] if jobs else None
    return {
        "name": life.name,
        "zone": life.zone,
        "type": life.type or None,
        "tier": life.tier or None,
        "requested": moment(life.requested),
        "ready": _time(life.ready),
        "ended": _time(life.ended),
        "outcome": outcome,
        "cost": 0.0 if life.billed_from is None else spent,
        "wait": _duration(life.wait),
        "lifetime": _duration(life.lifetime),
        "reason": reason or None,
        "kind": life.driver,
        "exit_code": max(last_job.exit_codes.values(), key=bool, default=None)
        if last_job
        else None,
        "last_lines": (last_job.last_lines or None) if last_job else None,
        "jobs": tuple({k: v for k, v in asdict(job).items() if k != "id"} for job in jobs),
        "ready_is_noticed": bool(life.ready_noticed),
        "ended_is_noticed": bool(life.ended_noticed),
        "cost_is_upper_bound": bool(spent and life.cost_is_upper_bound(now)),
        "billed_from": _time(life.billed_from),
        "pauses": tuple((moment(begin), moment(end)) for begin, end in life.pauses),
    }


def _time(seconds: float | None) -> datetime | None:
    return None if seconds is None else moment(seconds)


def _duration(seconds: float | None) -> timedelta | None:
    return None if seconds is None else timedelta(seconds=round(seconds))
