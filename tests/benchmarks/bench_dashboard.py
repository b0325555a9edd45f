"""What a refresh of the dashboard costs, with 100 and with 1,000 TPUs in 20 zones.

Time is the processor time of the thread that lists and draws, so the emulator's is left out.
"""

import statistics
import sys
import threading
import time
from collections import Counter
from unittest import mock

import ipywidgets

import tpukit
from tests.dashboard.screen import Screen
from tests.emulator.wire import Api

ZONES = [f"us-east{number}-{letter}" for number in range(1, 6) for letter in "abcd"]
SIZES = (100, 1000)
PAGE_SIZE = 100
CARDS = 10
ROUNDS = 9
MOST_GROWTH = 12


def _populate(cloud, count):
    cloud.page_size(PAGE_SIZE)
    for zone in ZONES:
        cloud.offer(zone, "v6e-1")
    for index in range(count):
        Api(cloud, zone=ZONES[index % len(ZONES)]).create(f"node-{index:04}", "v6e-1")


def _settle():
    for thread in threading.enumerate():
        if thread.name == "tpukit-widget":
            thread.join()


def _seconds(dashboard, before=lambda index: None):
    spent = []
    for index in range(ROUNDS):
        before(index)
        start = time.thread_time()
        dashboard.refresh()
        spent.append(time.thread_time() - start)
    return statistics.median(spent)


def _requests(cloud, action):
    _settle()
    last = cloud.calls[-1]
    action()
    calls = list(cloud.calls)
    since = next(index for index, call in enumerate(calls) if call is last) + 1
    return Counter(call.path.rpartition("/")[2] for call in calls[since:])


def _poll(cloud, widgets, sign):
    """One round of the background poller, which is over once every widget shows its result."""
    cloud.symptom("node-0000", "LOW_MEMORY")
    cloud.set_state("node-0000", "READY", health=sign)
    cloud.clock.advance(5)
    while not all(sign in Screen(each, cloud).text for each in widgets[:2]):
        time.sleep(0.05)


def _measure(count):
    clock = tpukit.emulator.SimulatedClock()
    with tpukit.emulator.Emulator(clock=clock, startup_scripts=False) as cloud:
        _populate(cloud, count)
        widgets = [dashboard := tpukit.dashboard()]
        pages = _requests(cloud, tpukit.fleet)
        alone = _requests(cloud, lambda: _poll(cloud, widgets, "TIMEOUT"))
        widgets += [
            tpukit.attach(f"node-{index:04}", ZONES[index]).watch() for index in range(CARDS)
        ]
        crowded = _requests(cloud, lambda: _poll(cloud, widgets, "UNHEALTHY_TENSORFLOW"))
        for card in widgets[1:]:
            card.close()

        dashboard.refresh()
        clock.advance(1)
        with mock.patch.object(ipywidgets.Widget, "_send") as send:
            dashboard.refresh()
        messages = [str(call.args[0]) for call in send.call_args_list]
        same = _seconds(dashboard)
        changed = _seconds(dashboard, lambda index: cloud.symptom(f"node-{index:04}", "LOW_MEMORY"))
        dashboard.close()
    tables = sum("<table" in message for message in messages)
    print(f"{count:,} TPUs in {len(ZONES)} zones, {PAGE_SIZE} to a page")
    print(f"  pages of each listing: {dict(pages)}")
    print(
        f"  requests a refresh: {alone.total()} with 1 widget, {crowded.total()} with {CARDS + 1}"
    )
    print(f"  an unchanged refresh sends {tables} tables, {sum(map(len, messages))} bytes in all")
    print(f"  kernel time a refresh: {same * 1e3:.0f} ms unchanged, {changed * 1e3:.0f} ms changed")
    frugal = alone == crowded == pages and pages["nodes"] == count // PAGE_SIZE
    return frugal and not tables, same, changed


def main():
    (small_ok, *small), (large_ok, *large) = map(_measure, SIZES)
    same, changed = (after / before for before, after in zip(small, large, strict=True))
    print(f"Growth of kernel time: {same:.1f}x unchanged, {changed:.1f}x changed")
    met = small_ok and large_ok and max(same, changed) <= MOST_GROWTH
    verdict = "met" if met else "MISSED"
    print(f"Targets (a request a page, no table, at most {MOST_GROWTH}x): {verdict}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
