"""Uploads over a laptop's network: 50 ms to each host, and 20 Mbit/s that all hosts share."""

import contextlib
import io
import os
import random
import shlex
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import tpukit
from tests.benchmarks.reporting import against
from tests.benchmarks.server import emulator
from tests.link import slow_link

FILES = 10_000
MEGABYTES = 100


def measured(link, work):
    """The seconds that it takes, and a sentence with those and the bytes sent."""
    before, start = link.up, time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        work()
    seconds = time.perf_counter() - start
    return seconds, f"{seconds:.2f} s for {(link.up - before) / 1e6:.2f} MB"


def small_files(folder, link):
    """Of 100 to 2,000 bytes that do not compress, so that compression gains tpukit nothing."""
    tree, chance = folder / "tree", random.Random(0)
    for number in range(FILES):
        path = tree / f"package_{number // 100}" / f"module_{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(chance.randbytes(chance.randint(100, 2000)))
    with tpukit.tpu("v6e-4").ttl("1h").name("small") as tpu:
        (folder / "config").write_text(tpu.ssh_config())
        tpu.run("mkdir theirs")
        ssh = shlex.join(["ssh", "-F", str(folder / "config"), "small", "tar -xf - -C theirs"])
        tar = f"tar -cf - tree | {ssh}"
        theirs, peer = measured(link, lambda: subprocess.check_call(tar, shell=True, cwd=folder))
        first = measured(link, lambda: tpu.upload(tree))
        again = measured(link, lambda: tpu.upload(tree))
        tpu.run("diff -r tree theirs/tree")
    for what, (ours, detail), target in [("", first, 1.2), (", unchanged", again, 0.2)]:
        what = f"Upload of {FILES:,} small files{what}, beside tar over OpenSSH"
        against(what, ours / theirs, target, f"{detail}, and {peer}.")


def many_hosts(folder, link):
    data = folder / "data"
    data.write_bytes(os.urandom(MEGABYTES * 10**6))
    with tpukit.tpu("v6e-64").ttl("1h") as tpu:
        assert len(tpu.run("true")) == 16
        one, alone = measured(link, lambda: tpu.workers(0).upload(data, "alone"))
        every, detail = measured(link, lambda: tpu.upload(data))
        tpu.run(f"cmp data {shlex.quote(str(data))}")
    what = f"Upload of {MEGABYTES} MB to 16 hosts, beside one host"
    against(what, every / one, 1.5, f"{detail}, and {alone}.")


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TPUKIT_HOME=f"{folder}/home"),
        emulator(),
        slow_link() as link,
    ):
        small_files(Path(folder), link)
        many_hosts(Path(folder), link)
        time.sleep(5)  # The guard retires once it has seen its ledger empty.


if __name__ == "__main__":
    main()
