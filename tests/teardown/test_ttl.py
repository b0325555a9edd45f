"""The hosts of the emulator run the very script that a TPU would."""

import os
import time

import pytest

import tpukit
from tests.scenes import api, eventually, everything, small
from tpukit import ConflictError, TpukitWarning


def deleted_at(cloud):
    eventually(lambda: not everything(cloud))
    return min(node.deleted for node in cloud.history())


@pytest.mark.parametrize("spec", [tpukit.tpu("v6e-16"), small().slices(2)], ids=["node", "request"])
def test_worker_0_deletes_its_tpu_at_the_deadline(cloud, spec):
    deadline = spec.ttl("3s").create().expires_at.timestamp()
    assert deleted_at(cloud) >= deadline - 1
    deletes = [call for call in cloud.calls if call.method == "DELETE" and call.status == 200]
    assert len(deletes) == 1


def test_the_ttl_holds_with_no_client_and_time_in_the_queue_does_not_count(cloud):
    cloud.stockout(duration=2)
    small().queued().ttl("1s").create(wait=False)
    eventually(cloud.history)
    assert deleted_at(cloud) >= cloud.history()[0].ready + 1


def test_it_survives_a_reboot_beside_a_users_script_that_never_ends(cloud):
    script = "#!/bin/sh\necho '$HOME `x` EOF' >> boots\nsleep 600"
    tpu = small().ttl("1h").startup_script(script).create()
    boots = cloud.host_folder(tpu.name) / "boots"
    eventually(lambda: boots.exists() and boots.read_text())
    cloud.reboot(tpu.name)
    eventually(lambda: boots.read_text() == "$HOME `x` EOF\n" * 2)
    labels = {**tpu.labels, "tpukit-expires": str(int(time.time()))}
    api(cloud, "PATCH", f"nodes/{tpu.name}?updateMask=labels", {"labels": labels})
    if cloud.nodes():
        cloud.reboot(tpu.name)
    assert deleted_at(cloud)


def test_extending_moves_the_deadline_that_the_host_keeps(cloud):
    tpu = small().ttl("6s").create()
    first = tpu.expires_at.timestamp()
    assert tpu.extend("3s").expires_at.timestamp() == first + 3
    assert deleted_at(cloud) >= first + 3


def test_extend_explains_why_it_cannot(sim):
    with pytest.raises(ConflictError, match="has no ttl"):
        small().create().extend("1h")
    sim.stockout()
    with pytest.raises(ConflictError, match="has not begun"):
        small().queued().ttl("1h").create(wait=False).extend("1h")


def test_a_stopped_tpu_warns_that_nothing_enforces_its_ttl(sim):
    tpu = small().ttl("1h").create()
    assert tpu.protection == "worker-0"
    with pytest.warns(TpukitWarning, match="nothing enforces its ttl"):
        tpu.stop()
    assert tpu.protection is None
    sim.clock.advance(7200)
    with pytest.raises(ConflictError, match="extend"):
        tpu.start()
    assert tpu.extend("1h").start().protection == "worker-0"


def watchdog_log(cloud, name):
    log = cloud.host_folder(name) / "tpukit-ttl.log"
    return log.read_text() if log.exists() else ""


def test_the_watchdog_leaves_alone_a_tpu_that_carries_another_id(cloud):
    tpu = small().ttl("1h").create()
    labels = {"tpukit-id": "other", "tpukit-expires": "1"}
    api(cloud, "PATCH", f"nodes/{tpu.name}?updateMask=labels", {"labels": labels})
    cloud.reboot(tpu.name)
    eventually(lambda: "left alone" in watchdog_log(cloud, tpu.name))
    assert cloud.nodes()


def test_the_watchdog_tries_again_after_a_fault(cloud):
    cloud.fail(503, method="DELETE")
    small().ttl("1s").create()
    assert deleted_at(cloud)
    assert [call.status for call in cloud.calls if call.method == "DELETE"] == [503, 200]


def test_with_no_client_the_host_counts_from_its_first_boot_and_publishes_the_deadline(cloud):
    cloud.delay(create=1)
    name = small().ttl("1h").create(wait=False).name
    eventually(lambda: cloud.history()[0].ready)
    (mark,) = eventually(lambda: list(cloud.host_folder(name).glob(".tpukit-ready-*")))
    first_boot = int(time.time()) - 600
    os.utime(mark, (first_boot, first_boot))
    cloud.reboot(name)
    expires = eventually(lambda: cloud.nodes()[0]["labels"].get("tpukit-expires"))
    assert int(expires) == first_boot + 3600


def test_scopes_that_forbid_the_delete_are_warned_of(sim):
    spec = small().ttl("1h").service_account("a@example.org", ["devstorage.read_only"])
    with pytest.warns(TpukitWarning, match="cloud-platform"):
        assert spec.create().protection == "guard"
