"""What a user reads while creating: where it goes, and what happens in which order."""

import re
import warnings

import pytest
from IPython.core.interactiveshell import InteractiveShell

import tpukit
from tpukit.emulator import Emulator, SimulatedClock

A, B = "us-east5-a", "us-east5-b"
SPEC = tpukit.tpu("v6e-4").zones(A)


def test_progress_names_the_emulator_or_the_project(sim, capsys):
    SPEC.create()
    assert capsys.readouterr().err.startswith("tpukit: Using the emulator.\n")
    tpukit.Session("my-lab", sim.token, sim.endpoint).tpu("v6e-4").zones(A).create()
    assert capsys.readouterr().err.startswith(f"tpukit: Using project my-lab at {sim.endpoint}.\n")


def test_a_delete_names_the_place_only_after_work_in_another_place(sim, capsys):
    first, second = SPEC.create(), SPEC.create()
    first.delete()
    assert capsys.readouterr().err.count("Using the emulator.") == 2
    tpukit.Session("my-lab", sim.token, sim.endpoint).tpu("v6e-4").zones(A).create()
    second.delete()
    assert capsys.readouterr().err.count("Using the emulator.") == 1


def test_the_first_create_on_google_cloud_after_an_emulator_says_so_until_one_is_sent(capsys):
    with Emulator(startup_scripts=False):
        kept = SPEC.name("n")
    for _ in range(2):
        with pytest.raises(tpukit.AuthenticationError):
            kept.create()
        assert "the default project on Google Cloud, where it bills" in capsys.readouterr().err


def test_a_session_of_a_stopped_emulator_refuses_at_once():
    with Emulator(startup_scripts=False) as cloud:
        session = cloud.session()
        spec = session.tpu("v6e-4").zones(A)
    for call in (spec.create, session.fleet, lambda: session.attach("n")):
        with pytest.raises(tpukit.TpukitError, match="an emulator that has stopped"):
            call()


def recovery(sim, capsys, spec, stockout):
    def job(tpu):
        sim.clock.advance(100)
        if tpu.attempt == 1:
            sim.stockout(duration=stockout)
            sim.preempt(tpu.name)
            raise tpukit.PreemptedError("The hosts are gone.")

    sim.delay(create=5, delete=3)
    tpukit.supervise(spec.name("n").spot().ttl("1d"), job)
    heading, *lines = capsys.readouterr().err.splitlines()
    assert heading == "tpukit: Using the emulator."
    parts = [re.fullmatch(r"tpukit: \[(.*?)\] (.*)", line).groups() for line in lines]
    stamps, texts = zip(*parts, strict=True)
    units = {"h": 3600, "m": 60, "s": 1}
    times = [sum(int(n) * units[u] for n, u in re.findall(r"(\d+)(\w)", x)) for x in stamps]
    assert times == sorted(times)
    assert times[-1] > 200
    return texts


def test_a_recovery_has_one_clock_and_gives_the_cause_first(sim, capsys):
    texts = recovery(sim, capsys, SPEC.queued(), stockout=60)
    assert [re.sub(rf"^n in {A}:? |[.:] .*", "", text) for text in texts] == [
        *("PROVISIONING", "READY", "Attempt 1 of the job starts."),
        *("was preempted", "DELETING", "DELETED", "WAITING_FOR_RESOURCES"),
        *("PROVISIONING", "READY", "Attempt 2 of the job starts."),
        *("The job is done.", "DELETING", "DELETED"),
    ]
    assert sum("Google has granted it" in text for text in texts) == 1


def test_an_hour_of_asking_for_a_replacement_tells_each_failure_once(sim, capsys):
    texts = recovery(sim, capsys, SPEC.zones(A, B), stockout=3600)
    assert sum("FAILED" in text for text in texts) == 2
    assert sum("asks again each minute" in text for text in texts) == 1


@pytest.fixture
def cell(monkeypatch, tmp_path):
    """Runs code as a cell of IPython, and returns the warnings."""

    def cell(code):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", tpukit.TpukitWarning)
            shell.run_cell(code, store_history=True).raise_error()
        return [str(each.message) for each in caught if each.category is tpukit.TpukitWarning]

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    with Emulator(clock=SimulatedClock(), startup_scripts=False):
        shell = InteractiveShell.instance()
        shell.user_ns.update(spec=SPEC, tpukit=tpukit)
        yield cell
        shell.restore_sys_module_state()
        InteractiveShell.clear_instance()


def test_a_cell_that_runs_again_warns_once_of_what_it_left(cell):
    loop = "for _ in range(2): spec.create()"
    assert cell(loop) == []
    names = list(tpukit.fleet().name)
    [warning] = cell(loop)
    assert [name in warning for name in names] == [True, True]
    assert cell("other = spec.create()") == []


def test_the_advice_of_the_warning_works(cell):
    code = "tpukit.instance('n2-standard-8').zones('us-east5-a').create()"
    cell(code)
    [warning] = cell(code)
    cell(re.search(r"tpukit\.attach.*?delete\(\)", warning)[0])
    assert len(tpukit.fleet("instance")) == 1


@pytest.mark.parametrize(
    "code",
    [
        "spec.name('n').create()",
        "with spec: pass",
        "spec.create().delete()",
        "tpukit.attach(spec.create().name).delete()",
    ],
)
def test_a_cell_that_leaves_no_second_tpu_does_not_warn(cell, code):
    assert cell(code) + cell(code) == []


def test_deleting_a_slice_never_says_that_it_is_being_created(sim, capsys):
    sim.delay(delete=3)
    tpu = tpukit.tpu("tpu7x-16").zones("us-central1-c").spot().create()
    capsys.readouterr()
    tpu.delete()
    lines = capsys.readouterr().err.splitlines()
    assert [line.rpartition(": ")[2] for line in lines] == ["DELETING", "DELETED"]
