"""Kills owners at random points, under random faults, and looks for what is left.

Run many rounds with ``python -m tests.teardown.kills ROUNDS [FIRST_SEED]``.
"""

import collections
import contextlib
import os
import random
import signal
import sqlite3
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tpukit
from tests import conftest  # noqa: F401  (its switches keep a run outside pytest on loopback)
from tests.scenes import A, B, C, api, eventually, everything, foreign_node
from tests.teardown.owners import Owners, kill_group

SPECS = {
    "node": "small.spot()",
    "failover": "small.zones(B, A)",
    "queued": "small.queued().spot()",
    "race": "small.zones(A, B).queued().ttl('1h')",
    "multislice": "small.slices(2)",
    "compute TPU": "small.via('compute').spot()",
    "compute slice": "tpukit.tpu('v6e-16').zones(A).via('compute').spot()",
    "instance": "tpukit.instance('e2-medium').zones(A)",
    "reservation": "tpukit.reservation('n2-standard-4').zones(A)",
    "node pool": "tpukit.node_pool('cluster')",
    "TPU7x pool": "tpukit.node_pool('cluster').tpu('tpu7x-16')",
}
SIGNALS = {
    "SIGTERM": signal.SIGTERM,
    "SIGHUP": signal.SIGHUP,
    "SIGINT": signal.SIGINT,
    "SIGKILL": signal.SIGKILL,
}
DEATHS = (*SIGNALS, "group SIGKILL", "group SIGKILL", "kernel restart")
NAME = "victim"


def play(seed, kind=None, death=None, keep=None):
    """One round. Raises on a leak, a duplicate or a harmed bystander.

    With `keep`, the owner calls create(), and the same cell is run again after its death.
    """
    chance = random.Random(seed)
    kind, death = kind or chance.choice(list(SPECS)), death or chance.choice(DEATHS)
    keep = chance.random() < 0.25 if keep is None else keep
    spec = f"{SPECS[kind]}.name({NAME!r})"
    with (
        tempfile.TemporaryDirectory() as folder,
        tpukit.emulator.Emulator(startup_scripts=False) as cloud,
        Owners(cloud, Path(folder)) as owners,
    ):
        bystanders = _set_the_scene(cloud, chance, kind)
        block = f"with {spec}: time.sleep({chance.uniform(0, 1.5)})"
        program, before = f"{spec}.create()" if keep else block, len(cloud.calls)
        owner = owners.kernel(program) if death == "kernel restart" else owners.script(program)
        eventually(lambda: len(cloud.calls) > before)
        time.sleep(chance.uniform(0, 2.5))
        if chance.random() < 0.3:
            with contextlib.suppress(tpukit.TpukitError):
                cloud.preempt(NAME, zone=A)
        time.sleep(chance.uniform(0, 2))
        exposed = _identities(cloud) != bystanders
        try:
            with _namesake_taking_over(cloud, owners, bystanders, kind == "node" and not keep):
                _end(owner, death)
            if keep:
                _run_the_cell_again(cloud, owners, spec)
            # No guard minds the open row of a create() that was killed before it was answered,
            # nor that of a block killed before it had started its guard, and so sent its create.
            eventually(
                lambda: (
                    (keep or _is_settled(owners) or not _had_guard_or_create(cloud, owners, before))
                    and _identities(cloud) <= bystanders
                )
            )
            assert _identities(cloud) == bystanders, "a bystander was deleted"
            _assert_no_duplicates(cloud)
        except AssertionError as error:
            error.add_note(f"seed {seed}, {kind}, {death}: {_identities(cloud) ^ bystanders}")
            error.add_note(owners.read("stderr.log") + owners.read("guard.log"))
            raise
    return kind, death, "create()" if keep else "with", exposed


def _run_the_cell_again(cloud, owners, spec):
    """It must give one resource, however far the first run got, so that one delete leaves none."""
    cloud.heal()
    again = owners.script(f"held = {spec}.create()\nassert held.state != 'DELETED'\nheld.delete()")
    assert again.wait() == 0, "running the cell again failed"


@contextlib.contextmanager
def _namesake_taking_over(cloud, owners, bystanders, wanted):
    """After the death, a stranger's node is in the victim's place before the guard first looks."""
    held = [guard.pid for guard in owners.guards() if wanted]
    if not owners.query("SELECT 1 FROM resources WHERE mode = 'scoped' AND google_id != ''"):
        held = []
    with contextlib.closing(sqlite3.connect(owners.home / "ledger.sqlite3", timeout=60)) as db:
        db.execute("BEGIN EXCLUSIVE")  # so that no guard is stopped while it holds a lock
        for pid in held:
            os.kill(pid, signal.SIGSTOP)
    yield
    if held:
        cloud.heal()
        with contextlib.suppress(OSError):
            api(cloud, "DELETE", f"nodes/{NAME}")
        eventually(lambda: not _in_the_victims_place(cloud))
        foreign_node(cloud, NAME, A)
        bystanders |= _in_the_victims_place(cloud)
    for pid in held:
        os.kill(pid, signal.SIGCONT)


def _in_the_victims_place(cloud):
    return {each for each in _identities(cloud) if each[0].endswith(f"{A}/nodes/{NAME}")}


def _set_the_scene(cloud, chance, kind):
    foreign_node(cloud, "bystander", A)
    foreign_node(cloud, NAME, C)
    cloud.add_cluster("cluster", "us-central1-c")
    cloud.session(progress=False).tpu("v6e-4").zones(A).name("kept").create()
    cloud.delay(**{step: chance.uniform(0, 1.5) for step in ("create", "delete", "queue")})
    if kind == "failover":
        cloud.stockout(B)
    cloud.chaos(chance.getrandbits(32), errors=0.1, rate_limits=0.05, lost_replies=0.1)
    return _identities(cloud)


def _identities(cloud):
    return {(each["name"], each.get("id")) for each in everything(cloud)}


def _end(owner, death):
    if death == "kernel restart":
        owner.restart_kernel()
        return
    if death in SIGNALS:
        owner.send_signal(SIGNALS[death])
    else:
        kill_group(owner)
    owner.wait()


def _is_settled(owners):
    """Each row is closed, or its guard has found nothing and is watching in case it appears."""
    log = owners.read("guard.log").splitlines()
    for zone, name in owners.query("SELECT zone, name FROM resources"):
        said = [line for line in log if f"{name} in {zone}:" in line]
        if not (said and "watching" in said[-1] and owners.guards()):
            return False
    return True


def _had_guard_or_create(cloud, owners, since):
    return owners.read("guard.log") or any(call.method == "POST" for call in cloud.calls[since:])


def _assert_no_duplicates(cloud):
    # The repeat of an unanswered create that has already failed is a new try, not a duplicate.
    billed = [node for node in cloud.history() if node.ready and node.labels]
    made = [(node.zone, node.name, node.labels.get("tpukit-id")) for node in billed]
    assert len(made) == len(set(made)), "one create made two"


def main(rounds, first_seed=0):
    tally, failures = collections.Counter(), 0
    with ThreadPoolExecutor(8) as pool:
        for game in [pool.submit(play, seed) for seed in range(first_seed, first_seed + rounds)]:
            if error := game.exception():
                failures += 1
                print(repr(error), *getattr(error, "__notes__", ()), sep="\n", flush=True)
            else:
                print(".", end="", flush=True)
                *labels, exposed = game.result()
                tally.update([*labels, *["something existed at the death"] * exposed])
    print("", *(f"{count:5} {what}" for what, count in sorted(tally.items())), sep="\n")
    print(f"{rounds - failures} passed, {failures} failed")
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
