"""The views of reservations, instances and node pools."""

import subprocess
import sys

import pytest

import tpukit
from tests import outside

ZONE = "us-east5-a"
MACHINE = "n2-standard-8"


def test_reservations_show_used_against_reserved_capacity(show, cloud):
    block = tpukit.reservation(MACHINE, 4).zones(ZONE).name("block").specific_only().create()
    cloud.add_tpu_reservation("chips", ZONE, "v6e-64", api="compute")
    screen = show()
    screen.click("Reservations")
    screen.until(lambda: screen.names == ["block", "chips"])
    assert [row[4] for row in screen.rows] == ["0 of 4 VMs", "0 of 64 chips"]

    tpukit.instance(MACHINE).reserved(block).create()
    screen.wait_for("VMs in use 1 of 4 reserved 3 idle")
    assert screen.rows[0][4:6] == ["1 of 4 VMs", "name only"]
    assert "width:25%" in screen.html

    screen.click("Open chips")
    assert "Delete" not in screen.buttons
    assert "is a commitment to pay" in screen.text


def test_the_form_creates_the_reservation_that_its_python_describes(show, cloud):
    screen = show()
    screen.click("Reservations")
    screen.click("Reserve VMs")
    assert "Choose a zone" in screen.text
    screen.set("Zone", ZONE)
    screen.set("VMs", 3)
    screen.set("Only for", True)
    screen.set("Name", "block")
    assert "3 VMs of type n2-standard-8" in screen.text
    code = screen.code
    screen.click("Reserve")
    screen.wait_for("block in us-east5-a is ready")

    names = {"tpukit": tpukit}
    exec(code, names)
    (block,) = screen.widget.launched
    assert names["reservation"].self_link == block.self_link
    assert (block.count, block.specific_only, block.protection) == (3, True, "google")
    screen.confirm("delete", "block")
    screen.wait_for("Deleted block")
    assert not cloud.resources()


def test_the_form_never_books_tpu_capacity(show, cloud):
    screen = show()
    screen.click("Reservations")
    screen.click("Reserve VMs")
    screen.set("Zone", ZONE)
    screen.set("Delete after", "")
    screen.set("Machine type", "v6e-16")
    assert "book(confirm=NAME)" in screen.text
    assert "Reserve" not in screen.buttons


def test_an_instance_stops_and_starts_and_its_protection_is_respected(show, cloud):
    block = tpukit.reservation(MACHINE).zones(ZONE).name("block").specific_only().create()
    vm = tpukit.instance(MACHINE).name("driver").reserved(block).deletion_protection().create()
    screen = show()
    screen.click("Instances")
    screen.until(lambda: screen.names == ["driver"])
    assert screen.rows[0][3:6] == ["● RUNNING", f"{vm.ip_address} {vm.external_ip}", "block"]
    screen.click("Open driver")
    assert "Delete" not in screen.buttons
    assert "has deletion protection" in screen.text
    assert "tpukit.attach('driver', 'us-east5-a', kind='instance')" in screen.text
    screen.click("Stop")
    screen.wait_for("Stopped driver")
    screen.click("Start")
    screen.wait_for("Started driver")
    assert vm.refresh().state == "RUNNING"


def test_a_node_pool_shows_its_scaling_and_can_be_extended_and_deleted(show, cloud):
    cloud.add_cluster("lab", ZONE)
    pool = tpukit.node_pool("lab").name("cpus").machine_type(MACHINE).autoscale(0, 3).ttl("1h")
    with pytest.warns(tpukit.TpukitWarning, match="no deadline"):
        handle = pool.create()
    screen = show()
    screen.click("Node pools")
    screen.until(lambda: screen.rows)
    assert screen.rows[0][:4] == ["cpus on lab", "n2-standard-8 on-demand", ZONE, "● RUNNING"]
    assert screen.rows[0][4].startswith("0 to 3 nodes a zone")
    screen.click("Open lab/cpus")
    assert "enforced only by reap" in screen.text
    screen.click("Extend")
    screen.wait_for("Extended lab/cpus")
    screen.confirm("delete", handle.name)
    screen.until(lambda: "Deleted lab/cpus" in screen.text and not screen.rows)
    assert handle.refresh().state == "DELETED"
    for value in (pool, handle):
        assert MACHINE in value._repr_html_()


def test_only_the_kind_on_view_is_polled(show, cloud):
    screen = show()
    screen.click("Node pools")
    screen.wait_for("Node pools: none in this project")
    before = len(cloud.calls)
    screen.widget.refresh()
    assert {call.path.rpartition("/")[2] for call in list(cloud.calls)[before:]} == {"clusters"}


def test_the_first_rows_do_not_wait_for_the_compute_client():
    program = """
import sys, tpukit
from tests.dashboard.screen import Screen
with tpukit.emulator.Emulator(startup_scripts=False) as cloud:
    tpukit.tpu("v6e-8").name("run").create()
    screen = Screen(tpukit.dashboard(), cloud)
    screen.until(lambda: screen.rows)
    print(screen.names, "google.cloud.compute_v1" in sys.modules)
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=outside.ROOT
    )
    assert result.stdout == "['run'] False\n", result.stderr
