"""What a call costs the client, with large arguments and with several hosts."""

import os
import tracemalloc
import zlib

import numpy as np
import pytest

import tpukit
from tests.hosts.sshd import Source, eventually
from tests.hosts.test_limits import script
from tests.hosts.test_spread import after
from tests.link import slow_link
from tpukit._hosts.files import spread
from tpukit._hosts.preemption import NoticeWatch
from tpukit._hosts.python import staging
from tpukit._hosts.ssh import scripts
from tpukit.errors import PreemptedError

MEGABYTE = 10**6


def leftovers(servers):
    return [path for each in servers for path in each.home.glob(".tpukit/engine/arguments-*")]


def test_an_argument_is_held_once_and_sent_once(cloud):
    import jax.numpy as jnp

    def double(value):
        value *= 2  # What arrives can be written to.
        return float(value[-1])

    size, noise = 12 * MEGABYTE, os.urandom(3 * MEGABYTE)
    with slow_link(0, 10_000) as link, tpukit.tpu("v6e-16") as tpu:
        tpu.call(int)
        before = link.up
        assert tpu.call(zlib.crc32, noise) == [zlib.crc32(noise)] * 4
        assert len(noise) < link.up - before < 1.2 * len(noise)
        for value in (np.ones(size // 8), np.ones(size // 4)[::2], jnp.ones(size // 2, "bfloat16")):
            tracemalloc.start()
            try:
                assert tpu.call(double, value) == [2.0] * 4
                assert tracemalloc.get_traced_memory()[1] < 1.5 * size
            finally:
                tracemalloc.stop()


def test_a_large_argument_arrives_however_its_file_fares(box, servers, monkeypatch):
    noise = os.urandom(3 * MEGABYTE)
    expected, stage, staged = [zlib.crc32(noise)] * 2, staging.stage, []
    hooks = {"before": str, "after": str}

    async def watched(links, tag, *more):
        hooks["before"](tag)
        arrived = await stage(links, tag, *more)
        staged.append({link.worker for link in arrived})
        hooks["after"](tag)
        return arrived

    def file(worker, tag):
        return servers[worker].home / f".tpukit/engine/arguments-{tag}"

    box.call(int)
    monkeypatch.setattr(staging, "stage", watched)
    file(1, "of-an-interrupted-call").touch()
    assert box.call(zlib.crc32, noise) == expected
    assert not leftovers(servers)

    hooks["after"] = lambda tag: file(1, tag).unlink()  # As another client's call would.
    assert box.call(zlib.crc32, noise) == expected

    hooks["before"] = lambda tag: file(0, tag).mkdir()  # Worker 0 cannot write its file.
    assert box.call(zlib.crc32, noise) == expected
    assert staged == [{0, 1}, {0, 1}, {1}]


def test_hosts_that_cannot_reach_each_other_take_turns(
    connect, start_sshd, through_iap, monkeypatch
):
    """Otherwise SSH holds 2.6 MB for each host, which is most of a large argument on 64 hosts."""
    if through_iap:
        pytest.skip("The slow link is a route of its own.")
    monkeypatch.setattr(spread, "_pairs", lambda links: [])
    monkeypatch.setattr(spread, "_COPIES_AT_ONCE", 1)
    noise = os.urandom(6 * MEGABYTE)
    with slow_link(0, 160):
        box = connect(Source([start_sshd() for _ in range(4)]))
        box.call(int)
        tracemalloc.start()
        try:
            assert box.call(zlib.crc32, noise) == [zlib.crc32(noise)] * 4
            assert tracemalloc.get_traced_memory()[1] < 7 * MEGABYTE
        finally:
            tracemalloc.stop()


def test_a_transfer_outlives_a_dropped_connection_but_not_a_host(box, source, servers, monkeypatch):
    def die():
        source.lost = PreemptedError("It is gone.")
        servers[0].close()

    noise = os.urandom(12 * MEGABYTE)
    box.call(int)
    after(monkeypatch, 6 * MEGABYTE, servers[0].disconnect)
    assert box.call(zlib.crc32, noise) == [zlib.crc32(noise)] * 2
    after(monkeypatch, 6 * MEGABYTE, die)
    with pytest.raises(PreemptedError):
        box.call(len, noise)
    eventually(lambda: not leftovers(servers[1:]))


def test_a_spot_host_says_at_once_that_no_notice_came(cloud, monkeypatch):
    """Without its answer, all work would still succeed, but only after a timeout."""
    ask, answers = NoticeWatch._ask_listener, []

    async def recorded(watch, link):
        answers.append(await ask(watch, link))
        return answers[-1]

    monkeypatch.setattr(NoticeWatch, "_ask_listener", recorded)
    with tpukit.tpu("v6e-4").spot() as tpu:
        eventually(lambda: tpu.run("sleep 0.4") and answers.count(True) >= 2)


def test_python_that_cannot_read_staged_arguments_gets_them_directly(box, servers, monkeypatch):
    """As one that an earlier tpukit has left running."""
    source, noise = scripts.source, os.urandom(3 * MEGABYTE)

    def earlier(name):
        text = source(name).replace('"reads_staged": True,', "")
        return text.replace('settings.get("is_staged")', "False")

    monkeypatch.setattr(scripts, "source", earlier)
    assert box.call(zlib.crc32, noise) == [zlib.crc32(noise)] * 2
    assert not leftovers(servers)


def test_a_call_takes_few_descriptors_and_no_thread_for_each_host(cloud):
    tpukit.tpu("v6e-32").name("a").create()
    said = script(
        """
        import psutil, resource, threading, tpukit
        # An eighth of the hosts of a v6e-256, under an eighth of the usual limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        tpu, process = tpukit.attach("a"), psutil.Process()
        for count in (2, 8):
            assert tpu.workers(range(count)).call(int) == [0] * count
            # asyncio's pool of threads has a fixed size.
            pooled = sum(each.name.startswith("asyncio_") for each in threading.enumerate())
            print(process.num_fds(), process.num_threads() - pooled)
        """,
        cloud,
    )
    few_files, few_threads, files, threads = map(int, said.split()[:4])
    assert files - few_files <= 2 * 6
    assert threads <= few_threads
