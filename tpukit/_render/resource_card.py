"""One resource as a card. A handle shows it whole, and the live widgets part by part."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tpukit._locks import delaying_forks
from tpukit._model.cost import Estimate, dollars, total_text
from tpukit._model.durations import format_duration, format_moment, moment
from tpukit._model.events import Event, Progress
from tpukit._model.idleness import Idleness
from tpukit._model.results import Probe, byte_size, worker_ranges
from tpukit._model.snapshots import DEAD, Phase, Snapshot
from tpukit._render import status
from tpukit._render.markup import (
    Html,
    Tone,
    callout,
    facts,
    glyph,
    join,
    marked,
    pill,
    section,
    standalone,
    tag,
)
from tpukit._render.text import aligned, coarse, counted
from tpukit._render.views import View

if TYPE_CHECKING:
    from tpukit._render.usage import Use

_NEWEST_EVENTS = 8
_NEWEST_SYMPTOMS = 5
_ENFORCERS = {"google": "by Google", "worker-0": "by worker 0", "guard": "by this machine"}

_LOW_FREE_SHARE = 0.05


def _probe_status(probe: Probe) -> tuple[Tone, str]:
    if not probe.reachable:
        return "bad", "unreachable"
    for what, free, total in (
        ("disk", probe.disk_free, probe.disk_total),
        ("memory", probe.memory_free, probe.memory_total),
    ):
        if free is not None and total and free / total < _LOW_FREE_SHARE:
            return "warn", f"low on {what}"
    return ("busy", "chips in use") if probe.chip_holders else ("good", "answers")


def _probe_details(probe: Probe) -> str:
    if not probe.reachable:
        return probe.error or ""
    sizes = (("disk", probe.disk_free), ("memory", probe.memory_free))
    free = [f"{byte_size(size)} {what} free" for what, size in sizes if size is not None]
    return ", ".join([*free, *(f"chips held by {holder}" for holder in probe.chip_holders)])


def host_grid(
    snapshot: Snapshot, probes: Sequence[Probe] = (), note: str = "", use: Use | None = None
) -> Html:
    """A cell for each host, coloured by its chips if they report, and otherwise by its probe."""
    with delaying_forks():
        from tpukit._render.usage_charts import host_cells  # Every create loads this module.

    if not snapshot.hosts:
        return Html()
    by_worker = {probe.worker: probe for probe in probes}
    groups: dict[tuple[Tone, str], list[int]] = {}
    cells = []
    for host in snapshot.hosts:
        probe = by_worker.get(host.worker)
        if probe:
            tone, words = verdict = _probe_status(probe)
            groups.setdefault(verdict, []).append(host.worker)
            title = f"Worker {host.worker}: {words}. {_probe_details(probe)}"
            cells.append(tag(f"span.tk-host.tk-{tone}", glyph(tone), host.worker, title=title))
        else:
            cells.append(tag("span.tk-host", host.worker, title="Not probed"))
    legend = [
        marked(tone, f"{worker_ranges(workers)}: {words}")
        for (tone, words), workers in groups.items()
    ]
    usage = use.usage if use and not use.error and use.usage.mean_duty_cycle is not None else None
    return section(
        counted(len(snapshot.hosts), "host"),
        host_cells(usage) if usage else tag("div.tk-hosts", *cells),
        tag("div.tk-legend", *legend, tag("span.tk-sub", note)) if note else None,
    )


def host_table(snapshot: Snapshot, probes: Sequence[Probe] = ()) -> Html:
    if not snapshot.hosts:
        return Html()
    by_worker, rows = {probe.worker: probe for probe in probes}, []
    for host in snapshot.hosts:
        probe = by_worker.get(host.worker)
        columns = [host.worker, snapshot.address_of(host), host.external_ip or "none"]
        found = tag("td.tk-sub.tk-wrap", _probe_details(probe)) if probe else None
        rows.append(tag("tr", *(tag("td", each) for each in columns), found))
    titles = ["Worker", "Internal", "External", *(["Probe"] if probes else [])]
    head = tag("tr", *(tag("th", title, scope="col") for title in titles))
    table = tag("table.tk-plain", tag("thead", head), tag("tbody", *rows))
    return tag("div.tk-scroll", table, tabindex=0, role="region", aria_label="Endpoints")


@dataclass(frozen=True)
class CardData:
    """What is known of a resource at the time `now`.

    Attributes:
        place: The project or the emulator, as `Backend.place` names it.
        seen_at: When Google last answered.
        standings: Each zone's progress, if several zones were tried.
    """

    view: View
    snapshot: Snapshot
    place: str
    now: float
    seen_at: float
    owner: str | None
    deadline: float | None
    protection: str | None
    cost: Estimate
    history: Sequence[Event]
    standings: Sequence[Progress]
    idleness: Idleness = field(default_factory=Idleness)


def _facts(data: CardData) -> Iterator[tuple[str, str]]:
    snapshot, cost = data.snapshot, data.cost
    yield from data.view.facts(snapshot)
    yield "Owner", data.owner or "unknown"
    if snapshot.phase is not Phase.GONE:
        if snapshot.create_time:
            yield "Age", coarse(data.now - snapshot.create_time.timestamp())
        has_end_time = data.deadline is None and snapshot.end_time
        if snapshot.phase not in DEAD and not has_end_time:
            yield "Time left", _time_left(data)
        if snapshot.idle_timeout and snapshot.phase not in DEAD:
            yield "Idle timeout", f"{format_duration(snapshot.idle_timeout)}{_idleness(data)}"
    if snapshot.is_ending_idle and snapshot.phase in (*DEAD, Phase.DELETING, Phase.GONE):
        yield "Ended", "by its idle timeout"
    if cost.per_hour is not None:
        yield "Price", f"{dollars(cost.per_hour)} an hour"
        yield "So far", total_text(cost)
    elif data.view.is_priced:
        yield "Price", dollars(None)


def _time_left(data: CardData) -> str:
    if data.deadline is None:
        ttl = data.snapshot.ttl
        return f"{format_duration(ttl)} once ready" if ttl else "no limit"
    left = data.deadline - data.now
    if left <= 0:
        return "expired"
    return f"{coarse(left)}, enforced {_ENFORCERS.get(data.protection or '', 'only by reap')}"


def _idleness(data: CardData) -> str:
    found = data.idleness
    if found.problem:
        return f", not enforced. {found.problem}"
    if found.since:
        return f", idle for {coarse(max(data.now - found.since, 0))}"
    return f", in use: {found.use}" if found.use else ""


def _advice(snapshot: Snapshot) -> str | None:
    """Advice, only if there is something to do or to wait for."""
    if snapshot.error:
        return str(snapshot.error)
    fine = snapshot.phase is Phase.READY and not status.is_unhealthy(snapshot)
    if fine or snapshot.phase is Phase.GONE:
        return None
    return "\n".join(filter(None, (snapshot.health_description, snapshot.advice)))


def heading(snapshot: Snapshot, place: str) -> Html:
    return tag(
        "div.tk-heading",
        tag("span.tk-name", snapshot.ref.name),
        status.state_pill(snapshot),
        status.health_mark(snapshot),
        tag("span.tk-sub", f"{snapshot.ref.zone}, {place}"),
    )


def summary(data: CardData) -> Html:
    snapshot = data.snapshot
    description = tag("div.tk-sub.tk-line", snapshot.description) if snapshot.description else None
    return join([description, facts(_facts(data))])


def alerts(snapshot: Snapshot) -> Html:
    """Advice on the resource's state, then maintenance, then the newest symptoms."""
    parts = []
    if words := _advice(snapshot):
        is_ready = snapshot.phase is Phase.READY
        tone = (
            "bad" if snapshot.error else "warn" if is_ready else status.PHASE_TONES[snapshot.phase]
        )
        title = snapshot.health if is_ready and snapshot.health else snapshot.state
        parts.append(callout(tone, title, words))
    if window := _maintenance_window(snapshot):
        keep = "It restarts the hosts; keep a recent checkpoint off them."
        parts.append(callout("warn", "Maintenance", window, keep))
    for symptom in reversed(snapshot.symptoms[-_NEWEST_SYMPTOMS:]):
        when = f", {format_moment(symptom.create_time)}" if symptom.create_time else ""
        where = tag("span.tk-sub", f" on worker {symptom.worker_id}{when}")
        parts.append(callout("warn", join([symptom.type, where]), symptom.details, symptom.advice))
    if (older := len(snapshot.symptoms) - _NEWEST_SYMPTOMS) > 0:
        parts.append(tag("div.tk-sub", f"{older} older in the handle's symptoms."))
    return tag("div.tk-alerts", *parts) if parts else Html()


def _maintenance_window(snapshot: Snapshot) -> str | None:
    if not (notice := snapshot.maintenance):
        return None
    start = f"From {format_moment(notice.start_time)}" if notice.start_time else "Announced"
    end = f" to {format_moment(notice.end_time)}" if notice.end_time else ""
    return start + end + (f" ({notice.status})" if notice.status else "")


def _race(standings: Sequence[Progress]) -> Html:
    lanes = [
        tag(
            "div.tk-lane",
            tag("span", each.ref.zone),
            pill(status.tone_of(each.state), each.state),
            tag("div.tk-sub", each.note) if each.note else None,
        )
        for each in standings
    ]
    return section("Zone by zone", *lanes)


def _timeline(history: Sequence[Event], snapshot: Snapshot) -> Html:
    """Newest first. A preemption is left out, since the change of state says the same."""
    events = [event for event in history if event.type != "preempted"]
    lines = []
    for event in reversed(events[-_NEWEST_EVENTS:]):
        if event.type == "state" and event.new == snapshot.state:
            tone, word = status.PHASE_TONES[snapshot.phase], event.new
        elif event.type in ("state", "health"):
            tone, word = status.tone_of(event.new), event.new
        else:
            tone, word = "warn", event.new.type or "ANNOUNCED"
        day = f"{event.time:%m-%d} " if events[0].time.date() != events[-1].time.date() else ""
        time = tag("span.tk-sub", f"{day}{event.time:%H:%M:%S}", title=format_moment(event.time))
        what = tag("span", marked(tone, word), tag("span.tk-sub", f" {event.type}"))
        lines.append(tag("div.tk-event", time, what))
    if (older := len(events) - _NEWEST_EVENTS) > 0:
        lines.append(tag("div.tk-sub", f"and {older} earlier"))
    return section("Timeline, as seen from here (UTC)", *lines)


def race_and_timeline(data: CardData) -> Html:
    events = _timeline(data.history, data.snapshot)
    return tag("div.tk-columns", _race(data.standings), events)


def card_html(data: CardData) -> Html:
    snapshot = data.snapshot
    hosts = snapshot.hosts and tag("div.tk-stack", host_grid(snapshot), host_table(snapshot))
    columns = tag("div.tk-columns", hosts or None, race_and_timeline(data))
    seen = format_moment(moment(data.seen_at))
    age = tag("div.tk-sub", f"As of {seen}. refresh() asks again, and watch() stays current.")
    return standalone(heading(snapshot, data.place), summary(data), alerts(snapshot), columns, age)


def card_text(data: CardData) -> str:
    snapshot = data.snapshot
    rows = [("Where", data.place), *_facts(data)]
    if snapshot.hosts:
        rows.append(("Worker 0", snapshot.hosts[0].external_ip or snapshot.hosts[0].ip_address))
    if words := _advice(snapshot):
        rows.append(("Advice", words))
    if window := _maintenance_window(snapshot):
        rows.append(("Maintenance", window))
    rows += [
        ("Symptom", f"{each.type} on worker {each.worker_id}. {each.advice}")
        for each in snapshot.symptoms[-_NEWEST_SYMPTOMS:]
    ]
    rows += [(each.ref.zone, f"{each.state} {each.note}".strip()) for each in data.standings]
    rows.append(("As of", format_moment(moment(data.seen_at))))
    standing = ", ".join(filter(None, (snapshot.state, snapshot.health)))
    return aligned(f"{snapshot.ref}: {standing}", rows)
