"""What the README and the docs promise."""

import json
import re
import subprocess
import sys

import psutil
import pytest

import tpukit
from tests.core.pages import PAGES, sections_of, text_of
from tests.outside import ROOT
from tests.scenes import eventually

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def broken_links(path, text):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", text):
        name, _, anchor = target.partition("#")
        file = path.parent / name if name else path
        if not file.exists() or (anchor and anchor not in anchors(file)):
            yield target


def anchors(path):
    headings = sections_of(path.read_text("utf-8"))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    assert list(broken_links(PAGES[page], text_of(page))) == []


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebooks_links_lead_somewhere(notebook):
    cells = json.loads(notebook.read_text("utf-8"))["cells"]
    prose = [line for cell in cells if cell["cell_type"] == "markdown" for line in cell["source"]]
    assert list(broken_links(notebook, "".join(prose))) == []


def test_the_readme_links_every_page_and_notebook():
    paths = [path.relative_to(ROOT).as_posix() for path in (*PAGES.values(), *NOTEBOOKS)]
    paths = [path for path in paths if not path.startswith("docs/api/")]  # api.md links those.
    assert [path for path in paths if f"]({path})" not in text_of("README")] == ["README.md"]


def test_the_public_names_are_these():
    errors = (
        "ApiDisabled Authentication Capacity Cloud Conflict InvalidSpec Ledger Manifest NotFound "
        "PermissionDenied Preempted Quota Remote Teardown Tpukit WaitTimeout ZoneUnavailable"
    )
    functions = [
        "accelerators",
        "attach",
        "dashboard",
        "doctor",
        "fleet",
        "history",
        "instance",
        "manifests",
        "node_pool",
        "reap",
        "reservation",
        "reservations",
        "supervise",
        "launch",
        "runs",
        "zones",
        "executor",
        "sweep",
        "tpu",
    ]
    classes = (
        "Card ChipHolder Condition Dashboard Estimate Event Finding Findings Forward Handle "
        "Instance InstanceSpec Job JobResult Maintenance Manifests NetworkEndpoint NodePool "
        "NodePoolSpec PerHost Plan Probe Reservation ReservationSpec Result Results RunResult "
        "Run Scheduling Session Spec Step Symptom Tpu TpuSpec Transfer WaitingSupervisor Workers"
    )
    others = [*classes.split(), "TpukitWarning", "configure", "emulator"]
    assert sorted(tpukit.__all__) == sorted(
        [*(f"{e}Error" for e in errors.split()), *functions, *others]
    )
    assert all(getattr(tpukit, name) for name in tpukit.__all__)
    assert [name for name in functions if not hasattr(tpukit.Session, name)] == []


def test_users_get_the_emulator_as_a_fixture_that_reaches_their_scripts_and_leaves_no_guard(
    tmp_path,
):
    (tmp_path / "test_launch.py").write_text(
        """
import subprocess, sys

def test_launch(tpu_emulator):
    subprocess.run([sys.executable, "-c", "import tpukit; tpukit.tpu('v4-8').create()"], check=True)
    assert len(tpu_emulator.nodes()) == 1

def test_crash(tpu_emulator):
    crash = "import os, tpukit\\nwith tpukit.tpu('v4-8').ttl('1h'): os._exit(1)"
    tpu_emulator.fail(503, method="DELETE", times=1000)
    subprocess.run([sys.executable, "-c", crash])
    print((tpu_emulator.folder / "home" / "guard.log").read_text())
"""
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-qs"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "2 passed" in done.stdout, done.stdout
    guard = int(re.search(r"guard (\d+): On duty", done.stdout)[1])
    eventually(
        lambda: not any(p.pid == guard and p.status() != "zombie" for p in psutil.process_iter()),
        seconds=20,
    )
