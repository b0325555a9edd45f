"""ipyparallel's Client, fitted to a long life beside many others in a user's kernel."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ipyparallel
import zmq

TUNNELLED = ("registration", "mux", "control", "iopub")
# These serve several engines, and a controller here has one. Nothing can listen on port 0.
_UNUSED = dict.fromkeys(("task", "broadcast", "notification"), 0)
_QUERIES = ("result_request", "db_request")
_CONNECT_SECONDS = 60


class Client(ipyparallel.Client):  # type: ignore[misc]
    """Passes output on, where the library's keeps all of it, and leaves ``%px`` alone."""

    def __init__(
        self,
        state: Mapping[str, Any],
        ports: Mapping[str, int],
        home: Path,
        on_output: Callable[[str, dict[str, Any]], None],
    ) -> None:
        """`state` is the host's connection file. Only its keys are used: the rest names code."""
        self._on_output = on_output
        self._unshown: dict[str, Future[None]] = {}
        self._view: Any = None
        self._query: Future[Any] = Future()
        connection = {
            **_UNUSED,
            **ports,
            # Only who can read the host's files knows these, which keeps other users out.
            "key": state["key"],
            "curve_serverkey": state["curve_serverkey"],
            "signature_scheme": "hmac-sha256",
            "interface": "tcp://127.0.0.1",
            "pack": "json",
            "unpack": "json",
            "task_scheme": "none",
            "ssh": "",
        }
        super().__init__(
            connection,
            context=_context(os.getpid()),
            ipython_dir=str(home),
            timeout=_CONNECT_SECONDS,
            digest_history_size=0,  # Megabytes a host, against replays that CURVE rules out.
        )

    def apply(self, function: Any, *arguments: Any) -> Any:
        """The AsyncResult, whose `shown` is a future for the end of its output."""
        if self._view is None:
            self._view = self[self.ids[0]]
        result = self._view.apply_async(function, *arguments)
        result.shown = self._shown
        self.history.clear()
        self._view.history.clear()
        return result

    def activate(self, targets: object = "all", suffix: str = "") -> None:
        """The library calls this to make the first client the target of its magics."""

    def create_message_futures(self, msg_id: str, header: Any, **options: Any) -> list[Any]:
        futures: list[Any] = super().create_message_futures(msg_id, header, **options)
        if header["msg_type"] == "apply_request":
            self._shown = self._unshown[msg_id] = futures[1]
        elif header["msg_type"] in _QUERIES:
            self._query = futures[0]
        return futures

    def _dispatch_iopub(self, parts: list[zmq.Frame]) -> None:
        _, frames = self.session.feed_identities(parts, copy=False)
        message = self.session.deserialize(frames, copy=False)
        kind, content = message["msg_type"], message["content"]
        if kind != "status":
            self._on_output(kind, content)
        elif (
            content["execution_state"] == "idle"
            and (shown := self._unshown.pop(message["parent_header"].get("msg_id"), None))
            and not shown.done()
        ):
            shown.set_result(None)

    def close(self, linger: int | None = None) -> None:
        """Also frees a thread that waits for the controller's answer."""
        super().close(linger)
        if not self._query.done():
            self._query.set_exception(ConnectionAbortedError())

    def __del__(self) -> None:
        """Closing in a forked child would act on the parent's sockets."""


@functools.cache
def _context(process: int) -> zmq.Context[Any]:
    context = zmq.Context()
    # The default of 1,023 is reached with 147 hosts.
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))
    context.setsockopt(zmq.LINGER, 0)
    context.setsockopt(zmq.RECONNECT_IVL, -1)
    return context
