"""Every example in the README and the docs runs, or is listed here with the reason why not.

A page's blocks run in order, in one namespace and one folder, on an emulator with a simulated
clock. A block whose first line is a comment with only a file's name is saved as that file, and is
not run. What a page leaves on an emulator that it starts itself counts as left too.
"""

import inspect
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell
from typer.testing import CliRunner

import tpukit
from tests import outside
from tests.core.pages import PAGES, blocks_of
from tests.dashboard.screen import Screen
from tests.scenes import everything, names
from tpukit._cli import app

# By how a shell command or a Python block begins.
NOT_RUN = {
    "make ": "It installs from a package index. test_cli.py runs the demo, and CI `make test`.",
    "gcloud auth ": "It logs in to Google.",
    "gcloud compute tpus tpu-vm scp ": "gcloud dials port 22, where no emulated host listens.",
    "gcloud compute tpus tpu-vm ssh ": "gcloud dials port 22, where no emulated host listens.",
    "import tpukit\n\nspec = (tpukit.tpu(": "tests/system/test_training.py runs it from the page.",
    'spec = (tpukit.tpu("v6e-4").zones("us-east5-*").spot().queued().ttl("3d")': (
        "tests/launched/test_runs.py runs it from the page, with a preemption."
    ),
    "import tpukit\n\nprint(tpukit.runs())": "tests/launched/test_runs.py runs it from the page.",
}
# The examples name dates, which must not pass.
TODAY = datetime(2027, 1, 4, tzinfo=UTC)
FILES = ("train.py", "prepare.py", "src/model.py")


@dataclass(frozen=True)
class Scene:
    """What a page presumes.

    Attributes:
        before: What happens before the example that contains that text.
        after: What ends what its examples leave open.
        stays: The beginnings of the names of what its examples leave in the cloud.
        needs: Outside programs.
    """

    before: Mapping[str, Callable] = field(default_factory=dict)
    after: Callable | None = None
    stays: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()


def add_the_cluster(cloud, namespace):
    cloud.add_cluster("train", "us-east5-a")


def add_the_buckets(cloud, namespace):
    for region in ("us-east5", "europe-west4"):
        cloud.add_bucket(f"lab-{region}", region)


def add_the_disk(cloud, namespace):
    cloud.add_disk("corpus", "us-east5-a", "hyperdisk-ml", access_mode="READ_ONLY_MANY")


def launch_from_the_form(cloud, namespace):
    screen = Screen(namespace["dashboard"], cloud)
    screen.until(lambda: "Launch a TPU" in screen.buttons)
    screen.click("Launch a TPU")
    screen.click("Launch")
    screen.until(lambda: [each.state for each in screen.widget.launched] == ["READY"])


def close_the_widgets(namespace):
    namespace["tpu"].watch().close()
    namespace["dashboard"].close()


def wait_until_march(cloud, namespace):
    cloud.clock.advance(datetime(2027, 3, 1, 1, tzinfo=UTC).timestamp() - cloud.clock.now())


SCENES = {
    "dashboard": Scene(
        before={"dashboard.launched": launch_from_the_form},
        after=close_the_widgets,
        stays=("tpu-",),
    ),
    "data": Scene(before={"echo $TPUKIT_BUCKET": add_the_buckets, "/mnt/corpus": add_the_disk}),
    "gcloud": Scene(needs=("gcloud",)),
    "gke": Scene(before={'node_pool("train").tpu(': add_the_cluster}),
    # The booking, and the reservation that delivers it.
    "reservations": Scene(before={".reserved(booked)": wait_until_march}, stays=("march",) * 2),
}


def file_of(block):
    found = re.match(r"# ([\w./-]*\.\w+)\n", block.code)
    return found and Path(found[1])


def examples_of(page):
    """Its blocks, with each command of a shell block by itself."""
    for block in blocks_of(page):
        if file_of(block):
            yield block
        elif block.language == "sh":
            for command in block.code.replace("\\\n", "").splitlines():
                if shlex.split(command, comments=True):
                    yield block._replace(code=command)
        elif block.language != "text":
            yield block


def runnable(page):
    return [each for each in examples_of(page) if not each.code.startswith(tuple(NOT_RUN))]


class Reader:
    """Does what one page's examples say."""

    def __init__(self, page, cloud, request):
        self.namespace = {"__name__": "__main__"}
        self._page, self._cloud, self._request = page, cloud, request

    def follow(self, example):
        match example.language:
            case _ if file := file_of(example):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(example.code, "utf-8")
            case "python" if example.code.startswith("%"):
                self._notebook.run_cell(example.code).raise_error()
            case "python":
                self._python(example)
            case "sh":
                self._shell(*shlex.split(example.code, comments=True))
            case _:
                pytest.fail(
                    f"Label line {example.line}'s block python, sh or text, or name a file."
                )

    @cached_property
    def _notebook(self):
        monkeypatch = self._request.getfixturevalue("monkeypatch")
        monkeypatch.setenv("IPYTHONDIR", str(self._request.getfixturevalue("home").parent))
        shell = InteractiveShell.instance(user_ns=self.namespace)
        self._request.addfinalizer(InteractiveShell.clear_instance)
        self._request.addfinalizer(shell.restore_sys_module_state)
        return shell

    def _python(self, example):
        known = set(self.namespace)
        # The blank lines make a traceback point into the page.
        source = "\n" * (example.line - 1) + example.code
        exec(compile(source, PAGES[self._page], "exec"), self.namespace)
        for name in sorted(self.namespace.keys() - known):
            if name.startswith("test_"):
                test = self.namespace[name]
                test(*map(self._request.getfixturevalue, inspect.signature(test).parameters))

    def _shell(self, program, *words):
        if program == "tpukit":
            done = CliRunner().invoke(app, words, catch_exceptions=False)
            assert done.exit_code == 0, done.output
        elif program == "gcloud" and "compute" in words[:2]:
            # As a proxy, the emulator serves no host but itself.
            variables = dict.fromkeys(("https_proxy", "HTTPS_PROXY"), self._cloud.endpoint)
            variables |= dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1")
            variables |= self._cloud.environment()
            command = [outside.program("gcloud"), *words]
            subprocess.run(command, env=os.environ | variables, check=True)
        elif program == "python":
            variables = os.environ | self._cloud.environment()
            subprocess.run([sys.executable, *words], env=variables, check=True)
        elif program == "export":
            self._request.getfixturevalue("monkeypatch").setenv(*words[0].split("=", 1))
        else:
            command = shlex.join([program, *words])
            pytest.fail(f"Teach this test to run `{command}`, or give NOT_RUN the reason why not.")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The user's scripts, and a pip for which jax[tpu] is the JAX that is installed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_NO_DEPS", "1")
    monkeypatch.setenv("UV_OFFLINE", "1")
    for path in map(Path, FILES):
        path.parent.mkdir(exist_ok=True)
        path.write_text("print('done')")


@pytest.fixture
def left(monkeypatch):
    """The names of what each emulator held when it stopped."""
    emulator, running, held = tpukit.emulator.Emulator, set(), []
    start, stop = emulator.start, emulator.stop

    def note_and_start(cloud):
        running.add(cloud)
        return start(cloud)

    def note_and_stop(cloud):
        if cloud in running:
            running.remove(cloud)
            held.extend(names(everything(cloud)))
        stop(cloud)

    monkeypatch.setattr(emulator, "start", note_and_start)
    monkeypatch.setattr(emulator, "stop", note_and_stop)
    yield held
    forgotten = list(running)
    for cloud in forgotten:
        cloud.stop()
    assert not forgotten, "The page must stop the emulator that it starts."


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)])
def test_a_pages_examples_run_and_leave_only_what_it_says(page, left, request):
    scene = SCENES.get(page, Scene())
    outside.require(*scene.needs)
    cues = dict(scene.before)
    clock = tpukit.emulator.SimulatedClock(TODAY.timestamp())
    with tpukit.emulator.Emulator(clock=clock, startup_scripts=False) as cloud:
        reader = Reader(page, cloud, request)
        for example in runnable(page):
            for text in [text for text in cues if text in example.code]:
                cues.pop(text)(cloud, reader.namespace)
            reader.follow(example)
        if scene.after:
            scene.after(reader.namespace)
    assert not cues
    assert len(left) == len(scene.stays), left
    assert all(map(str.startswith, left, scene.stays)), left


def test_each_exemption_and_scene_is_still_needed():
    codes = [example.code for page in PAGES for example in examples_of(page)]
    assert [start for start in NOT_RUN if not any(c.startswith(start) for c in codes)] == []
    assert [page for page in SCENES if not runnable(page)] == []
