"""Many deletes and listings go on at once, in real time, and one that hangs delays no other."""

import _thread
import signal
import threading
import time

import pytest

import tpukit
from tests.relay import relay, session_through
from tests.scenes import A, B, eventually, names, small
from tests.teardown.owners import Owners
from tpukit._cloud import project
from tpukit._cloud.compute import ComputeApi
from tpukit._cloud.tpu import TpuApi
from tpukit._core.attaching import delete_named
from tpukit._core.handle import resource_of
from tpukit._kinds._shared.output_keeper import OutputKeeper
from tpukit._kinds.tpu.ttl_checks import WatchdogEvidence
from tpukit._lifecycle import poller
from tpukit._lifecycle.ledger import Mode
from tpukit._lifecycle.process import Process
from tpukit._lifecycle.sweeper import Sweeper
from tpukit._lifecycle.teardown import tear_down
from tpukit._overlap import deadline

PATIENCE = 60
DOWN_WITH_ENDLESS_COPIES = """
import itertools, signal
from tpukit._cli import main
from tpukit._kinds._shared.output_keeper import OutputKeeper
signal.signal(signal.SIGINT, signal.default_int_handler)
asked = itertools.count()
def is_over():
    if next(asked) == 5:
        print("copying")
    return False
OutputKeeper.last_copy = lambda *_: is_over
sys.argv = ["tpukit", "down", "a", "b", "--yes"]
main()
"""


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


def test_an_api_that_hangs_delays_a_listing_briefly_unless_it_may_have_the_tpu(cloud, monkeypatch):
    small().name("node").create()
    small().name("vm").via("compute").create()
    monkeypatch.setattr(poller, "_HURRIED_SECONDS", 0.3)
    healed = threading.Event()
    with relay(cloud) as proxy, session_through(proxy, cloud) as session:
        proxy.hook = lambda _, path: (
            ("/compute/" in path and healed.wait(PATIENCE) and None) or None
        )
        began = time.monotonic()
        try:
            with pytest.warns(tpukit.TpukitWarning, match="Compute Engine.* did not answer"):
                assert list(session.fleet()["name"]) == ["node"]
            assert session.attach("node").state == "READY"
            assert "did not answer" in str(session.doctor())
            assert time.monotonic() - began < PATIENCE / 2
        finally:
            healed.set()
        proxy.hook = lambda _, path: time.sleep(0.5 * ("/compute/" in path))
        assert session.attach("vm").state == "READY"


def test_doctor_reads_the_roles_while_it_reads_a_watchdog(cloud, monkeypatch):
    small().ttl("1h").create()
    meeting(monkeypatch, [(WatchdogEvidence, "_read"), (project, "roles_of")], 2)
    assert "Nothing enforces" not in str(cloud.session().doctor())


def test_a_batch_shares_a_listing_during_its_last_copies_and_then_reads_again(cloud, monkeypatch):
    resource = [resource_of(small().name(name).create()) for name in "abc"].pop()
    ended, before = set(), len(cloud.calls)

    def last_copy(_, snapshot):
        steps = iter([False, False, False])
        return lambda: next(steps, True) and not ended.add(snapshot.ref.name)

    def delete(api, collection, zone, name, send=TpuApi.delete):
        assert name in ended
        return send(api, collection, zone, name)

    monkeypatch.setattr(OutputKeeper, "last_copy", last_copy)
    monkeypatch.setattr(TpuApi, "delete", delete)
    delete_named(resource.backend, list("abc"), None, "tpu", force=False)
    for name in "abc":
        methods = [c.method for c in cloud.calls[before:] if c.path.endswith(f"/nodes/{name}")]
        # While it is the only one that waits, a read by name is the cheapest.
        assert methods.index("DELETE") in (2, 3)


def test_a_rate_limit_loses_no_delete_of_a_batch(cloud):
    resource = [resource_of(small().name(name).create()) for name in "ab"].pop()
    cloud.fail(429, "Rate limit exceeded", method="DELETE", path="/a$")
    delete_named(resource.backend, ["a", "b"], None, "tpu", force=False)
    assert sorted(c.status for c in cloud.calls if c.method == "DELETE") == [200, 200, 429]
    assert not cloud.nodes()


@pytest.mark.parametrize("wanted", ["a", "ab"])
def test_a_teardown_that_runs_out_of_time_leaves_its_deletes_to_the_guard(cloud, wanted):
    for name in wanted:
        small().name(name).create()
    healed = threading.Event()
    with relay(cloud) as proxy, session_through(proxy, cloud) as session:

        def hang(method, _):
            if method == "DELETE" and not healed.is_set():
                healed.wait(PATIENCE)
                return 503, b"{}"
            return None

        resources = [resource_of(session.attach(name)) for name in wanted]
        context, proxy.hook = resources[0].context, hang
        rows = [context.row_for(each.snapshot) for each in resources]
        try:
            with (
                pytest.raises(tpukit.errors.TeardownError, match="billing"),
                deadline(context.clock, 1),
            ):
                tear_down(context, rows, lambda _: None)
            assert len(cloud.nodes()) == len(wanted)
        finally:
            healed.set()
        eventually(lambda: not (cloud.nodes() or context.ledger.rows()))


@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGKILL])
def test_the_guard_finishes_a_down_that_is_ended_during_a_last_copy(cloud, tmp_path, end):
    for name in "ab":
        small().name(name).create()
    with Owners(cloud, tmp_path / "owner") as owners:
        owner = owners.script(DOWN_WITH_ENDLESS_COPIES)
        assert owner.stdout.readline() == "copying\n"
        owner.send_signal(end)
        # Python drops a Ctrl-C that falls in a finaliser, and says so. A user presses it again.
        eventually(lambda: owner.poll() is not None or "ignored in" in owners.read("stderr.log"))
        owner.send_signal(end)
        owner.wait()
        eventually(lambda: not cloud.nodes())
    assert ("may still be running" in owners.read("stderr.log")) == (end == signal.SIGINT)
