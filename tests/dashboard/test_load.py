"""What the widgets cost: requests, messages to the browser, threads and widgets."""

import gc
import sys
import threading
import weakref
from types import SimpleNamespace

import ipywidgets
import pytest

import tpukit
from tests.dashboard.conftest import workers
from tests.dashboard.screen import PATIENCE_SECONDS
from tests.emulator.wire import Api
from tests.scenes import eventually

SPEC = tpukit.tpu("v6e-8").zones("us-east5-a")
# ipywidgets 8 moved its record of them.
open_widgets = vars(ipywidgets.widgets.widget).get("_instances", vars(ipywidgets.Widget)["widgets"])


def pollers():
    return {each for each in threading.enumerate() if each.name == "tpukit-poller"}


def tables(sent):
    return [(thread, value) for thread, value in sent if "<table" in value]


def test_running_the_cell_twenty_times_adds_no_thread_or_widget(show):
    SPEC.name("run").create()
    others = pollers()

    def cell():
        return show().widget, show(tpukit.attach("run").watch()).widget

    first = cell()
    threads, widgets = set(threading.enumerate()), len(open_widgets)
    for _ in range(20):
        assert cell() == first
    assert set(threading.enumerate()) <= threads
    assert len(open_widgets) == widgets
    assert len(pollers() - others) == 1


def test_a_cell_that_makes_a_new_session_each_time_closes_its_last_dashboard(
    show, cloud, monkeypatch
):
    shell, counts = SimpleNamespace(), []
    monkeypatch.setattr(sys.modules["IPython"], "get_ipython", lambda: shell)
    shell.parent_header = {"msg_id": "first", "metadata": {"cellId": "above"}}
    above, others = show(), pollers()
    for run in range(4):
        shell.parent_header = {"msg_id": str(run), "metadata": {"cellId": "below"}}
        show(cloud.session().dashboard())
        counts.append(len(open_widgets))
    assert len(set(counts)) == 1
    above.until(lambda: len(pollers() - others) == 1)
    assert above.widget.comm is not None


def test_closing_leaves_no_widget_and_no_poller(show):
    tpu = SPEC.name("run").create()
    widgets, others = set(open_widgets), pollers()
    screen, card = show(), show(tpu.watch())
    screen.click("Open run")
    screen.widget.close()
    card.widget.close()
    screen.until(lambda: not (pollers() - others or workers()))
    assert set(open_widgets) <= widgets
    assert show().names == ["run"]


@pytest.mark.parametrize("kind", ["dashboard", "card"])
def test_collecting_a_closed_widget_does_not_wait_for_one_that_opens(show, monkeypatch, kind):
    tpu, others = SPEC.name("run").create(), pollers()
    closed = tpukit.dashboard() if kind == "dashboard" else tpu.watch()
    closed.close()
    eventually(lambda: not (pollers() - others or workers()))
    last, is_alive, were_free = [closed], weakref.ref(closed), []
    del closed
    add_class = ipywidgets.Box.add_class

    def collect_meanwhile(widget, name):
        """The collector can run on any thread, such as the one that draws the new card."""
        collector = threading.Thread(target=lambda: (last.clear(), gc.collect()))
        collector.start()
        collector.join(PATIENCE_SECONDS)
        were_free.append(not collector.is_alive())
        return add_class(widget, name)

    monkeypatch.setattr(ipywidgets.Box, "add_class", collect_meanwhile)
    show(tpu.watch())
    assert were_free == [True]
    assert is_alive() is None


def test_a_refresh_costs_the_same_requests_however_many_widgets_are_open(show, cloud):
    cloud.page_size(2)
    for index in range(5):
        Api(cloud).create(f"node-{index}")

    def paths(action):
        before = len(cloud.calls)
        action()
        return [call.path for call in list(cloud.calls)[before:]]

    listing = paths(tpukit.fleet)
    assert sum(path.endswith("/nodes") for path in listing) == 3
    handles = [tpukit.attach(f"node-{index}", "us-east5-a") for index in range(5)]
    screens = [show(), *(show(each.watch()) for each in handles)]
    screens[0].click("Open node-0")
    cloud.symptom("node-4", "LOW_MEMORY")

    def one_poll():
        cloud.clock.advance(5)
        still = type(screens[0])(screens[0].widget, SimpleNamespace(clock=None))
        still.until(lambda: all("LOW_MEMORY" in screens[each].text for each in (0, -1)))

    assert paths(one_poll) == listing


def test_an_unchanged_refresh_sends_no_table(show, cloud, sent):
    SPEC.name("run").ttl("1h").create()
    screen = show()
    screen.click("Open run")
    sent.clear()
    cloud.clock.advance(10)
    screen.widget.refresh()
    screen.click("Refresh")
    assert any("Updated" in value for _, value in sent)
    assert tables(sent) == []


def test_ages_and_costs_still_move_when_nothing_else_does(show, cloud):
    SPEC.create()
    screen = show()
    cloud.clock.advance(3601)
    screen.widget.refresh()
    assert screen.rows[0][6] == "1h"


def test_refresh_sends_again_what_a_front_end_may_have_dropped(show, cloud, sent):
    SPEC.name("run").create()
    screen = show()
    cloud.symptom("run", "LOW_MEMORY")
    screen.wait_for("LOW_MEMORY")
    me = threading.current_thread().name
    assert me not in [thread for thread, table in tables(sent) if "LOW_MEMORY" in table]
    screen.click("Refresh")
    assert me in [thread for thread, table in tables(sent) if "LOW_MEMORY" in table]


def test_a_fault_in_drawing_is_shown_and_polling_goes_on(show, cloud, tmp_path, monkeypatch):
    SPEC.name("run").create()
    screen = show()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text("[tool.tpukit]\nttl = 'soon'\n")
    screen.click("Open run")
    assert "This could not be drawn" in screen.text
    (tmp_path / "pyproject.toml").unlink()
    cloud.symptom("run", "LOW_MEMORY")
    screen.wait_for("LOW_MEMORY on worker 0")
