import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pandas as pd
import pytest

import tpukit
from tests.scenes import creates, everything, small
from tests.teardown.owners import Owners
from tpukit._runs.digests import code_digest, digest

PROGRAM = """
def train(seconds):
    print("training", seconds, flush=True)
    while seconds == 2 and not os.path.exists({gate!r}):
        time.sleep(0.05)
    return seconds * 10

table = tpukit.sweep(small, train, [{{"seconds": n}} for n in {order}], name="rates")
print(table.config_seconds.tolist(), table.result.tolist())
"""


def test_a_named_sweep_runs_only_the_rest_after_ctrl_c_and_never_twice_at_once(
    cloud, tmp_path, capsys
):
    def run_here(order):
        names = {"os": os, "time": time, "tpukit": tpukit, "small": small()}
        exec("\n\n" + PROGRAM.format(gate=str(gate), order=order), names)
        return names["table"]

    gate = tmp_path / "gate"
    tpukit.sweep(small(), abs, [], name="rates")
    (tmp_path / "home").mkdir()  # The other process has its own ledger, and the same results.
    (tmp_path / "home" / "sweeps").symlink_to(next(cloud.folder.rglob("sweeps")))
    with Owners(cloud, tmp_path / "home") as owners:
        first = owners.script(PROGRAM.format(gate=str(gate), order=[1, 2, 3]))
        assert "[task 1][0] training 2\n" in first.stdout, owners.read("stderr.log")
        with pytest.raises(tpukit.ConflictError, match="rates is already running"):
            run_here([1])
        first.send_signal(signal.SIGINT)
        first.wait()
        assert everything(cloud) == []
    gate.touch()
    assert "outdated" not in run_here([2, 1])
    assert capsys.readouterr().out == "[task 0][0] training 2\n[2, 1] [20, 10]\n"


def test_failed_and_damaged_results_run_again_and_a_changed_function_is_pointed_out(cloud):
    def train(lr, layers=None):
        return np.array(1 / lr)

    def mended(lr, layers=None):
        return -1.0

    configs = [{"lr": 0.5, "layers": [1, 2]}, {"lr": 0}, {"lr": 0}]
    table = tpukit.sweep(small(), train, configs[:2], name="n")
    assert list(table) == ["lr", "layers", "result", "error", "attempts", "seconds"]
    assert (table.result.dtype, table.result[0], table.layers[0]) == ("float64", 2.0, [1, 2])
    assert table.error.isna().tolist() == [True, False]
    assert table.error[1].startswith("ZeroDivisionError")
    assert table.attempts.tolist() == [1, 1]
    assert (table.seconds > 0).all()
    with pytest.warns(tpukit.TpukitWarning, match="has changed since it gave 1 kept result"):
        table = tpukit.sweep(small(), mended, configs, name="n")
    assert table.result.tolist() == [2.0, -1.0, -1.0]
    assert table.outdated.tolist() == [True, False, False]
    assert table.seconds[1] != table.seconds[2], "a repeated configuration runs twice"

    cloud.stockout()
    before = len(creates(cloud))
    assert tpukit.sweep(small(), mended, pd.DataFrame(configs[1:]), name="n").result.sum() == -2
    assert len(creates(cloud)) == before
    (repeat,) = cloud.folder.rglob("*-1.pickle")
    repeat.write_bytes(b"half")
    with pytest.warns(tpukit.TpukitWarning, match="task 1 cannot be read"):
        table = tpukit.sweep(small(), mended, configs[1:], name="n")
    assert (table.result[0], table.error[1][:13]) == (-1.0, "CapacityError")


@pytest.mark.parametrize(
    ("configs", "words"),
    [
        ({"lr": [1, 2]}, "list of dicts"),
        ([0.1], "Configuration 0 is not a dict"),
        ([{"lr": 1}, {"rl": 1}], "Configuration 1 does not fit"),
        ([{"lr": 1}, {"lr": threading.Lock()}], "cannot be sent"),
        (itertools.repeat({"lr": 1}), "at most 100,000"),
    ],
)
def test_bad_configurations_are_refused_before_any_create(sim, configs, words):
    with pytest.raises(tpukit.InvalidSpecError, match=words):
        tpukit.sweep(small(), lambda lr: lr, configs)
    assert creates(sim) == []


def test_an_empty_sweep_is_an_empty_table_and_one_without_any_tpu_raises(sim):
    assert list(tpukit.sweep(small(), abs, [])) == ["result", "error", "attempts", "seconds"]
    sim.stockout()
    with pytest.raises(tpukit.CapacityError):
        tpukit.sweep(small(), lambda lr: lr, [{"lr": 1}])


def test_a_delete_that_fails_does_not_cost_the_table(sim, capsys):
    sim.fail(403, method="DELETE", times=None)
    assert tpukit.sweep(small(), lambda lr: lr, [{"lr": 1}]).result.tolist() == [1]
    assert "gcloud" in capsys.readouterr().err


def test_a_changed_constant_or_helper_counts_as_a_changed_function():
    cell = """
import functools, os
SETTINGS, unused, handle = {"steps": 100}, 1, object()
@functools.cache
def step(n): return 2 * step(n - 1) if n else os.sep
def train(): return [step(SETTINGS["steps"]) for _ in (handle, os.unused)]
"""

    def after(old, new):
        exec(cell.replace(old, new), names := {})
        return code_digest(names["train"])

    assert after("", "") == after("}, 1,", "}, 2,")
    assert len({after("", ""), after("100", "200"), after("2 *", "3 *"), after("2 *", "2 +")}) == 4


def test_a_configuration_is_recognised_in_another_process_and_told_from_similar_ones():
    source = "{'b': {'x', 'y', 'z'}, 'f': lambda x: x in {'p', 'q'}, 'r': range(3)}"
    program = f"from tpukit._runs.digests import digest; print(digest({source}))"
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(printed) == 1
    assert digest({"a": 1, "b": np.float64(0.5)}) == digest({"b": 0.5, "a": 1.0})
    large, changed = np.zeros(5000), np.zeros(5000)
    changed[2500] = 1
    scaled = [lambda x, by=by: x * by for by in (1, 2)]
    different = [1, True, "1", None, [1], {1}, large, changed, *scaled, np.tanh, np.exp]
    assert len({digest(each) for each in different}) == len(different)
