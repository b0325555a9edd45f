"""The kill test's invariants, over many more histories, on the simulated clock."""

import contextlib
import dataclasses
import itertools
import warnings
from unittest import mock

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import tpukit
from tests.scenes import A, B, after, everything, foreign_node, press_ctrl_c
from tpukit._lifecycle.guard import ThreadGuard
from tpukit._lifecycle.process import Process
from tpukit._lifecycle.sweeper import Sweeper

NAMES = st.sampled_from(["one", "two"])
SHAPES = st.sampled_from(
    [
        lambda spec: spec.zones(A).spot(),
        lambda spec: spec.zones(B, A),
        lambda spec: spec.zones(A).queued(),
        lambda spec: spec.zones(A, B).queued().ttl("30d"),
    ]
)


class Kernel(RuleBasedStateMachine):
    """The guards' loop is stepped here, in place of their threads, so that a history replays."""

    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        self.stack.enter_context(warnings.catch_warnings(action="ignore"))
        self.clock = tpukit.emulator.SimulatedClock(1_800_000_000)
        self.cloud = self.stack.enter_context(
            tpukit.emulator.Emulator(clock=self.clock, startup_scripts=False)
        )
        self.cloud.delay(create=6, delete=2, queue=2)
        self.lives, self.me = itertools.count(), Process.current()
        self.stack.enter_context(mock.patch.object(Process, "current", return_value=self.me))
        self.stack.enter_context(mock.patch.object(ThreadGuard, "arm", return_value=None))
        self.guards, self.blocks = {}, []
        self.boot()

    def boot(self):
        self.session = self.cloud.session(progress=False)
        self.guards[self.me] = Sweeper(self.session._backend.context, str(self.me))

    @rule(name=NAMES, shape=SHAPES, interrupt=st.none() | st.integers(0, 8))
    def enter(self, name, shape, interrupt):
        spec = shape(self.session.tpu("v6e-4").name(name))
        after(self.cloud, 120 if interrupt is None else interrupt, press_ctrl_c)
        try:
            self.blocks.append((spec, spec.__enter__()))
        except (tpukit.TpukitError, KeyboardInterrupt):
            pass
        finally:
            del self.clock.sleep

    @precondition(lambda self: self.blocks)
    @rule()
    def leave(self):
        with contextlib.suppress(tpukit.TeardownError):
            self.blocks.pop()[0].__exit__(None, None, None)

    @rule()
    def die(self):
        # Its guard goes on under the name by which this process counts as dead.
        dead = dataclasses.replace(self.me, started=f"life{next(self.lives)}")
        context = self.session._backend.context
        for row in context.ledger.rows():
            if row.process == str(self.me):
                context.ledger.update(row, process=str(dead))
        self.guards[dead], self.blocks = Sweeper(context, str(dead)), []
        self.boot()

    @rule(name=NAMES)
    def bystander_takes_a_name(self, name):
        with contextlib.suppress(OSError):
            foreign_node(self.cloud, name, labels={"bystander": "yes"})

    @rule(name=NAMES)
    def preempt(self, name):
        with contextlib.suppress(tpukit.TpukitError):
            self.cloud.preempt(name, zone=A)

    @rule(
        method=st.sampled_from(["GET", "POST", "DELETE"]),
        status=st.sampled_from([429, 500, 503]),
        times=st.integers(1, 8),
    )
    def refuse(self, method, status, times):
        self.cloud.fail(status, method=method, times=times)

    @rule(method=st.sampled_from(["POST", "DELETE"]), delay=st.sampled_from([0, 3, 90]))
    def lose_reply(self, method, delay):
        self.cloud.lose_reply(method=method, appear_after=delay if method == "POST" else 0)

    @rule(zone=st.sampled_from([A, B]))
    def stockout(self, zone):
        self.cloud.stockout(zone, duration=20)

    @rule(seconds=st.sampled_from([1, 6, 100]))
    def time_passes(self, seconds):
        self.clock.advance(seconds)
        for owner, guard in self.guards.items():
            guard.read()
            guard.sweep(owner_is_dead=owner != self.me)

    @invariant()
    def no_bystander_is_deleted(self):
        theirs = [n for n in self.cloud.history() if "bystander" in n.labels and n.ready]
        assert all(node.deleted is None for node in theirs)

    @invariant()
    def no_guard_deletes_what_a_block_still_holds(self):
        for _, tpu in self.blocks:
            paths = [
                call.path
                for call in self.cloud.calls
                if call.method == "DELETE" and call.time > tpu._tracker.seen_at
            ]
            if tpu.state == "READY":
                assert not [
                    path for path in paths if f"{tpu.zone}/" in path and path.endswith(tpu.name)
                ]

    @invariant()
    def no_create_makes_two_at_once(self):
        alive = [
            n.labels["tpukit-id"]
            for n in self.cloud.history()
            if "tpukit-id" in n.labels and not n.deleted
        ]
        assert len(alive) == len(set(alive))

    def teardown(self):
        with self.stack:
            self.die()
            self.cloud.heal()
            for seconds in (6, 6, 100, 6, 6, 6, 700, 6, 6, 6):
                self.time_passes(seconds)
            assert [
                each for each in everything(self.cloud) if "bystander" not in each.get("labels", {})
            ] == []
            assert self.session._backend.context.ledger.rows() == []
            self.no_bystander_is_deleted()


TestKernel = Kernel.TestCase
TestKernel.settings = settings(
    max_examples=25,
    stateful_step_count=14,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
