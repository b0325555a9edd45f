"""Many deletes and listings go on at once, in real time, and one that hangs delays no other."""

import _thread
import threading

import pytest

import tpukit
from tests.scenes import A, B, eventually, names, small
from tpukit._cloud.compute import ComputeApi
from tpukit._cloud.tpu import TpuApi
from tpukit._core.attaching import delete_named
from tpukit._core.handle import resource_of
from tpukit._lifecycle.ledger import Mode
from tpukit._lifecycle.process import Process
from tpukit._lifecycle.sweeper import Sweeper

PATIENCE = 60


def meeting(monkeypatch, calls, count):
    """Each of those calls waits until `count` are under way, so one at a time would fail."""
    barrier = threading.Barrier(count, timeout=PATIENCE)

    def waiting(call):
        def meet(*arguments, **options):
            barrier.wait()
            return call(*arguments, **options)

        return meet

    for api, method in calls:
        monkeypatch.setattr(api, method, waiting(getattr(api, method)))


def test_a_fleet_is_listed_in_all_apis_at_once(cloud, monkeypatch):
    small().name("one").create()
    meeting(monkeypatch, [(TpuApi, "list"), (ComputeApi, "list")], 6)
    assert list(tpukit.fleet()["name"]) == ["one"]


@pytest.mark.parametrize("way", ["names", "names in a zone", "manifests", "guard"])
def test_deletes_are_sent_together(cloud, monkeypatch, way):
    specs = [small().name(name) for name in "abc"]
    small().name("other").create()
    resource = [resource_of(spec.create()) for spec in specs].pop()
    meeting(monkeypatch, [(TpuApi, "delete")], 3)
    if way == "manifests":
        tpukit.manifests.delete(specs)
    elif way == "guard":
        ledger = resource.context.ledger
        ledger.update_all([r for r in ledger.rows() if r.name != "other"], mode=Mode.DOOMED)
        sweeper = Sweeper(resource.context, str(Process.current()))
        eventually(lambda: not sweeper.read() or sweeper.sweep(owner_is_dead=False))
    else:
        zone = None if way == "names" else A
        delete_named(resource.backend, list("abc"), zone, "tpu", force=False)
    assert names(cloud.nodes()) == ["other"]
    assert [row.name for row in resource.context.ledger.rows()] == ["other"]


def test_a_delete_that_hangs_delays_no_other(cloud, monkeypatch):
    small(A).name("stuck").create()
    resource, send = resource_of(small(B).name("free").create()), TpuApi.delete

    def delete(api, collection, zone, name):
        if zone == A:  # It goes on only when the other has been confirmed.
            eventually(lambda: len(resource.context.ledger.rows()) == 1, seconds=PATIENCE)
        return send(api, collection, zone, name)

    monkeypatch.setattr(TpuApi, "delete", delete)
    delete_named(resource.backend, ["stuck", "free"], None, "tpu", force=False)
    assert not cloud.nodes()


def test_deletes_go_on_when_python_starts_no_more_threads(cloud, monkeypatch):
    resource = [resource_of(small().name(name).create()) for name in "ab"].pop()
    start = threading.Thread.start

    def refuse(thread):
        if thread.name == "tpukit-call":
            raise RuntimeError("can't create new thread at interpreter shutdown")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", refuse)
    delete_named(resource.backend, ["a", "b"], None, "tpu", force=False)
    assert not cloud.nodes()


def test_a_delete_that_ctrl_c_left_behind_spares_a_newer_tpu_of_its_name(cloud, monkeypatch):
    resource = [resource_of(small().name(name).create()) for name in ("other", "run")].pop()
    send, held, released = TpuApi.delete, [], threading.Event()

    def delete(api, collection, zone, name):
        if name == "run" and not held:
            held.append(threading.current_thread())
            _thread.interrupt_main()
            released.wait(2 * PATIENCE)
        return send(api, collection, zone, name)

    monkeypatch.setattr(TpuApi, "delete", delete)
    with pytest.raises(KeyboardInterrupt):
        delete_named(resource.backend, ["other", "run"], None, "tpu", force=False)
    eventually(lambda: not (cloud.nodes() or resource.context.ledger.rows()))
    newer = small().name("run").create()
    released.set()
    held[0].join(PATIENCE)
    assert newer.refresh().state == "READY"
