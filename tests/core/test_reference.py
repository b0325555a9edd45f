"""The reference has every public name, and nothing else."""

import ast
import dataclasses
import inspect
import json
import re
import subprocess
import sys
import textwrap

import typer

import tpukit
from tests.core.pages import sections_of, text_of
from tests.outside import ROOT
from tests.scenes import small
from tpukit._cli import app

OWNERS = (
    *(tpukit, tpukit.Session, tpukit.manifests, tpukit.Manifests),
    *(tpukit.TpuSpec, tpukit.InstanceSpec, tpukit.ReservationSpec, tpukit.NodePoolSpec),
    *(tpukit.Tpu, tpukit.Instance, tpukit.Reservation, tpukit.NodePool),
    *(tpukit.Workers, tpukit.Job, tpukit.Run),
)
RESULTS = (
    *(tpukit.RunResult, tpukit.JobResult, tpukit.Transfer, tpukit.Forward),
    *(tpukit.Probe, tpukit.ChipHolder),
    *(tpukit.NetworkEndpoint, tpukit.Scheduling, tpukit.Symptom, tpukit.Maintenance),
    *(tpukit.Event, tpukit.Condition, tpukit.Estimate, tpukit.Findings, tpukit.Finding),
    *(tpukit.Plan, tpukit.Step, tpukit.Results, tpukit.Result),
    *(tpukit.Dashboard, tpukit.Card),
)
ERRORS = {name for name in tpukit.__all__ if name.endswith(("Error", "Warning"))}


def rows(heading, page):
    """The rows of the tables under a heading, each cell as the list of its code spans."""
    lines = re.findall(r"(?m)^\|.*`.*\|$", sections_of(text_of(page))[heading])
    return [[re.findall(r"`(.+?)`", cell) for cell in line.split("|")[1:-1]] for line in lines]


def listed(*headings, page):
    return sorted(name for heading in headings for row in rows(heading, page) for name in row[0])


def members(owner):
    """The public names that tpukit's own code gives a module or a class's instances."""
    if inspect.ismodule(owner):
        return set(owner.__all__) - ERRORS - {each.__name__ for each in RESULTS}
    names = set()
    for base in owner.__mro__:
        if base.__module__.startswith("tpukit"):
            # Users get these objects ready made, so other constructors are not for them.
            names |= {name for name, each in vars(base).items() if type(each) is not classmethod}
            names |= set(assigned_to_self(base))
    if dataclasses.is_dataclass(owner):
        names |= {field.name for field in dataclasses.fields(owner)}
    foreign = [base for base in owner.__mro__ if base.__module__.startswith("ipywidgets")]
    traits = foreign[0].class_trait_names() if foreign else ()
    return {name for name in names if not name.startswith("_") and name not in traits}


def assigned_to_self(cls):
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def items(heading, page):
    """The items of the list under a heading."""
    return re.findall(r"(?m)^- (.*(?:\n  .*)*)", sections_of(text_of(page))[heading])


def spans(text):
    return re.findall(r"`(.+?)`", text)


def test_the_site_has_every_public_name_and_search_finds_it(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    index = json.loads((tmp_path / "search" / "search_index.json").read_text("utf-8"))
    texts = {each["location"].partition("#")[2]: each["text"] for each in index["docs"]}
    expected = {*tpukit.__all__} - ERRORS - {"emulator", "manifests"}
    expected |= {"Session.project", "Session.endpoint"}
    for owner in {*OWNERS, *RESULTS} - {tpukit, tpukit.Session, tpukit.manifests}:
        expected |= {f"{owner.__name__}.{name}" for name in members(owner)}
    expected |= {f"WaitingSupervisor.{name}" for name in members(tpukit.WaitingSupervisor)}
    assert {
        name.removeprefix("tpukit.") for name in texts if name.startswith("tpukit.")
    } == expected
    assert "Delete the resource this long" in texts["tpukit.TpuSpec.ttl"]
    assert "<pre>" in texts["tpukit.TpuSpec.ttl"]
    assert "The host's number" in texts["tpukit.RunResult.worker"]


def test_every_class_that_a_call_returns_can_be_imported():
    classes = [each for each in (*OWNERS, *RESULTS) if inspect.isclass(each)]
    named = set()
    for owner in (tpukit, *classes):
        for name in members(owner):
            member = getattr(owner, name, None)
            member = member.fget if isinstance(member, property) else member
            if inspect.isfunction(member):
                named |= set(re.findall(r"\w+", str(member.__annotations__.get("return"))))
    source = "\n".join(path.read_text("utf-8") for path in (ROOT / "tpukit").rglob("*.py"))
    assert named & set(re.findall(r"(?m)^class (\w+)", source)) <= set(tpukit.__all__)


def test_dataframes(sim):
    functions = (tpukit.fleet, tpukit.reservations, tpukit.accelerators, tpukit.reap)
    functions += (tpukit.runs,)
    with small() as tpu:
        columns = {f"{each.__name__}()": list(each().columns) for each in (*functions, tpu.history)}
    columns["zones()"] = list(tpukit.zones("v6e-4").columns)
    documented = map(spans, items("DataFrames", "api"))
    assert {name: rest for name, *rest in documented} == columns


def test_commands_and_flags():
    flags = {
        name: sorted(
            flag
            for parameter in command.params
            for flag in (*parameter.opts, *parameter.secondary_opts)
            if flag.startswith("-")
        )
        for name, command in typer.main.get_command(app).commands.items()
    }
    assert flags == {
        spans(item)[0].split()[0]: sorted(spans(item.partition("Flags:")[2]))
        for item in items("Commands", "commands")
    }
    assert listed("Flags", page="commands") == sorted(
        {flag for each in flags.values() for flag in each}
    )


def test_errors():
    assert set(re.findall(r"`(\w+(?:Error|Warning))`", text_of("errors"))) == {
        *ERRORS,
        "TimeoutError",
        "ValueError",
    }


def test_the_emulators_members():
    tables = listed("The emulator", "Scripting", page="emulator")
    documented = {name.partition("(")[0] for name in tables}
    assert documented == members(tpukit.emulator.Emulator) | members(tpukit.emulator)


def test_environment_variables():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "tpukit").rglob("*.py"))
    used = {"GOOGLE_CLOUD_PROJECT", *re.findall(r"\bTPUKIT_[A-Z_]+", source)}
    assert listed("Environment variables", page="credentials") == sorted(used)
