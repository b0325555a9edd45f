"""The hosts' event loop. It runs on its own thread, so that blocking calls work in Jupyter."""

from __future__ import annotations

import _asyncio
import asyncio
import atexit
import concurrent.futures
import contextvars
import os
import threading
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from tpukit import _tracebacks

T = TypeVar("T")

_TICK = 0.05
_EXIT_SECONDS = 5.0
_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_inherited: list[object] = []
_cleaning_up: set[threading.Event] = set()


def do_nothing(*arguments: object) -> None:
    """The default for an optional callback."""


def _running_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            # nest_asyncio swaps in tasks that Python 3.14's asyncio.timeout does not recognise.
            _loop.set_task_factory(lambda on, work, **more: _asyncio.Task(work, loop=on, **more))
            threading.Thread(target=_loop.run_forever, name="tpukit-hosts", daemon=True).start()
        return _loop


def abandon(inherited: object) -> None:
    """Keep alive what a fork inherited, since its finaliser would act on the parent's sockets."""
    _inherited.append(inherited)


def _after_fork() -> None:
    global _lock, _loop
    abandon(_loop)
    _cleaning_up.clear()
    _lock, _loop = threading.Lock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@atexit.register
def _wait_for_cleanups() -> None:
    """Delay exit briefly. A second Ctrl-C ends a script before the hosts have been told to stop."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for done in list(_cleaning_up):
        done.wait(deadline - time.monotonic())


def soon(work: Callable[[], object]) -> None:
    """Schedule a function on the loop, without waiting. This is safe in a finaliser."""
    if _loop:
        _loop.call_soon_threadsafe(work)


def block(work: Coroutine[Any, Any, T], tick: Callable[[], bool | None] = do_nothing) -> T:
    """Run a coroutine on the loop, and wait for its result.

    Ctrl-C cancels the coroutine and waits for its cleanup. A second Ctrl-C stops waiting.

    Args:
        tick: Called in this thread meanwhile, and at once again if it returns True. Output is
            written from here because Jupyter picks the cell by the thread that writes.
    """
    loop, done = _running_loop(), threading.Event()
    tasks: list[asyncio.Task[T]] = []

    def finished(task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # Otherwise asyncio logs an error that nobody retrieved.
        done.set()
        _cleaning_up.discard(done)

    def start() -> None:
        tasks.append(loop.create_task(work))
        tasks[0].add_done_callback(finished)

    @_tracebacks.short_interrupts()
    def wait() -> None:
        while not done.wait(0 if tick() else _TICK):
            pass

    loop.call_soon_threadsafe(start)
    try:
        wait()
    except BaseException:
        _cleaning_up.add(done)
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        wait()
        _cleaning_up.discard(done)
        raise
    return tasks[0].result()


def call(function: Callable[[], object]) -> None:
    """Call a plain function on the loop, and wait until it returns."""

    async def work() -> None:
        function()

    block(work())


async def in_daemon_thread(function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, for a call to Google: if it hangs, Python can still exit."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    run = contextvars.copy_context().run
    threading.Thread(target=run, args=[work], name="tpukit-call", daemon=True).start()
    return await asyncio.wrap_future(outcome)


async def together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run coroutines at once, and return their results in order.

    The first failure cancels the rest, and is raised unwrapped.
    """
    tasks = [asyncio.create_task(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel tasks, and wait until they have ended."""
    unsettled = [task for task in tasks if task.cancel() or task.cancelled() or task.exception()]
    if unsettled:
        await asyncio.gather(*unsettled, return_exceptions=True)
