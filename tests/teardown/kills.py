"""Kills owners at random points, under random faults, and looks for what is left.

Run many rounds with ``python -m tests.teardown.kills ROUNDS [FIRST_SEED]``.
"""

import collections
import contextlib
import random
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tpukit
from tests import conftest  # noqa: F401  (its switches keep a run outside pytest on loopback)
from tests.scenes import A, B, C, eventually, everything, foreign_node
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


def play(seed, kind=None, death=None):
    """One round. Raises on a leak, a duplicate or a harmed bystander."""
    chance = random.Random(seed)
    kind, death = kind or chance.choice(list(SPECS)), death or chance.choice(DEATHS)
    with (
        tempfile.TemporaryDirectory() as folder,
        tpukit.emulator.Emulator(startup_scripts=False) as cloud,
        Owners(cloud, Path(folder)) as owners,
    ):
        bystanders = _set_the_scene(cloud, chance, kind)
        program = f"with {SPECS[kind]}.name({NAME!r}): time.sleep({chance.uniform(0, 1.5)})"
        before = len(cloud.calls)
        owner = owners.kernel(program) if death == "kernel restart" else owners.script(program)
        eventually(lambda: len(cloud.calls) > before)
        time.sleep(chance.uniform(0, 2.5))
        if chance.random() < 0.3:
            with contextlib.suppress(tpukit.TpukitError):
                cloud.preempt(NAME, zone=A)
        time.sleep(chance.uniform(0, 2))
        exposed = _identities(cloud) != bystanders
        _end(owner, death)
        try:
            eventually(lambda: _is_settled(owners) and _identities(cloud) <= bystanders)
            assert _identities(cloud) == bystanders, "a bystander was deleted"
            _assert_no_duplicates(cloud)
        except AssertionError as error:
            error.add_note(f"seed {seed}, {kind}, {death}: {_identities(cloud) ^ bystanders}")
            error.add_note(owners.read("stderr.log") + owners.read("guard.log"))
            raise
    return kind, death, exposed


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


def _assert_no_duplicates(cloud):
    made = [(n.zone, n.name, n.labels.get("tpukit-id")) for n in cloud.history() if n.labels]
    assert len(made) == len(set(made)), "one create made two"


def main(rounds, first_seed=0):
    tally, failures = collections.Counter(), 0
    with ThreadPoolExecutor(4) as pool:
        for game in [pool.submit(play, seed) for seed in range(first_seed, first_seed + rounds)]:
            if error := game.exception():
                failures += 1
                print(repr(error), *getattr(error, "__notes__", ()), sep="\n", flush=True)
            else:
                kind, death, exposed = game.result()
                tally.update([kind, death, *["something existed at the death"] * exposed])
    print(*(f"{count:5} {what}" for what, count in sorted(tally.items())), sep="\n")
    print(f"{rounds - failures} passed, {failures} failed")
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
