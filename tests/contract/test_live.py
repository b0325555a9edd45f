"""The check for real accounts, pointed at the emulator."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.contract import live_checks
from tests.contract.live import main
from tests.contract.live_report import Redactor
from tests.outside import ROOT
from tests.scenes import A, eventually, everything, foreign_node, names, small
from tpukit._cloud import storage
from tpukit._model.buckets import StoragePath

BUCKET = "lovelace-lab"
OURS = ("PROJECT", "ZONE", "TYPE", "VIA", "CONFIRM", "BUCKET", "IAP", "TTL", "JAX", "REPORT")


@pytest.fixture
def live(cloud, tmp_path):
    """Starts the check. `finish` gives its exit code, its output and its report."""
    started, output, report = [], tmp_path / "output", tmp_path / "report"

    def start(*arguments, **variables):
        inherited = {key: value for key, value in os.environ.items() if key not in OURS}
        with output.open("w") as file:
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.contract.live", *arguments],
                cwd=ROOT,
                env=inherited | cloud.environment() | {"REPORT": str(report)} | variables,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        started.append(process)
        process.said = output.read_text
        process.finish = lambda: (
            process.wait(),
            output.read_text(),
            report.read_text() if report.exists() else None,
        )
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def agreed(cloud):
    """The variables of a user who has a bucket, with one file of their own in it."""
    cloud.add_bucket(BUCKET, "us-east5")
    storage.write(cloud.session()._backend.connection, StoragePath(BUCKET, "thesis/own"), b"")
    return {"PROJECT": cloud.project, "ZONE": A, "CONFIRM": "yes", "BUCKET": f"{BUCKET}/thesis"}


def stored(cloud):
    found = storage.objects(cloud.session()._backend.connection, StoragePath(BUCKET, ""))
    return [each.url.path for each in found]


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"ZONE": A, "CONFIRM": "yes"}, "off unless you name where"),
        ({"PROJECT": "my-project", "ZONE": "us-*", "CONFIRM": "yes"}, "not a pattern"),
        ({"PROJECT": "my-project", "ZONE": A, "TYPE": "tpu7x-8", "CONFIRM": "yes"}, "tpu7x"),
        ({"PROJECT": "my-project", "ZONE": A, "BUCKET": "A B", "CONFIRM": "yes"}, "not a Cloud"),
    ],
)
def test_it_sends_nothing_without_good_settings(sim, monkeypatch, variables, said):
    for name in OURS:
        monkeypatch.setenv(name, variables.get(name, ""))
    monkeypatch.setattr(pytest, "main", None)  # A setting that slips through must start no test.
    with pytest.raises(SystemExit, match=said):
        main([])
    assert sim.calls == []


def test_it_sends_nothing_without_a_yes(cloud, live):
    code, output, report = live(PROJECT="my-project", ZONE=A).finish()
    assert (bool(code), "Likely $" in output, report, cloud.calls) == (True, True, None, [])


def test_the_check_of_metrics_fails_if_no_figure_comes(cloud, monkeypatch):
    monkeypatch.setattr(live_checks, "METRICS_SECONDS", 0)
    check = live_checks.test_metrics_show_a_program_that_holds_the_chips
    with pytest.raises(AssertionError, match="No figures came"):
        check(list, small().spot().ttl("20m"), "v6e-4", None)


def test_it_passes_on_the_smallest_spot_tpu_and_leaves_only_what_was_there(cloud, live, agreed):
    foreign_node(cloud, "bystander")
    process = live(**agreed, IAP="yes", TTL="2s", JAX="none")
    # An emulated host has no chips for JAX to hold.
    eventually(lambda: "test_metrics" in process.said() or process.poll(), seconds=280)
    (node,) = eventually(lambda: [e for e in cloud.nodes()[1:] if e["state"] == "READY"])
    cloud.chips(*names([node]), duty_cycle=50, hbm_used=2**30)
    code, output, report = process.finish()
    assert code == 0, output
    assert output.index("Likely $") < output.index("PASSED")
    made = cloud.history()[1:]
    assert f"{len(made)} spot TPUs" in output
    assert {(e.chips, e.labels["tpukit-ttl"]) for e in made} == {(1, "1200"), (1, "2")}
    assert (names(everything(cloud)), stored(cloud)) == (["bystander"], ["thesis/own"])
    passed = re.findall(r"(?m)^passed .*", report)
    assert len(passed) == len(made)
    for word in ("workdir", "metrics", "ttl_expires", "bucket", "iap"):
        assert any(word in each for each in passed)
    assert cloud.tunnels()


def test_it_leaves_nothing_when_it_is_told_to_end(cloud, live, agreed):
    process = live("-k", "bucket", **agreed)
    eventually(lambda: any("/upload/" in each.path for each in cloud.calls[1:]))
    process.send_signal(signal.SIGTERM)
    code, output, report = process.finish()
    assert (bool(code), everything(cloud), stored(cloud)) == (True, [], ["thesis/own"]), output
    assert re.search(r"(?s)interrupted .*bucket.*Nothing is left", report)


def test_the_report_of_a_failure_names_nobody(cloud, live, agreed):
    private = {
        "Bearer {}": cloud.token,
        "for {}.": cloud.project,
        "consumer {}": "738291046512",
        "{} lacks": "ada.byron@analytical.example",
        "user%3A{}": "charles%40engine.example",
        "the bucket {} has": BUCKET,
        "in {}/data": "thesis",
        "login {}": "countess",
        "file {}/.ssh/id": str(Path.home()),
        "at {}:22": "34.162.7.201",
        "token {}": "ya29.a0AfB_byC1dE2fG3hI4jK5lM6",
    }
    said = " ".join(form.format(value) for form, value in private.items())
    cloud.fail(400, f"Refused. {said}", method="POST", path="/nodes$", times=None)
    cloud.fail(403, f"No listing. {said}", method="GET", path=f"/b/{BUCKET}/o$", times=None)
    code, output, report = live("-k", "bucket", "-l", **agreed, LOGNAME="countess").finish()
    assert code == 1
    assert all(each in output for each in list(private.values())[1:-1])
    hidden = [*private.values(), "byron", "analytical", "charles", "engine.example", str(ROOT)]
    hidden += ["startup-script"]  # It is in a local variable, which -l would show.
    assert [each for each in hidden if each in report] == []
    for kept in ("failed", "Refused.", "live_checks.py", A, "v6e-1", "SOMETHING MAY BE LEFT"):
        assert kept in report
    assert f"gcloud storage rm --recursive gs://{BUCKET}/thesis/tpukit-contract-" in output


@pytest.mark.parametrize(
    ("text", "private"),
    [
        ("projects/shared-host/global/networks/a", "shared-host"),
        ("The project 'billing' is off; see ?project=billing", "billing"),
        ("not used in project other-77 before", "other-77"),
        ("service-738291046512@cloud-tpu.iam.gserviceaccount.com", "738291046512"),
        ("login sa_112233445566778899001", "112233445566778899001"),
        ("ext_ada_example_org, label ada__example_org, 'a\\nada'", "ada"),
        ("<ada at 0x1>", "ada"),
        ("assert 'my-secr...-project' == 1", "secr"),
        ("gs://elsewhere/a and /storage/v1/b/elsewhere/o", "elsewhere"),
        ("/home/grace/x, /Users/grace and C:\\Users\\grace\\x", "grace"),
        ("[2600:1900:4000:1::7]:22 and 2600:1900::7: refused", "2600"),
        ("grace:ssh-ed25519 AAAAC3Nz/aC1l+ZDI1 grace", "C3Nz"),
        ("grace:ssh-ed25519 AAAAC3Nz/aC1l+ZDI1 grace", "grace"),
        ("-----BEGIN PRIVATE KEY-----\\nMIIE/vQ\\n-----END PRIVATE KEY-----", "MIIE"),
        ('{"refresh_token": "1//0gAbc", "client_secret": "0gAbc"}', "0gAbc"),
    ],
)
def test_names_of_other_projects_and_other_spellings_are_hidden_too(text, private):
    redactor = Redactor()
    redactor.hide("<account>", "ada")
    assert private not in redactor(text)
