"""A project's resources as a table with totals."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from tpukit._model.cost import bounded, dollars
from tpukit._model.durations import format_duration
from tpukit._model.snapshots import DEAD, Phase, Snapshot, Unenforced
from tpukit._render import status
from tpukit._render.markup import Html, Tone, join, marked, meter, tag, tile
from tpukit._render.text import coarse, counted, percent

if TYPE_CHECKING:
    from tpukit._render.usage import Use

NOTHING = tag("span.tk-sub", "\N{EN DASH}")


@dataclass(frozen=True)
class Entry:
    """One resource, with its row of `fleet()`.

    Attributes:
        leftover: Why `reap` would delete the resource, if it would.
        unconfirmed: The resource's zone did not answer, so this entry is from an earlier listing.
        unenforced: Why nothing in the cloud enforces its ttl, if that is so.
        use: What its chips were last seen doing, if they have been read.
    """

    snapshot: Snapshot
    row: Mapping[str, Any]
    mine: bool
    leftover: str | None
    unconfirmed: bool
    unenforced: Unenforced | None = None
    use: Use | None = None

    @property
    def idle_seconds(self) -> float | None:
        return self.use.idle_seconds if self.use else None

    @property
    def is_wasting(self) -> bool:
        return bool(self.use and self.use.is_wasting)

    @property
    def is_dead(self) -> bool:
        return self.snapshot.phase in DEAD

    @property
    def concern(self) -> Tone | None:
        snapshot = self.snapshot
        if self.leftover or self.is_dead:
            return "bad"
        ailing = status.is_unhealthy(snapshot) or snapshot.symptoms or snapshot.maintenance
        is_straggling = self.use and not self.use.error and self.use.usage.duty_cycle.apart
        return "warn" if ailing or self.doubts or self.is_wasting or is_straggling else None

    @property
    def doubts(self) -> str:
        """Why its ttl or its idle timeout may not end it. Empty if nothing speaks against them."""
        of_ttl = self.unenforced.reason if self.unenforced else None
        of_idle_timeout = self.use.unenforced if self.use else None
        return "\n".join(each for each in dict.fromkeys([of_ttl, of_idle_timeout]) if each)


@dataclass(frozen=True)
class Column:
    title: str
    cell: Callable[[Entry], object]
    numeric: bool = False
    total: Callable[[Sequence[Entry]], object] | None = None


def two_lines(first: object, second: object) -> Html:
    return join([tag("div", first), tag("div.tk-sub", second) if second else None])


def name_cell(entry: Entry, note: str | None = None, warnings: Sequence[str] = ()) -> Html:
    """The name, and under it the warnings or else the note."""
    warnings = ["leftover", *warnings] if entry.leftover else warnings
    name = entry.snapshot.ref.name.rpartition("/")[2]
    return two_lines(tag("b", name), marked("bad", ", ".join(warnings)) if warnings else note)


def _type(entry: Entry) -> Html:
    snapshot, hosts = entry.snapshot, len(entry.snapshot.hosts)
    size = f", {counted(hosts, 'host')}" if hosts > 1 else ""
    return two_lines(snapshot.type, snapshot.tier + size)


def _zone(entry: Entry) -> Html:
    return two_lines(entry.snapshot.ref.zone, entry.unconfirmed and marked("warn", "no answer"))


def _health(entry: Entry) -> Html:
    snapshot = entry.snapshot
    signs = [each.type for each in reversed(snapshot.symptoms)]
    if snapshot.maintenance:
        signs.append("maintenance")
    more = f" +{len(signs) - 1}" if len(signs) > 1 else ""
    sign = marked("warn", signs[0] + more) if signs else None
    return two_lines(status.health_mark(snapshot) or NOTHING, sign)


def _owner(entry: Entry) -> Html:
    user, at, domain = (entry.row["owner"] or "").partition("@")
    return (
        Html("you")
        if entry.mine
        else tag("div.tk-account", two_lines(user or NOTHING, at + domain))
    )


def _duration(value: timedelta | None) -> str:
    return NOTHING if value is None else coarse(value.total_seconds())


def _time_left(entry: Entry) -> str:
    left, ttl = entry.row["time_left"], entry.snapshot.ttl
    if entry.is_dead:
        return NOTHING
    if left is None:
        shown: str = tag("span.tk-sub", format_duration(ttl) if ttl else "no limit")
    else:
        shown = _duration(left) if left else marked("bad", "expired")
    if not entry.doubts:
        return shown
    if not (found := entry.unenforced):
        note = marked("warn", "idle timeout fails")
    elif found.guarded:
        note = marked("warn", "needs this machine")
    else:
        note = marked("bad", "not enforced")
    return two_lines(shown, tag("span", note, title=entry.doubts))


def _use(entry: Entry) -> Html:
    if (use := entry.use) is None:
        return NOTHING
    if use.idle_seconds is not None:
        cost = use.idle_cost(entry.row["cost_per_hour"])
        idle = marked("warn" if use.is_wasting else "idle", f"idle {coarse(use.idle_seconds)}")
        return two_lines(idle, f"{dollars(cost)} unused" if cost and use.is_wasting else None)
    if use.error or (duty_cycle := use.usage.mean_duty_cycle) is None:
        return tag("span.tk-sub", "no reading")
    note: str = f"HBM {percent(use.usage.fullest.hbm_percent)}"
    if apart := use.usage.duty_cycle.apart:
        note = marked("warn", f"worker {apart[0]}" if len(apart) == 1 else f"{len(apart)} workers")
    return two_lines(tag("span.tk-use", meter(round(duty_cycle), 100), percent(duty_cycle)), note)


def _is_upper_bound(entry: Entry, key: str) -> bool:
    return key == "cost_so_far" and entry.row["cost_is_upper_bound"]


def _total_of(entries: Sequence[Entry], key: str) -> tuple[str, int]:
    """The sum of the known costs, and the number of unknown ones, which never count as zero."""
    known = [amount for each in entries if (amount := each.row[key]) is not None]
    unknown = len(entries) - len(known)
    if unknown and not known:
        return dollars(None), unknown
    is_upper_bound = any(_is_upper_bound(each, key) for each in entries)
    if unknown:  # With amounts left out, the sum is no upper bound.
        return f"{'~' if is_upper_bound else ''}{dollars(sum(known))}+", unknown
    return bounded(sum(known), is_upper_bound), unknown


def _money(title: str, key: str) -> Column:
    def cell(entry: Entry) -> str:
        amount = entry.row[key]
        if _is_upper_bound(entry, key):
            why = "At most this: it may have been stopped while tpukit was not looking."
            return tag("span", bounded(amount, True), title=why)
        return tag("span.tk-sub", "unknown") if amount is None else dollars(amount)

    return Column(title, cell, numeric=True, total=lambda entries: _total_of(entries, key)[0])


NAME = Column("Name", name_cell)
TYPE = Column("Type", _type)
ZONE = Column("Zone", _zone)
STATE = Column("State", lambda entry: status.state_pill(entry.snapshot, short=True))
HEALTH = Column("Health", _health)
OWNER = Column("Owner", _owner)
AGE = Column("Age", lambda entry: _duration(entry.row["age"]), numeric=True)
TIME_LEFT = Column("Time left", _time_left, numeric=True)
PER_HOUR = _money("Per hour", "cost_per_hour")
SO_FAR = _money("So far", "cost_so_far")
USE = Column("Use", _use)


def table(columns: Sequence[Column], page: Sequence[Entry], matching: Sequence[Entry]) -> Html:
    """The rows of one page, with the totals of all pages below them."""

    def cell(name: str, column: Column, content: object, **attributes: object) -> Html:
        return tag(f"{name}.tk-number" if column.numeric else name, content, **attributes)

    head = [cell("th", column, column.title, scope="col") for column in columns]
    rows = [
        tag(
            "tr.tk-bad" if entry.concern == "bad" else "tr",
            *(cell("td", column, column.cell(entry)) for column in columns),
        )
        for entry in page
    ]
    totals = [cell("td", each, each.total and each.total(matching)) for each in columns[1:]]
    foot = tag("tfoot", tag("tr", tag("td", f"Total of {len(matching):,}"), *totals))
    return tag(
        "table.tk-table",
        tag("thead", tag("tr", *head)),
        tag("tbody", *rows),
        foot if any(column.total for column in columns) else None,
        style=f"--tk-count:{len(columns)}",
    )


def ready_tile(entries: Sequence[Entry]) -> Html:
    phases = [entry.snapshot.phase for entry in entries]
    coming = phases.count(Phase.WAITING) + phases.count(Phase.PROVISIONING)
    figure = join([f"{phases.count(Phase.READY):,}", tag("span.tk-sub", f" of {len(phases):,}")])
    return tile("Ready", figure, f"{coming:,} on the way" if coming else "none on the way")


def attention_tile(entries: Sequence[Entry]) -> Html:
    concerns = [entry.concern for entry in entries]
    idle = sum(entry.is_wasting and entry.concern == "warn" for entry in entries)
    bad, ailing = concerns.count("bad"), concerns.count("warn") - idle
    counts = {"dead or left over": bad, "ailing": ailing, "idle": idle}
    note = ", ".join(f"{count:,} {words}" for words, count in counts.items() if count)
    number = f"{sum(counts.values()):,}"
    return tile("Need attention", number, note or "all is well", "warn" if note else "idle")


def cost_tiles(entries: Sequence[Entry]) -> Html:
    tiles = []
    for label, key in (("Per hour", "cost_per_hour"), ("So far", "cost_so_far")):
        total, unknown = _total_of(entries, key)
        note = f"estimate, without {unknown:,} unknown" if unknown else "estimate, chips only"
        tiles.append(tile(label, total, note))
    return join(tiles)


def idle_tile(entries: Sequence[Entry]) -> Html:
    """What the idle TPUs cost. Nothing while none is known to be idle."""
    idle = [each for each in entries if each.is_wasting]
    if not idle:
        return Html()
    lost = [each.use.idle_cost(each.row["cost_per_hour"]) for each in idle if each.use]
    per_hour, unknown = _total_of(idle, "cost_per_hour")
    so_far = f", {dollars(sum(filter(None, lost)))}{'+' if unknown else ''} so far"
    note = counted(len(idle), "TPU") + (so_far if any(lost) else "")
    return tile("Idle, per hour", per_hour, note, "warn")
