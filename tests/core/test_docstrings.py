"""Every public call explains its arguments and errors, and its example runs."""

import builtins
import inspect
import re
import textwrap

import pytest

import tpukit
from tests.core.test_reference import OWNERS, RESULTS, members
from tests.scenes import everything

# These take no argument, and have no error of their own.
CANNOT_FAIL = {
    *("accelerators", "check", "cost", "dashboard", "doctor", "history", "watch"),
    *("flex_start", "preemptible", "queued", "spot"),
}
NEED_AN_EXAMPLE = {
    *("attach", "configure", "fleet", "instance", "node_pool", "reservation", "supervise", "tpu"),
    *("Spec.create", "Spec.ttl", "Spec.zones", "MachineSpec.pip", "MachineSpec.workdir"),
    *(f"_WorkerMethods.{name}" for name in ("call", "download", "run", "submit", "upload")),
    "Manifests.apply",
}
MEMBERS = [getattr(owner, name, None) for owner in OWNERS for name in sorted(members(owner))]
CALLS = {
    each.__qualname__: each for each in MEMBERS if inspect.isroutine(each) or each is tpukit.Session
}


def section(call, title):
    found = re.search(rf"(?m)^{title}:\n((?: .*\n?)+)", inspect.cleandoc(call.__doc__ or ""))
    return textwrap.dedent(found[1]) if found else ""


def entries(call, title):
    return re.findall(r"(?m)^\**(\w+): \S", section(call, title))


@pytest.mark.parametrize("name", CALLS)
def test_a_call_explains_its_arguments_and_errors(name):
    call = CALLS[name]
    arguments = [each for each in inspect.signature(call).parameters if each != "self"]
    assert call.__doc__
    assert entries(call, "Args") == arguments
    errors = [(vars(builtins) | vars(tpukit)).get(each) for each in entries(call, "Raises")]
    assert all(errors)
    assert errors or (call.__name__ in CANNOT_FAIL and not arguments)


def test_every_property_says_what_it_is():
    assert [each.fget for each in MEMBERS if isinstance(each, property) and not each.__doc__] == []


@pytest.mark.parametrize("owner", [tpukit.Job, *RESULTS, tpukit.emulator.Emulator])
def test_the_other_classes_and_their_methods_say_what_they_do(owner):
    methods = filter(inspect.isfunction, (getattr(owner, name, None) for name in members(owner)))
    assert [each for each in (owner, *methods) if not inspect.getdoc(each)] == []


def test_a_session_explains_its_methods_as_the_module_does():
    for name in members(tpukit.Session) & CALLS.keys():
        without_example = inspect.getdoc(CALLS[name]).partition("\n\nExample:")[0]
        assert inspect.getdoc(getattr(tpukit.Session, name)).split() == without_example.split()


@pytest.mark.parametrize(
    "name", sorted(NEED_AN_EXAMPLE | {name for name in CALLS if section(CALLS[name], "Example")})
)
def test_an_example_runs(name, sim, tmp_path, monkeypatch):
    example = section(CALLS[name], "Example")
    assert f".{CALLS[name].__name__}(" in example
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("print('done')")
    sim.add_cluster("train", "us-east5-a")
    with tpukit.tpu("v6e-16").zones("us-east5-a").ttl("1h") as tpu:
        if "python train.py" in example:
            tpu.upload("train.py")
        exec(example, {"tpukit": tpukit, "tpu": tpu})
    assert everything(sim) == []
