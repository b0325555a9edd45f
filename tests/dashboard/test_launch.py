import pytest

import tpukit
from tests.emulator.wire import Api


@pytest.fixture
def form(show):
    screen = show()
    screen.click("Launch a TPU")
    return screen


def zones(screen):
    return [label.split()[0] for label in screen.boxes if not label.startswith("Wait")]


def only(screen, *wanted):
    for zone in wanted:
        screen.set(zone, True)
    for zone in set(zones(screen)) - set(wanted):
        screen.set(zone, False)


def test_each_choice_narrows_the_next(form):
    form.set("Generation", "v4")
    assert form.options("Size")[0] == "v4-8 (4 chips, 1 host, 2x2x1)"
    assert zones(form) == ["us-central2-b"]
    assert "flex-start" not in form.options("Tier")

    form.set("Generation", "v2")
    assert "us-central1-a" not in zones(form)
    form.set("Size", 32)
    assert zones(form) == ["us-central1-a", "europe-west4-a"]

    form.set("Generation", "v5e")
    form.set("Tier", "flex-start")
    assert zones(form) == ["us-west4-a"]
    assert "14d" not in form.options("Delete after")

    form.set("Tier", "preemptible")
    assert zones(form) == [label.split()[0] for label in form.boxes]


def test_every_generation_and_tier_on_offer_can_be_launched(form, cloud):
    launches = 0
    for generation in form.options("Generation"):
        form.set("Generation", generation)
        for tier in form.options("Tier"):
            form.set("Tier", tier)
            assert "Launch" in form.buttons, form.text
            spec = eval(form.code.removeprefix("tpu = ").replace(".create()", ""))
            assert spec.requests()
            launches += 1
    assert launches > 20


def test_hosts_memory_and_price_follow_the_form(form):
    only(form, "us-east5-a")
    assert "Hosts 1 8 chips Memory 256 GiB" in form.text
    form.set("Size", 16)
    form.set("Delete after", "8h")
    assert "Hosts 4 16 chips Memory 512 GiB" in form.text
    assert "Per hour $43.20" in form.text
    assert "For 8h $345.60" in form.text
    form.set("europe-west4-a", True)
    assert "Per hour $43.20\N{EN DASH}$47.52" in form.text


def test_the_profile_limits_what_is_offered(show):
    tpukit.configure(zones=["us-east5-*"], tiers=["spot"], max_per_hour=12, ttl="90m")
    form = show()
    form.click("Launch a TPU")
    assert form.options("Generation") == ["v5p", "v6e"]
    assert [label.split()[0] for label in form.options("Size")] == ["v6e-1", "v6e-4", "v6e-8"]
    assert form.options("Tier") == ["spot"]
    assert zones(form) == ["us-east5-a", "us-east5-b"]
    assert form.control("Delete after").value == "1h30m"
    assert "no limit" not in form.options("Delete after")


def test_the_python_shown_makes_the_same_tpu(form, cloud):
    form.set("Tier", "spot")
    only(form, "us-east5-b", "us-east5-a")
    form.set("Name", "sweep")
    code = form.code
    assert '.zones("us-east5-b", "us-east5-a")\n    .spot()\n    .ttl("4h")' in code
    form.click("Launch")
    form.wait_for("sweep in us-east5-b is ready")

    names = {"tpukit": tpukit}
    exec(code, names)
    (launched,) = form.widget.launched
    assert names["tpu"].labels == launched.labels
    assert launched.scheduling.spot
    assert launched.expires_at is not None
    assert len(cloud.nodes()) == 1


def test_a_named_reservation_reaches_the_request(form, cloud):
    form.set("Tier", "reserved")
    form.set("Reservation", "block-7")
    form.click("Launch")
    form.until(cloud.queued_resources)
    assert cloud.queued_resources()[0]["reservationName"].endswith("/block-7")


def test_bad_input_is_explained_and_cannot_be_launched(form, cloud):
    form.set("Name", 'Bad"); name')
    assert "is not a valid name" in form.text
    assert "Launch" not in form.buttons
    form.control("Launch").click()
    form.set("Name", "")
    only(form)
    assert "Tick at least one zone" in form.text
    assert "Launch" not in form.buttons
    assert cloud.history() == []


def test_launching_returns_at_once_and_a_double_click_launches_once(form, cloud):
    cloud.delay(create=3600)
    button = form.control("Launch")
    button.click()
    button.click()
    form.wait_for("tpukit.dashboard().launched[0]")
    (tpu,) = tpukit.dashboard().launched
    assert tpu.state == "CREATING"
    cloud.clock.advance(3600)
    form.wait_for("is ready")
    assert tpu.state == "READY"
    assert len(cloud.history()) == 1


def test_a_race_shows_zone_by_zone_and_leaves_one_request(form, cloud):
    cloud.stockout()
    only(form, "us-east5-a", "us-east5-b")
    form.set("Wait in", True)
    form.click("Launch")
    form.wait_for("us-east5-a ◐ WAITING_FOR_RESOURCES us-east5-b ◐ WAITING_FOR_RESOURCES")
    cloud.restock("us-east5-b")
    form.wait_for("us-east5-a ■ WITHDRAWN us-east5-b ● READY")
    form.until(lambda: len(cloud.queued_resources()) == 1)


def test_deleting_a_race_withdraws_every_zone(form, cloud):
    cloud.stockout()
    only(form, "us-east5-a", "us-east5-b")
    form.set("Wait in", True)
    form.set("Name", "race")
    form.click("Launch")
    form.wait_for("Zone by zone")
    form.confirm("delete", "race")
    form.until(lambda: "Deleted race" in form.text and "Launching" not in form.text)
    assert cloud.queued_resources() == []


def test_a_late_failure_shows_in_the_widget_and_leaves_nothing(form, cloud, capsys):
    cloud.delay(create=20)
    cloud.stockout()
    form.click("Launch")
    form.wait_for("Could not launch v6e-8 on-demand CapacityError")
    assert cloud.nodes() == []
    assert capsys.readouterr() == ("", "")
    form.click("Dismiss")
    assert "Could not launch" not in form.text


def test_a_name_that_someone_else_has_is_refused(form, cloud):
    Api(cloud).create("taken")
    only(form, "us-east5-a")
    form.set("Name", "taken")
    form.click("Launch")
    form.wait_for("taken in us-east5-a exists and was not created by tpukit")
    assert len(cloud.nodes()) == 1


def test_a_warning_shows_in_the_widget(form, cloud, capsys):
    only(form, "us-east5-a", "us-east5-b")
    form.set("Wait in", True)
    form.set("Delete after", "")
    form.click("Launch")
    form.wait_for("is ready")
    assert "This races several zones with no ttl" in form.text
    assert capsys.readouterr() == ("", "")
