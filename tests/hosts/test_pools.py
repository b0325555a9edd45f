"""Process pools, streams and event loops work in a call or a cell as they do in a script."""

import argparse
import asyncio
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from tests.hosts.test_call import servers, shell  # noqa: F401
from tpukit.errors import RemoteError

# ruff: noqa: F811

CODE = """
import concurrent.futures, dataclasses, multiprocessing

OFFSET, scale = 100, None

@dataclasses.dataclass
class Row:
    value: int

def set_scale(value):
    global scale
    scale = value

def convert(row):
    print("converted", row.value)
    return Row(row.value * scale + OFFSET)

def main(method):
    context, rows = multiprocessing.get_context(method), [Row(1), Row(2)]
    with context.Pool(1, set_scale, (2,)) as pool:
        first = pool.map(convert, rows)
    with concurrent.futures.ProcessPoolExecutor(1, context, set_scale, (3,)) as pool:
        second = list(pool.map(convert, rows))
    return first == [Row(102), Row(104)], second == [Row(103), Row(106)]
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("place", ["own module", "local cell", "host's cell"])
def test_a_pool_runs_the_users_functions(box, shell, place, method, tmp_path, monkeypatch, capsys):
    if place == "own module":
        (tmp_path / "conversions.py").write_text(CODE)
        monkeypatch.syspath_prepend(tmp_path)
        sys.modules.pop("conversions", None)
        same = box.workers(0).call(importlib.import_module("conversions").main, method)
    elif place == "local cell":
        shell.run_cell(CODE)
        same = box.workers(0).call(shell.user_ns["main"], method)
    else:
        shell.run_cell_magic("tpu", "--workers 0 --fetch same", f"{CODE}\nsame = main({method!r})")
        same = shell.user_ns["same"]
    assert same == [(True, True)]
    assert capsys.readouterr().out.count("converted") == 4


def test_forked_workers_share_globals_that_no_pickle_could_carry(shell):
    cell = """
import multiprocessing, threading
lock, table = threading.Lock(), [7]
def look(_):
    with lock:
        return id(table)
with multiprocessing.get_context("fork").Pool(1) as pool:
    is_shared = pool.map(look, [0]) == [id(table)]
"""
    shell.run_cell_magic("tpu", "--workers 0 --fetch is_shared", cell)
    assert shell.user_ns["is_shared"] == [True]
    with pytest.raises(RemoteError, match=r"look cannot be sent .*lock.*modules\(\)"):
        shell.run_cell_magic("tpu", "--workers 0", cell.replace("fork", "spawn"))


def test_a_pool_serves_later_cells_and_the_start_method_can_be_set_again(shell):
    start = "import multiprocessing\nmultiprocessing.set_start_method('fork')\n"
    shell.run_cell_magic("tpu", "--workers 0", f"{start}pool = multiprocessing.Pool(1)")
    for factor in (2, 3):
        cell = f"{start}def times(x): return x * {factor}\ngot = pool.apply(times, [5])"
        shell.run_cell_magic("tpu", "--workers 0 --fetch got", cell)
        assert shell.user_ns["got"] == [5 * factor]
    shell.run_cell_magic("tpu", "--workers 0", "pool.terminate()")


def test_terminate_ends_a_child(box):
    def work():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        child.start()
        child.terminate()
        child.join(20)
        return child.exitcode

    assert box.call(work) == [-signal.SIGTERM] * 2


def test_a_call_may_parse_its_command_line_and_close_its_event_loop(box):
    def main():
        argparse.ArgumentParser().parse_args()
        events = asyncio.get_event_loop()
        events.run_until_complete(asyncio.sleep(0))
        events.close()
        return threading.current_thread() is threading.main_thread()

    assert [box.call(main), box.call(main)] == [[True, True]] * 2


def test_the_standard_streams_are_a_scripts(box, capsys):
    def work():
        print("first")
        subprocess.run(["echo", "second"], stdout=sys.stdout)
        os.write(1, b"not text: \xff\n")
        sys.stdout.buffer.write("é\n".encode())
        os.system("printf 'x%.0s' $(seq 100000); echo; echo last")

    box.workers(0).call(work)
    lines = [line.removeprefix("[0] ") for line in capsys.readouterr().out.splitlines()]
    assert lines[:4] == ["first", "second", "not text: \ufffd", "é"]
    assert lines[-1] == "last"
