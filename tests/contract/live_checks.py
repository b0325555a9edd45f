"""What `make test-live` tries beside the contract. Only `live.py` has the fixtures for these.

Each test creates one spot TPU, with a ttl. The cost notice counts on that.
"""

import time

import tpukit
from tests.contract import test_promises as promises

METRICS_SECONDS = 180
BUSY = """
import jax.numpy as jnp, jax
held = [jax.device_put(jnp.ones((2048, 2048)), each) for each in jax.local_devices()]
jax.block_until_ready([each @ each for each in held])
print("computing", flush=True)
while True:
    jax.block_until_ready([each @ each for each in held])
"""


def outputs(results):
    return [each.stdout.strip() for each in results]


def shows_work(table):
    """pandas would skip the missing figures, and so find a table of nothing else true."""
    return table[["hbm_used", "duty_cycle"]].fillna(0).gt(0).all(axis=None)


def test_a_workdir_arrives_and_follows_an_edit(left, spot, type, tmp_path):
    hosts, folder = promises.host_count(type), tmp_path / "project"
    folder.mkdir()
    (folder / "main.py").write_text("print('first')")
    with spot.workdir(folder) as tpu:
        assert outputs(tpu.run("python main.py")) == ["first"] * hosts
        (folder / "main.py").write_text("print('the second')")
        assert outputs(tpu.run("python main.py")) == ["the second"] * hosts
    assert left() == []


def test_metrics_show_a_program_that_holds_the_chips(left, spot, type, jax_package):
    with spot.pip(jax_package) if jax_package else spot as tpu:
        job = tpu.submit(["python", "-c", BUSY] if jax_package else "echo computing; sleep 600")
        until = time.monotonic() + METRICS_SECONDS
        while not (shows_work(table := tpu.metrics()) and "computing" in job.logs()):
            is_running = job.status == "running"
            assert is_running, job.logs()
            assert time.monotonic() < until, f"No figures came:\n{table}\n{job.logs()}"
            time.sleep(1)
        job.cancel()  # The end of the block would wait for it.
        assert table.worker.nunique() == promises.host_count(type)
        assert (table.hbm_used <= table.hbm_total).all()
        assert (table.duty_cycle <= 100).all()
    assert left() == []


def test_a_ttl_expires_and_the_cloud_deletes_the_tpu(left, hosts, spot, name):
    promises.test_the_ttl_deletes_it_with_no_help_from_this_machine(left, hosts, spot)
    life = tpukit.history().query("name == @name").iloc[-1]
    # This machine's guard steps in for a watchdog that fails, which must not count as a pass.
    assert "tpukit deleted it" not in str(life.reason)
    assert life.outcome == "ttl"


def test_the_hosts_copy_outputs_to_a_bucket(left, spot, type, folder, stored):
    with spot.bucket(str(folder)).outputs("out") as tpu:
        assert set(outputs(tpu.run("echo $TPUKIT_BUCKET"))) == {str(folder)}
        tpu.run("echo 0.42 > out/loss.txt")
    assert stored("loss.txt") == [b"0.42\n"] * promises.host_count(type)
    assert left() == []


def test_commands_and_files_go_through_iap(left, spot, type, tmp_path):
    (tmp_path / "word.txt").write_text("hello")
    with spot.ssh(iap=True) as tpu:
        tpu.upload(tmp_path / "word.txt")
        assert outputs(tpu.run("cat word.txt")) == ["hello"] * promises.host_count(type)
    assert left() == []
