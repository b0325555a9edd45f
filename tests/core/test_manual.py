"""What the README and the docs promise."""

import re
import subprocess
import sys

import pytest

import tpukit
from tests.outside import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WHOLE_EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
    if code.startswith("import tpukit\n")
]


@pytest.mark.parametrize("code", WHOLE_EXAMPLES)
def test_an_example_runs_and_leaves_nothing(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PIP_NO_DEPS", "1")  # jax[tpu] is then the JAX that is installed
    (tmp_path / "train.py").write_text("print('trained')")
    with tpukit.emulator.Emulator() as cloud:
        exec(code, {"__name__": "__main__"})
        assert cloud.nodes() + cloud.queued_resources() == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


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
        "instance",
        "manifests",
        "node_pool",
        "reap",
        "reservation",
        "reservations",
        "supervise",
        "tpu",
    ]
    others = ["Session", "Tpu", "TpuSpec", "TpukitWarning", "configure", "emulator"]
    assert sorted(tpukit.__all__) == sorted(
        [*(f"{e}Error" for e in errors.split()), *functions, *others]
    )
    assert all(getattr(tpukit, name) for name in tpukit.__all__)
    assert [name for name in functions if not hasattr(tpukit.Session, name)] == []


def test_users_get_the_emulator_as_a_fixture_that_reaches_their_scripts(tmp_path):
    (tmp_path / "test_launch.py").write_text(
        """
import subprocess, sys

def test_launch(tpu_emulator):
    subprocess.run([sys.executable, "-c", "import tpukit; tpukit.tpu('v4-8').create()"], check=True)
    assert len(tpu_emulator.nodes()) == 1
"""
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "1 passed" in done.stdout, done.stdout
