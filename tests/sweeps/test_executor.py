import asyncio
import os
import signal
import sys
import threading
import time
from concurrent.futures import CancelledError, Executor, as_completed, wait
from pathlib import Path

import pytest

import tpukit
from tests.scenes import A, B, creates, eventually, everything, small
from tests.teardown.owners import Owners
from tpukit._runs import dispatcher

spot = small().zones(A).spot()
PATIENCE = 120


def gated(folder):
    """A task that names its TPU in a file, and ends once the test has made the file `go-NAME`."""

    def task(name):
        print("this is", name)
        Path(folder, f"part-{name}").write_text(os.environ["HOME"])
        Path(folder, f"part-{name}").rename(Path(folder, name))
        while not Path(folder, f"go-{name}").exists():
            time.sleep(0.05)
        return name

    return task


def tpu_of(cloud, started):
    eventually(started.exists)
    names = [node["name"].rpartition("/")[2] for node in cloud.nodes() if node["state"] == "READY"]
    return next(name for name in names if str(cloud.host_folder(name)) == started.read_text())


def test_no_task_harms_the_next_one_whose_python_got_ready_meanwhile(cloud, capsys):
    def spare():
        (pipe,) = Path.home().glob(".tpukit/engine/spare-*")
        return int(pipe.name.rpartition("-")[2])

    def leaves_state():
        os.environ["LEFT"] = "over"
        return spare()

    def looks_around():
        os.kill(spare(), signal.SIGKILL)
        return os.getppid(), os.environ.get("LEFT"), {"jax", "numpy"} & set(sys.modules)

    def tells_a_secret():
        raise ValueError(os.environ["KEY"])

    with tpukit.executor(small().secrets(KEY="hunter2-hunter2")) as pool:
        assert isinstance(pool, Executor)
        first, clean = pool.submit(leaves_state), pool.submit(looks_around)
        given = [1, 2]
        without_spare = pool.submit(sum, given)
        given.clear()
        crashed, secret = pool.submit(os._exit, 3), pool.submit(tells_a_secret)
    assert (clean.result(), without_spare.result()) == ((first.result(), None, set()), 3)
    assert "exited with code 3" in str(crashed.exception())
    assert isinstance(secret.exception(), tpukit.RemoteError)
    shown = capsys.readouterr().err
    assert "hunter2" not in f"{secret.exception()} {shown}"
    assert "task 3 failed" in shown
    assert "5 tasks: 3 done, 2 failed." in shown
    assert (len(creates(cloud)), everything(cloud)) == (1, [])


def test_a_preempted_task_runs_elsewhere_and_nothing_waits_for_work_that_is_gone(
    cloud, tmp_path, capsys
):
    task = gated(tmp_path)
    with tpukit.executor(spot.name("lr").queued(), tpus=5) as pool:
        futures = [pool.submit(task, name) for name in "ab"]
        pool.shutdown(wait=False)
        lost, kept = tpu_of(cloud, tmp_path / "a"), tpu_of(cloud, tmp_path / "b")
        assert {lost, kept} == {"lr-1", "lr-2"}
        cloud.stockout()
        (tmp_path / "a").unlink()
        cloud.preempt(lost)
        eventually(lambda: len(creates(cloud)) == 3)
        (tmp_path / "go-b").touch()
        assert tpu_of(cloud, tmp_path / "a") == kept
        eventually(lambda: len(cloud.queued_resources()) == 1)
        completed = as_completed(futures)  # Those that are done already come in any order.
        assert next(completed).result() == "b"
        (tmp_path / "go-a").touch()
        assert [each.result() for each in completed] == ["a"]
    assert (len(creates(cloud)), everything(cloud)) == (3, [])
    assert "[task 0][0] this is a\n" in capsys.readouterr().out


def test_a_driver_keeps_its_tpu_until_it_pauses_and_the_next_tpu_gets_the_same_code(
    cloud, monkeypatch, tmp_path
):
    (tmp_path / "code").mkdir()
    (code := tmp_path / "code" / "version").write_text("first")

    async def drive(pool):
        run = asyncio.get_running_loop().run_in_executor
        return await run(pool, abs, -await run(pool, abs, -2))

    with tpukit.executor(spot.workdir(code.parent), tpus=3) as pool:
        code.write_text("edited")
        assert asyncio.run(drive(pool)) == 2
        assert len(creates(cloud)) == 1
        monkeypatch.setattr(dispatcher, "_LINGER_SECONDS", 0.1)
        eventually(lambda: everything(cloud) == [])
        assert list(pool.map(Path.read_text, [Path("version")])) == ["first"]
    assert not list(cloud.folder.rglob("tpukit-frozen-files"))
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)


def test_the_tpu_that_quota_allows_does_all_the_work_until_someone_deletes_it(cloud, tmp_path):
    cloud.quota(4)
    with tpukit.executor(spot, tpus=2) as pool:
        futures = [pool.submit(gated(tmp_path), name) for name in "abc"]
        (tmp_path / "go-a").touch()
        tpukit.attach(tpu_of(cloud, tmp_path / "b")).delete()
        assert not wait(futures, PATIENCE).not_done
        futures.append(pool.submit(abs, 1))
    assert futures[0].result() == "a"
    assert [type(each.exception()) for each in futures[1:]] == [tpukit.NotFoundError] * 3
    assert (len(cloud.history()), everything(cloud)) == (1, [])


def test_ctrl_c_interrupts_tasks_and_all_tpus_had_the_first_ones_bucket(cloud, tmp_path):
    cloud.add_bucket("east", "us-east5")
    cloud.add_bucket("west", "europe-west4")
    spec = spot.zones(A, "europe-west4-a", B).bucket("gs://east/x").bucket("gs://west/x")
    cloud.fail_late(8, f'There is no more capacity in the zone "{A}"', zone=A, times=1)
    spec = spec.keep_on_error("1h")
    with pytest.raises(KeyboardInterrupt), tpukit.executor(spec, tpus=2) as pool:  # noqa: PT012
        futures = [pool.submit(gated(tmp_path), name) for name in "abc"]
        eventually(lambda: (tmp_path / "a").exists() and (tmp_path / "b").exists())
        assert ["/europe-west4-a/" in node["name"] for node in cloud.nodes()] == [True, True]
        raise KeyboardInterrupt
    assert [type(each.exception()) for each in futures[:2]] == [CancelledError] * 2
    assert futures[2].cancelled()
    assert everything(cloud) == []


@pytest.mark.parametrize(("ending", "finishes"), [("", True), ("1 / 0", False)])
def test_a_script_that_never_shuts_its_executor_down_leaves_nothing(
    cloud, tmp_path, ending, finishes
):
    result = tmp_path / "result"
    with Owners(cloud, tmp_path / "home") as owners:
        submit = f"tpukit.executor(small).submit(os.mkdir, {str(result)!r})"
        owners.script(f"{submit}\n{ending}").wait(PATIENCE)
        assert (result.exists(), everything(cloud)) == (finishes, []), owners.read("stderr.log")


def test_each_task_starts_its_own_jax_cluster_also_after_one_host_left_a_collective(cloud):
    class Diverged(Exception):
        pass

    def total(fails):
        import jax
        from jax.experimental.multihost_utils import process_allgather

        jax.distributed.initialize()
        process_allgather(0)
        if fails and jax.process_index() == 1:
            raise Diverged("at step 7")
        return os.environ["TPUKIT_WORKER"], int(process_allgather(jax.process_index() + 1).sum())

    with tpukit.executor(tpukit.tpu("v5p-16").zones(A)) as pool:
        failed, after = pool.submit(total, True), pool.submit(total, False)
    with pytest.raises(Diverged, match="at step 7") as caught:
        failed.result()
    assert (caught.value.__cause__.worker, after.result()) == (1, ("0", 3))


def test_the_ttl_ends_a_task_and_no_new_tpu_is_made_for_the_rest(cloud):
    with tpukit.executor(spot.ttl("5s")) as pool:
        futures = [pool.submit(time.sleep, 600) for _ in range(2)]
    assert all("ttl" in str(each.exception()) for each in futures)
    assert (len(creates(cloud)), everything(cloud)) == (1, [])


def test_a_task_runs_again_after_maintenance_and_a_notice_and_its_outputs_arrive(cloud, tmp_path):
    def task():
        if not (tmp_path / "first").exists():
            (tmp_path / "first").touch()
            time.sleep(600)
        if (tmp_path / "saved").exists():
            Path("out/model").write_text("weights")
            return "complete"
        signal.signal(signal.SIGTERM, lambda *_: (tmp_path / "saved").touch())
        (tmp_path / "started").touch()
        while not (tmp_path / "saved").exists():
            time.sleep(0.05)
        return "cut short"

    spec = spot.name("n").outputs("out", to=tmp_path / "results").idle_timeout("1h")
    with tpukit.executor(spec) as pool:
        future = pool.submit(task)
        eventually((tmp_path / "first").exists)
        cloud.maintenance("n", duration=2)
        eventually((tmp_path / "started").exists)
        cloud.preempt("n", notice=600)
        eventually((tmp_path / "saved").exists)
        cloud.preempt("n")
    assert (future.result(), len(creates(cloud))) == ("complete", 2)
    assert [each.read_text() for each in tmp_path.glob("results/*/worker-0/model")] == ["weights"]


def test_a_failed_set_up_fails_the_futures_without_a_tpu_for_each(cloud):
    with tpukit.executor(spot.setup("echo no such package; exit 3")) as pool:
        futures = [pool.submit(abs, n) for n in range(3)]
    assert all("no such package" in str(each.exception()) for each in futures)
    assert (len(creates(cloud)), everything(cloud)) == (1, [])


def test_cancelling_the_tasks_withdraws_their_requests(sim):
    sim.stockout()
    pool = tpukit.executor(spot.queued(), tpus=3)
    futures = [pool.submit(abs, n) for n in range(2)]
    eventually(lambda: len(sim.queued_resources()) == 2)
    assert futures[0].cancel()
    assert wait(futures[:1], 0).done == {futures[0]}
    pool.shutdown(cancel_futures=True)
    assert futures[1].cancelled()
    assert (len(creates(sim)), everything(sim)) == (2, [])


def test_a_spec_that_is_refused_fails_every_future(sim):
    sim.stockout()
    with tpukit.executor(spot, tpus=2) as pool:
        futures = [pool.submit(abs, n) for n in range(5)]
    assert {type(each.exception()) for each in futures} == {tpukit.CapacityError}
    assert everything(sim) == []


def test_bad_input_creates_nothing(sim):
    for spec, tpus in [("v6e-4", 1), (spot, 0), (spot, "2"), (spot.name("n" * 63), 2)]:
        with pytest.raises(tpukit.InvalidSpecError):
            tpukit.executor(spec, tpus)
    with sim.session().executor(spot) as pool:
        assert "cannot be sent" in str(pool.submit(id, threading.Lock()).exception())
        assert "is a function" in str(pool.submit("ls").exception())
    assert creates(sim) == []
