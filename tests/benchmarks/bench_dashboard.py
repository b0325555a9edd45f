"""What a refresh of the dashboard costs, with 100 and with 1,000 TPUs in 20 zones.

Time is the processor time of the thread that lists and draws, so the emulator's is left out.
The two sizes take turns, so that a busy machine slows both alike.
"""

import gc
import statistics
import threading
import time
from collections import Counter
from unittest import mock

import ipywidgets

import tpukit
from tests.benchmarks.reporting import against
from tests.dashboard.screen import Screen
from tests.emulator.wire import Api

ZONES = [f"us-east{number}-{letter}" for number in range(1, 6) for letter in "abcd"]
FEW, MANY = 100, 1000
PAGE_SIZE = 100
CARDS = 10
ROUNDS = 15


def _project(cloud, count):
    project = f"project-of-{count}"
    for index in range(count):
        api = Api(cloud, project=project, zone=ZONES[index % len(ZONES)])
        api.create(f"of-{count}-{index:04}", "v6e-1")
    return cloud.session(project)


def _requests(cloud, action):
    for thread in threading.enumerate():
        if thread.name == "tpukit-widget":
            thread.join()
    last = cloud.calls[-1]
    action()
    calls = list(cloud.calls)
    since = next(index for index, call in enumerate(calls) if call is last) + 1
    return Counter(call.path.rpartition("/")[2] for call in calls[since:])


def _count_requests(cloud, session):
    widgets = [session.dashboard()]

    def poll(sign):
        """One round of the background poller, which is over once the change is on show."""
        cloud.set_state(f"of-{MANY}-0000", "READY", health=sign)
        cloud.clock.advance(5)
        while not all(sign in Screen(each, cloud).text for each in widgets[:2]):
            time.sleep(0.05)

    pages = _requests(cloud, session.fleet)
    alone = _requests(cloud, lambda: poll("TIMEOUT")).total()
    widgets += [session.attach(f"of-{MANY}-{n:04}", ZONES[n]).watch() for n in range(CARDS)]
    crowded = _requests(cloud, lambda: poll("UNHEALTHY_TENSORFLOW")).total()
    for card in widgets[1:]:
        card.close()
    detail = f"{alone} with 1 widget, {crowded} with {len(widgets)}; pages: {dict(pages)}"
    against("Requests a page", max(alone, crowded) / pages.total(), 1, detail)


def _count_tables(cloud, dashboard):
    dashboard.refresh()
    cloud.clock.advance(1)
    with mock.patch.object(ipywidgets.Widget, "_send") as send:
        dashboard.refresh()
    messages = [str(call.args[0]) for call in send.call_args_list]
    tables = sum("<table" in message for message in messages)
    detail = f"{sum(map(len, messages))} bytes in all"
    against("Tables sent by an unchanged refresh", tables, 0, detail, unit="")


def _time(what, dashboards, change):
    spent = {count: [] for count in dashboards}
    for index in range(ROUNDS):
        for count, dashboard in dashboards.items():
            change(f"of-{count}-{index:04}")
            start = time.thread_time()
            dashboard.refresh()
            spent[count].append(time.thread_time() - start)
    few, many = (statistics.median(spent[count]) for count in (FEW, MANY))
    detail = f"{few * 1e3:.0f} ms with {FEW} TPUs, {many * 1e3:.0f} ms with {MANY:,}"
    against(f"Growth of kernel time, {what}", many / few, 12, detail)


def main():
    clock = tpukit.emulator.SimulatedClock()
    with tpukit.emulator.Emulator(clock=clock, startup_scripts=False) as cloud:
        cloud.page_size(PAGE_SIZE)
        for zone in ZONES:
            cloud.offer(zone, "v6e-1")
        sessions = {count: _project(cloud, count) for count in (FEW, MANY)}
        # A real kernel's collector has no emulator to walk through.
        gc.freeze()
        _count_requests(cloud, sessions[MANY])
        _count_tables(cloud, sessions[MANY].dashboard())
        dashboards = {count: session.dashboard() for count, session in sessions.items()}
        _time("nothing changed", dashboards, lambda name: None)
        _time("one TPU changed", dashboards, lambda name: cloud.symptom(name, "LOW_MEMORY"))
        for dashboard in dashboards.values():
            dashboard.close()


if __name__ == "__main__":
    main()
