"""The commands that work on a TPU, as a shell and a script see them."""

import contextlib
import json
import os
import pty
import shlex
import signal
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

import tpukit
from tests.core.test_cli import TPUKIT, call
from tests.dashboard.test_runs_tab import store
from tests.scenes import A, eventually, foreign_node, names, small
from tpukit._cli import app, main

AWKWARD = ["--zone", "a b", "$(echo c)", "*", "", "--", "it's", "é"]
SHOW_WORDS = "import json, sys; print(json.dumps(sys.argv[1:]))"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def variables(cloud):
    return os.environ | cloud.environment() | {"TPUKIT_HOME": str(cloud.folder / "tpukit")}


def start(cloud, *words, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([*TPUKIT, *words], env=variables(cloud), **options)


def test_version():
    assert call("--version").stdout == f"tpukit {tpukit.__version__}\n"


def test_status_ls_and_extend_agree_with_the_handle(sim):
    tpu = small().name("dev").spot().ttl("1h").create()
    deadline = tpu.expires_at + timedelta(hours=2)
    assert f"{deadline:%H:%M}" in call("extend", "dev", "2h").stdout
    found = json.loads(call("status", "dev", "--json").stdout)
    assert (found["state"], found["expires_at"]) == ("READY", deadline.isoformat())
    assert [each["ip_address"] for each in found["endpoints"]] == [tpu.ip_address]
    assert "READY, HEALTHY" in call("status", "dev").stdout
    header, row = call("ls").stdout.splitlines()
    assert row[header.index("TIER") :] == "spot"


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("run dev -- hostname", "tpukit exec dev -- COMMAND"),
        (f"run v6e-4 --name dev --zone {A} -- hostname", "tpukit exec dev -- COMMAND"),
        ("run v6e-4 --env hunter2 -- hostname", "NAME=VALUE"),
        ("up v6e-4 --workdir . --no-wait", "leave out --no-wait"),
        ("run v6e-4 --detach --ttl 1h -- hostname", "--bucket"),
        ("run v6e-4 --detach --workdir . --upload .. -- hostname", "only the files of --workdir"),
        ("status typo", "no TPU or run named"),
        ("status a-vm", "--kind instance"),
        ("cp gs://lab/data dev:", "gcloud storage cp"),
        ("exec dev --workers 1 -- hostname", "workers 0 to 0"),
        ("exec dev --workers= -- hostname", "not a list of workers"),
    ],
)
def test_a_slip_gets_advice_and_changes_nothing(sim, words, advice):
    small().name("dev").create()
    with pytest.raises(tpukit.TpukitError, match=advice) as caught:
        call(*words.split())
    assert "hunter2" not in str(caught.value)
    assert names(sim.nodes()) == ["dev"]


@pytest.mark.parametrize(
    "words",
    [
        "run v6e-4",
        "run v6e-4 ls",
        "run v6e-4 go.sh",
        "run v6e-4 -- trian.py",
        "run v6e-4 -- python train.py",
        "run v6e-4 -- 'python train.py --steps 1'",
        "run v6e-4 -- ./go.sh",
        "exec a",
        "exec a --job j -- ls",
        "cp a b",
        "cp a:x b:y",
        "run v6e-4 --detach --emulator -- ls",
        "run v6e-4 --detach --timeout 1h -- ls",
    ],
)
def test_wrong_usage_exits_with_2_before_any_call(sim, words):
    write("train.py", "")
    write("go.sh", "")
    assert (call(*shlex.split(words)).exit_code, sim.calls) == (2, [])


def test_exec_and_cp_on_several_hosts(cloud):
    write("lab/say.py", "import os; print('first', os.environ['SEED'])")
    call("up", "v6e-16", "--name", "dev", "--env", "SEED=a=b", "--setup", "echo up > ~/made")
    done = call("exec", "dev", "--workers", "0,2-3", "--", "python", "-c", SHOW_WORDS, *AWKWARD)
    assert sorted(done.stdout.splitlines()) == [f"[{n}] {json.dumps(AWKWARD)}" for n in (0, 2, 3)]

    def on_one(*words):
        return call("exec", "dev", "--workers", "1", *words)

    assert on_one("--", "cat made | tr u U").stdout == "[1] Up\n"
    assert on_one("--", "A=1 2", "printenv", "A").stdout == "[1] 1 2\n"
    failed = on_one("--", "printf 'o%s\\n' nce >&2; exit 7")
    assert (failed.exit_code, failed.stdout, failed.stderr.count("once")) == (7, "", 1)
    assert on_one("--", "no-such-program", "x").exit_code == 127
    assert on_one("--", "kill -9 $$").exit_code == 137

    assert on_one("--workdir", "lab", "--", "python", "say.py").stdout == "[1] first a=b\n"
    write("lab/say.py", "print('edited')")
    assert on_one("--workdir", "lab", "--", "python", "say.py").stdout == "[1] edited\n"
    assert on_one("--", "cat made; echo $SEED").stdout == "[1] up\n[1] a=b\n"

    write("my data/a:b", "1")
    write("my data/.gitignore", "big")
    write("my data/big", "2")
    call("cp", "my data", "dev:.")
    call("cp", "dev:my data", "all")
    assert sorted(map(str, Path("all").glob("*/[ab]*"))) == [
        f"all/worker-{n}/a:b" for n in range(4)
    ]
    call("cp", "my data", "dev:whole", "--no-ignore")
    call("cp", "dev:whole", ".", "--workers", "3")
    call("cp", "dev:~/made", "new/", "--workers", "3")
    assert (Path("whole/big").read_text(), Path("new/made").read_text()) == ("2", "up\n")


def test_jobs_are_submitted_listed_followed_and_cancelled(cloud):
    small().name("dev").create()
    assert call("jobs", "dev", "--json").stdout == "[]\n"
    with pytest.raises(tpukit.NotFoundError, match="--detach"):
        call("logs", "dev")
    sent = call("exec", "dev", "--zone", A, "--detach", "--", "seq 3\nexit 3 # \x1b[2J")
    bad, advice = sent.stdout.strip(), sent.stderr.partition("To follow it: tpukit ")[2].split()
    assert advice[-2:] == ["--zone", A]
    followed = call(*advice)
    assert (followed.exit_code, followed.stdout) == (3, "[0] 1\n[0] 2\n[0] 3\n")
    for name in ("one", "two"):
        call("exec", "dev", "--detach", "--job", name, "--", "sleep", "600")
    assert call("logs", "dev", bad, "--lines", "1").stdout == "[0] 3\n"
    with pytest.raises(tpukit.ConflictError, match="'one', 'two'"):
        call("cancel", "dev")
    with pytest.raises(tpukit.NotFoundError, match="'one', 'two'"):
        call("cancel", "dev", "three")
    call("cancel", "dev", "one")
    rows = json.loads(call("jobs", "dev", "--json").stdout)
    assert [row["status"] for row in rows] == ["failed", "cancelled", "running"]
    assert (rows[0]["exit_code"], rows[2]["exit_code"]) == (3, None)
    call("cancel", "dev")
    assert call("logs", "dev", "two", "-f").exit_code == 1
    table = call("jobs", "dev").stdout
    assert (len(table.splitlines()), table.count("cancelled"), "2J" in table) == (4, 2, True)


def test_run_takes_a_command_or_a_script_in_the_folder_and_brings_outputs_back(cloud):
    write(
        "lab/bin/train.py",
        "import os; os.makedirs('out', exist_ok=True); open('out/a', 'w').write(__file__); exit(4)",
    )
    flags = ["--workdir", "lab", "--outputs", "out=results"]
    assert call("run", "v6e-4", "lab/bin/train.py", *flags).exit_code == 4
    (kept,) = Path("results").rglob("a")
    assert kept.read_text().endswith("bin/train.py")
    done = call("run", "v6e-4", "--", "python", "-c", SHOW_WORDS, *AWKWARD)
    assert done.stdout == f"[0] {json.dumps(AWKWARD)}\n"
    assert cloud.nodes() == []


def test_run_keeps_its_released_meaning_for_a_bare_script_and_a_name_in_another_zone(cloud):
    small().name("dev").create()
    write("show", SHOW_WORDS)
    done = call("run", "v6e-4", "--name", "dev", "--", "show", "-x")
    assert (done.stdout, "tpukit exec dev --" in done.stderr) == ('[0] ["-x"]\n', True)
    assert tpukit.attach("dev").zone == A
    write("bin/show", f"#!/usr/bin/env python3\n{SHOW_WORDS}")
    Path("bin/show").chmod(0o755)
    assert call("run", "v6e-4", "--", "bin/show", "-x").stdout == '[0] ["-x"]\n'


def test_exec_with_a_folder_keeps_the_specs_package_index(cloud):
    index = "http://127.0.0.1:9/private"
    small().name("dev").pip(f"--index-url {index}").create()
    for host in ("first", "second"):
        write("lab/requirements.txt", f"--trusted-host {host}")
        done = call("exec", "dev", "--workdir", "lab", "--", "cat ~/.tpukit/sources.json")
        sources = json.loads(done.stdout.removeprefix("[0] "))
        assert (sources["index"], sources["trusted"]) == (index, [host])


def test_a_recovered_run_does_not_see_later_edits(cloud):
    write("src/model.py", "WORD = 'first'")
    write("train.py", "import time, src.model as m; print(m.WORD); time.sleep(600)")
    words = ["run", "v6e-4", "train.py", "--upload", "src", "--spot", "--recover", "--name", "r"]
    with start(cloud, *words, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout.readline() == "[0] first\n"
            write("src/model.py", "WORD = 'half edited'")
            write("train.py", "print('half edited')")
            cloud.preempt("r")
            assert process.stdout.readline() == "[0] first\n"
        finally:
            process.send_signal(signal.SIGINT)
    assert (process.returncode, cloud.nodes()) == (130, [])


def test_a_run_that_is_terminated_brings_its_outputs_back(cloud):
    command = "mkdir -p out; echo 0.5 > out/loss; echo saved; sleep 600"
    words = ["run", "v6e-4", "--outputs", "out=results", "--", command]
    with start(cloud, *words, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout.readline() == "[0] saved\n"
        finally:
            process.terminate()
    assert [each.read_text() for each in Path("results").rglob("loss")] == ["0.5\n"]
    assert process.returncode == 143
    eventually(lambda: cloud.nodes() == [], seconds=60)


def test_an_exec_that_is_cut_short_stops_its_command(cloud):
    small().name("dev").create().run("true")
    endings = {
        130: lambda process: process.send_signal(signal.SIGINT),
        129: lambda process: process.send_signal(signal.SIGHUP),
        141: lambda process: process.stdout.close(),
    }
    words = ["exec", "dev", "--", "while echo $$; do sleep 0.1; done"]
    with contextlib.ExitStack() as stack:
        # Under nohup, the children would ignore the signal too.
        stack.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_DFL))
        processes = {code: stack.enter_context(start(cloud, *words)) for code in endings}
        for process in processes.values():
            stack.callback(process.kill)
        for code, process in processes.items():
            remote = psutil.Process(int(process.stdout.readline().split()[1]))
            endings[code](process)
            assert (process.stderr.read(), process.wait()) == ("", code)
            remote.wait(30)


def test_down_asks_only_at_a_terminal_and_only_about_what_tpukit_did_not_create(sim, monkeypatch):
    def down(answer, *words):
        """With no answer, standard input is closed."""
        outer, inner = pty.openpty()
        os.write(outer, answer or b"")
        with (
            open(outer, "rb"),
            open(inner) as keys,
            open(inner, "w", closefd=False) as screen,
            monkeypatch.context() as patch,
        ):
            patch.setattr(sys, "stdin", answer and keys)
            patch.setattr(sys, "stderr", screen)
            patch.setattr(sys, "argv", ["tpukit", "down", *words])
            with pytest.raises(SystemExit) as leaving:
                main()
        return leaving.value.code

    for name in ("a", "b", "c", "d"):
        foreign_node(sim, name, A)
    small().name("mine").create()
    assert down(b"\n", "mine", "a") == 1
    assert names(sim.nodes()) == ["a", "b", "c", "d", "mine"]
    assert [down(b"n\n", "mine"), down(b"y\n", "a"), down(b"n\n", "b", "-y")] == [0, 0, 0]
    assert [down(None, "c"), call("down", "d").exit_code] == [0, 0]
    assert sim.nodes() == []


def completed(line):
    asked = {"COMP_WORDS": f"tpukit {line}", "COMP_CWORD": str(len(line.split(" ")))}
    asked["_TPUKIT_COMPLETE"] = "complete_bash"
    return CliRunner().invoke(app, env=asked, prog_name="tpukit").stdout.split()


def test_bash_completes_names_and_stays_silent_on_failure(cloud):
    asked = {"_TPUKIT_COMPLETE": "source_bash"}
    source = CliRunner().invoke(app, env=asked, prog_name="tpukit").stdout

    def complete(line, **changes):
        words = ["tpukit", *line.split(" ")]
        script = f"""{source}
            COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1}
            _tpukit_completion tpukit; echo "${{COMPREPLY[@]}}"
        """
        path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        done = subprocess.run(
            ["bash", "-c", script],
            env=variables(cloud) | path | changes,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.stderr == ""
        return done.stdout.split()

    small().name("dev").create()
    calls = len(cloud.calls)
    assert (complete("exec d"), len(cloud.calls)) == (["dev"], calls)
    assert complete("down d", TPUKIT_ENDPOINT="nonsense") == []
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert (
            complete("logs ", TPUKIT_ENDPOINT=f"http://127.0.0.1:{silent.getsockname()[1]}") == []
        )


def test_names_complete_from_the_ledger_then_google_then_the_buckets(sim, monkeypatch):
    monkeypatch.setattr("tpukit._cli.completion._PATIENCE_SECONDS", 60)
    foreign_node(sim, "theirs", A)
    small().name("dev").create()
    sim.add_bucket("lab", "us-east5")
    store(sim, "pretrain", outcome="failed", ended=sim.clock.now())
    assert (completed("cp a d"), completed("ssh t")) == (["dev:"], ["theirs"])
    assert (completed("logs p"), completed("ssh p")) == (["pretrain"], [])
