"""What holds the package's layout together, beside import-linter's contracts."""

import dataclasses
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import tpukit
from tests.core.pages import text_of
from tpukit._core import registry


def references(value):
    if isinstance(value, registry.Lazy):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [each for item in items for each in references(item)]


@pytest.mark.parametrize("kind", registry.kinds().values(), ids=lambda kind: kind.name)
def test_every_part_that_a_kind_declares_exists_and_is_its_own(kind):
    parts = references([getattr(kind, field.name) for field in dataclasses.fields(kind)])
    assert all(part.value for part in parts)
    named = [kind.description, *kind.drivers.values()]
    assert {part.value.kind for part in named} == {kind.name}


def test_the_ledgers_names_for_drivers_stay():
    released = "queued node slice vm instance reservation booking tpu-reservation pool"
    assert set(released.split()) <= set(registry.all_drivers())


def loaded_by(statement):
    program = f"import sys, tpukit; {statement}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_importing_loads_only_the_errors():
    own = {name for name in loaded_by("tpukit.__version__") if name.startswith("tpukit")}
    assert own == {"tpukit", "tpukit.errors"}


def test_building_specs_loads_no_slow_library():
    specs = "tpukit.tpu('v6e-4').pip('jax'), tpukit.instance('e2-small'), tpukit.node_pool('c')"
    slow = {"asyncssh", "google.auth", "ipywidgets", "pandas", "requests", "sqlite3", "yaml"}
    slow |= {"difflib", "packaging"}
    assert loaded_by(f"{specs}, tpukit.reservation('e2-small')") & slow == set()


def test_a_first_create_loads_nothing_for_retries_charts_or_history(cloud, tmp_path):
    program = "import sys, tpukit; tpukit.tpu('v6e-4').create(); print(*sys.modules)"
    environment = os.environ | cloud.environment() | {"TPUKIT_HOME": str(tmp_path)}
    said = subprocess.check_output([sys.executable, "-c", program], text=True, env=environment)
    unneeded = {"statistics", "tenacity", "tpukit._core.history", "tpukit._render.usage"}
    assert len(cloud.nodes()) == 1
    assert set(said.split()) & unneeded == set()


def test_the_version_is_the_installed_one():
    assert tpukit.__version__ == metadata.version("tpukit")


def test_the_files_that_the_architecture_page_names_exist():
    named = re.findall(r"`(_\w+/[\w/]+(?:\.py)?)`", text_of("architecture"))
    package = Path(tpukit.__file__).parent
    assert named
    assert [name for name in named if not (package / name).exists()] == []
