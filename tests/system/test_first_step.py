"""What a host does while a project is still on its way."""

import random
import shutil

from tests.hosts.wheels import write_files
from tests.link import slow_link
from tests.scenes import small
from tests.system.index import wheel_folder
from tests.system.test_project import said


def test_python_and_uv_are_fetched_before_the_upload_has_ended(system, tmp_path):
    project = write_files(tmp_path / "lab", {"requirements.txt": "six"})
    (project / "data").write_bytes(random.Random(0).randbytes(10**6))
    find, had_data = system.index.find, {}

    def find_and_look(path):
        had_data[path] = (system.host_folder("box") / "lab" / "data").exists()
        return find(path)

    system.index.find = find_and_look
    spec = small().name("box").python("3.10").workdir(project)
    with slow_link(round_trip=0, megabits=1), spec as tpu:
        assert said(tpu, "python -c 'import six'; wc -c <data") == "1000000"
    assert (had_data["/simple/uv/"], had_data["/simple/six/"]) == (False, True)


def test_a_uv_that_the_project_brings_is_waited_for_and_its_modules_hide_none(system, tmp_path):
    files = {"requirements.txt": "six", "logging.py": "raise SystemExit('my own module')"}
    project = write_files(tmp_path / "lab", files)
    shutil.copytree(wheel_folder("base"), project / "wheels")
    spec = small().python("3.10").workdir(project).env(PIP_FIND_LINKS="/home/tpukit/lab/wheels")
    with spec as tpu:
        assert said(tpu, "python -c 'import six; print(six.__name__)'") == "six"
    assert [path for path in system.index.requests if "uv" in path] == []
