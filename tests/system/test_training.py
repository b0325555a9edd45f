"""The example project trains as it stands, on a system host and across an emulated slice."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import tpukit
from tests import outside
from tests.core.pages import blocks_of
from tests.scenes import everything
from tests.system.index import wheel_folder

pytestmark = [pytest.mark.needs("flax"), pytest.mark.timeout(600)]


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = shutil.copytree(outside.ROOT / "notebooks" / "tinylm", tmp_path / "tinylm")
    monkeypatch.chdir(folder)
    return folder


def losses(output):
    return [float(each) for each in re.findall(r"loss (\d+\.\d+)", output)]


def restored_loss(project, downloads):
    """Restored by the packages of this Python, in a process of its own."""
    (checkpoint,) = downloads.rglob("step_60")
    command = [sys.executable, "-m", "tinylm.checkpoints", checkpoint]
    said = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(project / "src")})
    (loss,) = losses(said.decode())
    return loss


def test_it_trains_on_a_host_with_no_internet_from_a_local_wheel_folder(system, project, tmp_path):
    system.index.has_packages = system.index.has_pythons = False
    wheels = wheel_folder("training")
    with tpukit.tpu("v6e-4").workdir(".").pip(f"--no-index --find-links {wheels}") as tpu:
        (result,) = tpu.run("python -m tinylm.train")
        tpu.download("out", tmp_path / "out")
    assert "training on 4 devices" in result.stdout
    assert losses(result.stdout)[-1] < 0.05  # Guessing gives 2.8.
    assert restored_loss(project, tmp_path / "out") < 0.05


def test_the_readme_trains_it_across_the_four_hosts_of_a_slice(cloud, project, monkeypatch, capsys):
    # These hosts borrow this Python's packages, the build backend too.
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_NO_BUILD_ISOLATION", "0")
    monkeypatch.setenv("PIP_NO_DEPS", "1")  # There is no libtpu to be had.
    exec(next(block.code for block in blocks_of("README") if block.language == "python"), {})
    lines = capsys.readouterr().out.splitlines()
    said = ["\n".join(line for line in lines if line.startswith(f"[{n}]")) for n in range(4)]
    assert all("training on 16 devices" in each for each in said)
    (agreed,) = {tuple(losses(each)) for each in said}
    assert agreed[-1] < 0.05
    assert restored_loss(project, project / "out") < 0.05
    assert everything(cloud) == []
