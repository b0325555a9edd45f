"""A project's way onto a host that has none of the client's packages."""

import shutil
import subprocess
import sys

import pytest

import tpukit
from tests.hosts.wheels import tiny_wheel, write_files
from tests.scenes import small
from tests.system.index import wheel_folder

PYPROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "tiny"
version = "1"
dependencies = ["six"]
optional-dependencies = {fast = ["cloudpickle"], all = ["tiny[fast]"]}
scripts = {tiny = "tiny:main"}
"""


def said(tpu, command):
    return tpu.run(command, stream=False)[0].stdout.strip()


@pytest.fixture
def project(tmp_path):
    code = "import six\ndef main():\n    print('first')\n"
    return write_files(
        tmp_path / "my lab", {"pyproject.toml": PYPROJECT, "src/tiny/__init__.py": code}
    )


def test_a_package_is_editable_and_installed_again_only_when_its_needs_change(system, project):
    with small().workdir(project, extras="all") as tpu:
        assert (
            said(tpu, "pwd; tiny; python -c 'import cloudpickle'") == "/home/tpukit/my lab\nfirst"
        )
        log = said(tpu, "cat ~/.tpukit/setup.log")

        write_files(project, {"src/tiny/__init__.py": "def main():\n    print('second')\n"})
        write_files(project, {"pyproject.toml": PYPROJECT + "[tool.ruff]\nline-length = 90\n"})
        assert said(tpu, "tiny") == "second"
        assert said(tpu, "cat ~/.tpukit/setup.log") == log

        write_files(project, {"pyproject.toml": PYPROJECT.replace('"six"', '"six", "wheel"')})
        assert "my lab" in said(tpu, "python -c 'import wheel'; pip list")


def test_a_folder_of_wheels_is_enough_and_chooses_the_python(system, project, tmp_path, capsys):
    system.index.has_packages = system.index.has_pythons = False
    wheels = shutil.copytree(wheel_folder("base"), tmp_path / "wheel house")
    binary = tiny_wheel(wheels, "binary", "")
    binary.rename(wheels / "binary-1.0-cp310-cp310-linux_x86_64.whl")
    with small().workdir(project).pip(f"--no-index -f '{wheels}'") as tpu:
        assert said(tpu, "tiny; python -V").startswith("first\nPython 3.10.")
    assert "Python 3.10, as the wheels ask" in capsys.readouterr().err
    assert system.index.requests == []


def test_uv_lock_decides_the_versions_and_brings_a_sibling_project(system, project, tmp_path):
    system.index.add(tiny_wheel(tmp_path, "moving", "", version="1.0"))
    sources = '[tool.uv.sources]\nlib = {path = "../lib", editable = true}\n'
    write_files(
        project, {"pyproject.toml": PYPROJECT.replace('"six"', '"six", "moving", "lib"') + sources}
    )
    library = PYPROJECT.replace("tiny", "lib")
    write_files(tmp_path / "lib", {"pyproject.toml": library, "lib/__init__.py": "print(1)"})
    lock = [sys.executable, "-m", "uv", "lock", "--no-config", "--no-cache", "-p", sys.executable]
    subprocess.run(
        [*lock, "--default-index", f"{system.index.url}/simple"], cwd=project, check=True
    )
    system.index.add(tiny_wheel(tmp_path, "moving", "", version="2.0"))
    with small().workdir(project) as tpu:
        assert "moving==1.0" in said(tpu, "pip freeze")
        write_files(tmp_path / "lib", {"lib/__init__.py": "print(22)"})
        assert said(tpu, "python -c 'import lib'; tiny") == "22\nfirst"

        text = (project / "pyproject.toml").read_text()
        write_files(project, {"pyproject.toml": text.replace('"moving"', '"moving>1.5"')})
        with pytest.raises(tpukit.InvalidSpecError, match="uv lock"):
            tpu.run("true")


def test_pip_ships_the_files_that_nested_requirements_name(system, project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("links", "dist"):
        (tmp_path / name).mkdir()
    for version in ("1.0", "2.0"):
        tiny_wheel(tmp_path / "links", "limited", "", version=version)
    wheel = tiny_wheel(tmp_path / "dist", "direct", "")
    write_files(
        tmp_path / "old",
        {"pyproject.toml": PYPROJECT.replace("tiny", "old"), "old/__init__.py": ""},
    )
    shutil.make_archive("old-1", "gztar", base_dir="old")
    write_files(
        tmp_path,
        {
            "req/all.txt": "-r base.txt\r\n-e './my lab[fast]'  # mine\r\n".encode("utf-16"),
            "req/base.txt": f"\ufeff-f ../links\nlimited\n-c pins.txt\n./dist/{wheel.name}\n",
            "req/pins.txt": "limited<2",
        },
    )
    with small().pip("-r req/all.txt old-1.tar.gz", "absent; sys_platform == 'win32'") as tpu:
        assert "limited==1.0" in said(
            tpu, "pip freeze; python -c 'import direct, old, cloudpickle'"
        )
        write_files(project, {"src/tiny/__init__.py": "def main():\n    print('second')\n"})
        assert said(tpu, "tiny") == "second"
