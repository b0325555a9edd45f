import re
from datetime import timedelta

import pytest

import tpukit
from tests.dashboard.screen import PATIENCE_SECONDS, held
from tests.dashboard.test_fleet import COLLEAGUE
from tests.dashboard.test_load import open_widgets
from tests.emulator.wire import Api

SPEC = tpukit.tpu("v6e-8").zones("us-east5-a").name("run")
POD = tpukit.tpu("v6e-16").zones("us-east5-a").name("run")


def actions(screen):
    return [verb for verb in ("Extend", "Stop", "Start", "Delete") if verb in screen.buttons]


@pytest.fixture
def opened(show):
    def opened():
        screen = show()
        screen.click("Open run")
        return screen

    return opened


def test_the_detail_has_endpoints_advice_and_maintenance(opened, cloud):
    tpu = POD.create()
    cloud.symptom("run", "HBM_OUT_OF_MEMORY", worker=2, details="4 GB too many")
    cloud.maintenance("run", start_in=7200, duration=600)
    text = opened().text
    assert "4 hosts" in text
    assert f"3 {tpu.ip_address}:{tpu.port}" in text
    assert "HBM_OUT_OF_MEMORY on worker 2" in text
    assert f"4 GB too many {tpu.refresh().symptoms[0].advice}" in text
    assert f"Maintenance From {tpu.upcoming_maintenance.start_time:%Y-%m-%d %H:%M} UTC" in text


def test_looking_changes_nothing_in_the_cloud(opened, cloud):
    Api(cloud).create("run")
    before = len(cloud.calls)
    opened().widget.refresh()
    assert {call.method for call in list(cloud.calls)[before:]} == {"GET"}


def test_a_race_begun_in_a_cell_shows_zone_by_zone(show, cloud):
    cloud.stockout()
    tpu = SPEC.zones("us-east5-a", "us-east5-b").queued().ttl("1h").create(wait=False)
    screen = show()
    screen.click("Open run in us-east5-b")
    screen.wait_for("us-east5-a ◐ WAITING_FOR_RESOURCES us-east5-b ◐ WAITING_FOR_RESOURCES")
    tpu.delete()


@pytest.mark.parametrize(
    ("spec", "offered", "reason"),
    [
        (SPEC.ttl("1h"), ["Extend", "Stop", "Delete"], ""),
        (SPEC, ["Stop", "Delete"], "no limit"),
        (SPEC.spot(), ["Delete"], "No stop: a spot TPU cannot be started again"),
        (POD, ["Delete"], "No stop: it has several hosts"),
        (SPEC.flex_start().ttl("1h"), ["Delete"], "No extend: its deadline is Google's own"),
    ],
)
def test_an_action_is_offered_only_where_google_allows_it(opened, spec, offered, reason):
    spec.create()
    screen = opened()
    assert actions(screen) == offered
    assert reason in screen.text


def test_a_request_that_is_provisioning_offers_no_delete(opened, cloud):
    cloud.delay(create=3600)
    SPEC.queued().create(wait=False)
    screen = opened()
    screen.wait_for("No delete: Google refuses while a request is PROVISIONING")
    assert actions(screen) == []


def test_extend_stop_and_start(opened, cloud):
    began, tpu = cloud.clock.now(), SPEC.ttl("1h").create()
    deadline, screen = tpu.expires_at, opened()
    screen.set("Add", "4h")
    screen.click("Extend")
    screen.wait_for("Extended run")
    assert tpu.refresh().expires_at == deadline + timedelta(hours=4)
    screen.click("Stop")
    screen.wait_for("Stopped run")
    assert "nothing enforces its ttl" in screen.text
    assert actions(screen) == ["Extend", "Start", "Delete"]
    screen.click("Start")
    screen.wait_for("Started run")
    assert cloud.nodes()[0]["state"] == "READY"
    # The clock runs on while the screen is waited for.
    (spent,) = re.findall(r"\$21\.60 an hour So far \$(\d+\.\d\d)", screen.text)
    assert float(spent) <= 21.6 * (cloud.clock.now() - began) / 3600 + 0.01
    assert "While run in us-east5-a is stopped" in screen.text  # It stays, so it must still hold.


def test_opening_a_row_again_does_not_offer_what_is_under_way(opened, monkeypatch):
    tpu = SPEC.create()
    screen = opened()
    with held(monkeypatch, type(tpu), "stop"):
        screen.click("Stop")
        screen.click("Close")
        screen.click("Open run")
        assert "Stop" not in screen.buttons
    screen.wait_for("Stopped run")


def test_a_namesake_does_not_inherit_the_selection_or_the_typed_name(opened, cloud):
    first = SPEC.create()
    screen = opened()
    screen.click("Delete")
    screen.set("Type its name", "run")
    confirm = screen.control("Confirm delete")
    first.delete()
    SPEC.create()
    screen.widget.refresh()
    confirm.click()
    assert "run ■ DELETED" in screen.text
    assert "Deleting" not in screen.text
    assert "tk-selected" not in screen.control("Open run")._dom_classes
    assert len(cloud.nodes()) == 1


def test_starting_what_is_someone_elses_asks_for_the_name(opened, cloud):
    Api(cloud).create("run", labels=COLLEAGUE)
    tpukit.attach("run").stop()
    screen = opened()
    screen.click("Start")
    assert "Start run in us-east5-a? This is someone else's" in screen.text
    assert cloud.nodes()[0]["state"] == "STOPPED"
    screen.confirm("start", "run")
    screen.wait_for("Started run")


def test_many_failures_all_stay_until_dismissed(opened, cloud):
    SPEC.create()
    screen = opened()
    for number in range(8):
        cloud.fail(403, f"Refusal {number}.", method="POST")
        screen.click("Stop")
        screen.wait_for(f"Refusal {number}.")
        screen.until(lambda: "Stop" in screen.buttons)
    assert "Refusal 0." in screen.text


def test_delete_waits_for_the_name(opened, cloud):
    SPEC.create()
    screen = opened()
    screen.click("Delete")
    assert "someone else" not in screen.text
    screen.set("Type its name", "ru")
    assert "Confirm delete" not in screen.buttons
    screen.control("Confirm delete").click()
    screen.click("Cancel")
    assert "Deleting" not in screen.text
    assert len(cloud.nodes()) == 1
    screen.confirm("delete", "run")
    screen.until(lambda: "Deleted run" in screen.text and not screen.rows)
    assert cloud.nodes() == []
    assert actions(screen) == []


def test_a_typed_name_does_not_carry_over_to_a_namesake_elsewhere(show, cloud):
    Api(cloud).create("run")
    Api(cloud, zone="us-east5-b").create("run")
    screen = show()
    screen.click("Open run in us-east5-a")
    screen.click("Delete")
    screen.set("Type its name", "run")
    confirm = screen.control("Confirm delete")
    screen.click("Open run in us-east5-b")
    confirm.click()
    assert "Delet" not in screen.text
    assert len(cloud.nodes()) == 2


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (COLLEAGUE, "This is someone else's: it belongs to colleague@example.org."),
        ({}, "This may be someone else's: tpukit did not create it."),
    ],
)
def test_stop_and_delete_say_when_it_is_someone_elses(opened, cloud, labels, words):
    Api(cloud).create("run", labels=labels)
    screen = opened()
    for verb in ("Stop", "Delete"):
        screen.click(verb)
        assert f"{verb} run in us-east5-a? {words}" in screen.text
    assert cloud.nodes()[0]["state"] == "READY"
    screen.confirm("delete", "run")
    screen.wait_for("Deleted run")
    assert cloud.nodes() == []


def test_a_failed_action_shows_in_the_widget(opened, cloud, capsys):
    SPEC.create()
    screen = opened()
    capsys.readouterr()
    cloud.fail(403, "Permission 'tpu.nodes.stop' denied on 'run'", method="POST")
    screen.click("Stop")
    screen.wait_for("Could not stop run in us-east5-a PermissionDeniedError")
    assert "tpu.nodes.stop" in screen.text
    assert "Stop" in screen.buttons
    assert capsys.readouterr() == ("", "")


def test_a_card_follows_its_tpu_through_an_outage_to_its_end(show, cloud):
    card = show(SPEC.create().watch())
    cloud.set_state("run", "READY", health="TIMEOUT")
    card.wait_for("It does not answer Google's checks")
    cloud.fail(503, "Unavailable.", times=None)
    card.wait_for("Below is the last good data")
    cloud.heal()
    Api(cloud).ok("DELETE", "nodes/run")
    card.wait_for("run ■ DELETED")
    assert "last good data" not in card.text


@pytest.mark.parametrize("label", ["Stop", "Extend", "Delete", "Probe hosts", "Job log"])
def test_a_late_click_does_nothing_to_the_tpu_that_is_open_by_then(opened, cloud, label):
    SPEC.ttl("1h").create()
    SPEC.ttl("1h").name("other").create()
    screen = opened()
    button, before = screen.control(label), cloud.nodes()
    screen.click("Open other")
    button.click()
    assert f"Nothing was done: you pressed {label} for run in us-east5-a" in screen.text
    assert "…" not in screen.text
    assert "Cancel" not in screen.buttons
    assert cloud.nodes() == before


def test_clicks_that_waited_together_extend_once(opened, monkeypatch):
    tpu = SPEC.ttl("1h").create()
    deadline, screen = tpu.expires_at, opened()
    monkeypatch.setattr("tpukit._widgets.actions._REPEAT_SECONDS", PATIENCE_SECONDS)
    extend = screen.control("Extend")
    extend.click()
    extend.click()
    screen.wait_for("Extended run")
    extend.click()
    screen.until(lambda: "Extending" not in screen.text)
    assert tpu.refresh().expires_at == deadline + timedelta(hours=1)


def test_a_result_shows_under_its_buttons_or_else_above_the_table(opened):
    SPEC.ttl("1h").create()
    SPEC.name("other").create()
    screen = opened()
    screen.click("Extend")
    screen.wait_for("Extended run")
    assert screen.text.index("Runtime") < screen.text.index("Extended run")
    screen.click("Open other")
    assert screen.text.index("Extended run") < screen.text.index("Total of 2")


def test_opening_row_after_row_leaves_no_widgets_behind(opened):
    SPEC.create()
    screen, counts = opened(), []
    for _ in range(8):
        screen.click("Close")
        screen.click("Open run")
        counts.append(len(open_widgets))
    assert counts[-1] == counts[-4]
