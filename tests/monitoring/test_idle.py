"""The idle timeout as a setting, and what tpukit says when the hosts cannot enforce it."""

import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from typer.testing import CliRunner

import tpukit
from tests.scenes import api, eventually, small
from tpukit import ConflictError, InvalidSpecError, NotFoundError, TpukitWarning
from tpukit._cli import app
from tpukit._hosts.remote import activity
from tpukit._kinds.tpu import ttl_watchdog
from tpukit._kinds.tpu.idle_watchdog import IdleWatchdog

LABEL = "tpukit-idle-timeout"


def test_it_comes_from_the_spec_its_first_choice_the_profile_or_the_command_line(sim):
    sim.stockout(accelerator_type="v6e-8")
    first = tpukit.tpu("v6e-8").zones("us-east5-a").idle_timeout("30m")
    assert "30m" in first._repr_html_()
    assert first.or_else(small()).create().labels[LABEL] == "1800"
    arguments = ["up", "v6e-4", "--name", "cli", "--idle-timeout", "10m"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert tpukit.attach("cli").labels[LABEL] == "600"
    tpukit.configure(idle_timeout="1h")
    assert small().create().labels[LABEL] == "3600"
    (request,) = tpukit.instance("n2-standard-8").zones("us-east5-a").requests()
    assert LABEL not in request["body"]["labels"]


def test_what_cannot_work_is_refused_before_any_create(sim):
    with pytest.raises(InvalidSpecError, match="idle_timeout must be a positive duration"):
        small().idle_timeout("soon")
    spec = small().idle_timeout("1h").service_account("a@example.org", ["devstorage.read_only"])
    with pytest.raises(InvalidSpecError, match="cloud-platform scope"):
        spec.create()
    with pytest.raises(InvalidSpecError, match="256 KB, once the watchdog"):
        small().idle_timeout("1h").startup_script("#" * 250_000).create()
    assert sim.nodes() == []
    small().idle_timeout("1h").startup_script("#" * 190 * 1024).create().delete()
    small().name("plain").create()
    with pytest.raises(ConflictError, match="idle_timeout was not set"):
        small().name("plain").idle_timeout("1h").create()


def test_a_manifest_keeps_it_and_not_its_watchdog(sim, tmp_path):
    spec = small().name("kept").idle_timeout("45m").startup_script("echo up")
    for source in (spec, spec.create(), tpukit.attach("kept")):
        (tmp_path / "tpu.yaml").write_text(text := source.to_manifest())
        assert "watchdog" not in text
        (loaded,) = tpukit.manifests.load(tmp_path / "tpu.yaml")
        assert loaded.requests()[0]["body"]["labels"][LABEL] == "2700"


def test_an_account_that_may_not_delete_is_warned_of_everywhere(sim):
    sim.iam_policy({})
    spec = small().idle_timeout("30m")
    assert [each.status for each in spec.check() if each.check == "idle timeout"] == ["warning"]
    with pytest.warns(TpukitWarning, match="may not delete itself when it is idle.*tpu.admin"):
        tpu = spec.create()
    assert "30m, not enforced" in tpu._repr_html_()
    assert f"Nothing enforces the idle timeout of {tpu.name}" in repr(tpukit.doctor())


def test_hosts_that_never_report_are_not_idle_and_the_doctor_says_so(sim):
    tpu = small().idle_timeout("30m").create()
    assert (tpu.idle_since, tpu.protection) == (None, None)
    assert "idle timeout" not in repr(tpukit.doctor())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sim.clock.advance(900)
        assert "worker 0 is silent" in " ".join(repr(tpukit.doctor()).split())
        tpu.delete()


def test_a_delete_by_someone_else_is_not_taken_for_idleness(sim):
    tpu = small().idle_timeout("30m").create()
    api(sim, "DELETE", f"nodes/{tpu.name}")
    eventually(lambda: tpu.refresh().state == "DELETED", sim)
    with pytest.raises(NotFoundError, match="it was deleted, or its ttl or its idle_timeout"):
        tpu.run("true")
    assert list(tpukit.history().outcome) == ["deleted elsewhere"]


@pytest.mark.skipif(sys.platform != "linux", reason="Hosts judge their use by /proc.")
def test_the_network_is_use_in_both_directions_unless_it_is_the_watchdogs_own(
    tmp_path, monkeypatch
):
    """No test host has a network of its own, so the test writes the kernel's counts."""
    monkeypatch.setattr(activity, "_NETWORK_COUNTS", counts := tmp_path / "dev")
    monkeypatch.setattr(activity.Activity, "processes", lambda self: ([], []))
    monkeypatch.setattr(activity.chips, "read_chips", lambda: (activity.chips.NO_LISTENER, []))
    monkeypatch.setattr(ttl_watchdog.Watchdog, "api", lambda *arguments: None)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    watchdog = IdleWatchdog("id", "url", None, timeout=60, hosts=64, slices=1, keeps_ttl=False)
    head = "".join(Path("/proc/net/dev").read_text().splitlines(keepends=True)[:2])

    def use(received, sent, loopback=0):
        rows = {"lo": (loopback, loopback), "ens8": (received, sent)}
        lines = [f"{k:>6}:{a << 20}{' 0' * 7} {b << 20}{' 0' * 7}\n" for k, (a, b) in rows.items()]
        counts.write_text(head + "".join(lines))
        watchdog.activity.look()
        return watchdog.activity.use

    assert use(0, 0) == "it has only just started"
    assert use(50, 0) == "data is downloaded"
    assert use(50, 50) == "data is uploaded"
    assert use(50, 50, loopback=50) is None
    watchdog.api("GET", "a listing of 64 VMs, each with its startup script")
    assert use(53, 50) is None
    assert use(99, 50) == "data is downloaded"


@pytest.mark.skipif(sys.platform != "linux", reason="Hosts judge their use by /proc.")
@pytest.mark.parametrize("is_poll", [True, False])
def test_a_poll_is_known_behind_a_program_that_has_yet_to_start_its_shell(is_poll):
    judge = f"from {activity.__name__} import Activity\n"
    judge += "print(*(each.pid for each in Activity().processes()[0]))"
    starter = "import sys; print(flush=True); sys.stdin.read()" + " " * 300
    command = f"export {activity.POLLING}; true" if is_poll else "true"
    words = [sys.executable, "-c", starter, "bash", "-c", command]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        used = subprocess.check_output([sys.executable, "-c", judge], text=True).split()
    assert (str(process.pid) in used) != is_poll
