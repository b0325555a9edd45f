"""Chips that another user holds, or has left files for."""

import re

import pytest

import tpukit
from tests.scenes import eventually, small

TAKE_THE_CHIPS = "flock --nonblock /tmp/libtpu_lockfile -c 'echo > /tmp/libtpu_lockfile'"


def test_the_remedies_for_another_users_process_and_files_work(system):
    with small() as tpu:
        tpu.run("sudo mkdir /tmp/tpu_logs")
        tpu.run("sudo systemd-run flock --no-fork /tmp/libtpu_lockfile sleep 600")
        eventually(lambda: tpu.probe()[0].chip_holders)
        tpu.run('mkdir -p "$TPU_LOG_DIR" && touch "$TPU_LOG_DIR/log"')

        with pytest.raises(tpukit.RemoteError, match=r"held by pid \d+ of root") as raised:
            tpu.run(f"{TAKE_THE_CHIPS} || ! echo 'The TPU is already in use' >&2")
        remedies = re.findall(r"run\('(.+?)'\)", raised.value.hint)
        assert len(remedies) == 3
        for remedy in remedies:
            tpu.run(remedy)
        assert tpu.run(TAKE_THE_CHIPS)[0].exit_code == 0
