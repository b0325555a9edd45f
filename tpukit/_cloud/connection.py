"""The connection through which every call to Google passes."""

from __future__ import annotations

import contextlib
import getpass
import os
import socket
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
import requests.adapters
from google.auth.exceptions import GoogleAuthError, TransportError
from google.auth.transport.requests import AuthorizedSession, Request

from tpukit._clock import Clock, ServerClock
from tpukit._cloud import credentials as auth
from tpukit._cloud import replies
from tpukit._cloud.debug_log import LoggedSession
from tpukit._cloud.refusals import RateLimitError, refusal
from tpukit._cloud.remedies import login_hint
from tpukit._cloud.retries import Throttle, retrying
from tpukit._cloud.target import Target, is_loopback
from tpukit._locks import machine_lock, new_lock
from tpukit._model import rules
from tpukit._overlap import (
    AT_ONCE,
    OutOfTimeError,
    awaiting_reply,
    held_in_time,
    in_time,
    no_deadline,
    seconds_left,
)
from tpukit._render.progress import say
from tpukit.errors import AuthenticationError, CloudError, InvalidSpecError, TpukitError

Json = dict[str, Any]
Client = TypeVar("Client")

CALL_SECONDS = 30.0
_SHORTEST_CALL_SECONDS = 0.05
_TIME_REQUEST_SECONDS = 5
_TIME_REQUEST_TRIES = 3

# Google counts creates by project, so sessions on one project share a throttle.
_throttles: weakref.WeakValueDictionary[object, Throttle] = weakref.WeakValueDictionary()


class _TimedSession(LoggedSession):
    """Waits for no reply past the thread's deadline."""

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        if (left := seconds_left()) < (options.get("timeout") or CALL_SECONDS):
            options["timeout"] = max(left, _SHORTEST_CALL_SECONDS)
        return super().send(request, **options)


class _ApiSession(_TimedSession, AuthorizedSession):
    """The HTTP session for all of Google's APIs."""

    logs_content = True

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        # Google's clients ask for enums as numbers, which would hide the name of a new state.
        request.url = (request.url or "").replace("%3Benum-encoding%3Dint", "")
        return super().send(request, **options)


class Connection:
    """Sends calls with a deadline and retries, and returns Google's own JSON.

    The results of Google's clients are not used, because their types drop fields that are newer
    than the client.

    Attributes:
        former_account: The owner label that earlier releases gave this identity's resources, if it
            differs from `account`. Set when `account` is first read.
    """

    def __init__(
        self, target: Target, clock: Clock, credentials: Any = None, home: Path | None = None
    ) -> None:
        """`credentials` are the target's credentials, if they have been looked up already.

        `home` is the folder of the locks that `changing` takes.
        """
        self.target = target
        self.clock = clock
        self._lock = new_lock()
        self._asking_time = new_lock()
        self._time_requests = 0
        self._last_replies = threading.local()
        self._credentials = credentials
        self._default_project: str | None = None
        self._clients: dict[object, Any] = {}
        self._pid = os.getpid()
        self.home = home
        # Not cached_property: on Python 3.11 it has a lock, which a fork can inherit while held.
        self._project = target.project
        self._account: str | None = None
        self.former_account: str | None = None
        self._throttle: Throttle | None = None
        if isinstance(clock, ServerClock):
            clock.request_time = self._request_time

    @property
    def credentials(self) -> Any:
        with self._lock:
            if self._credentials is None:
                given = self.target.credentials
                if given is None:
                    given, self._default_project = auth.default_credentials()
                is_token = isinstance(given, str)
                self._credentials = auth.BearerToken(given) if is_token else auth.scoped(given)
            return self._credentials

    @property
    def project(self) -> str:
        self._project = self._project or self._project_from_credentials()
        return self._project

    @property
    def account(self) -> str:
        """The caller's Google account, or the local user if there is no account."""
        self._account = self._account or self._find_account()
        return self._account

    @property
    def known_account(self) -> str | None:
        """`account`, or None if finding it would take a request."""
        return self.account if self.target.uses_token else self._account

    @property
    def throttle(self) -> Throttle:
        if self._throttle is None:
            clock = self.clock.local if isinstance(self.clock, ServerClock) else self.clock
            key = (self.target.endpoint, self.project, type(clock) is Clock or clock)
            self._throttle = _throttles.setdefault(key, Throttle(clock))
        return self._throttle

    def client(self, service: str, client_class: Callable[..., Client]) -> Client:
        """One of Google's clients, which sends REST requests through this connection."""

        def build() -> Client:
            transport = client_class.get_transport_class("rest")(  # type: ignore[attr-defined]
                host=self.target.base(service), credentials=self.credentials
            )
            # The transport has no public way to take an HTTP session, or to return a reply's JSON.
            transport._session.request = self._session().request  # noqa: SLF001
            return client_class(transport=transport)

        return self._cached(client_class, build)

    def call(
        self,
        service: str,
        action: str,
        send: Callable[[], object],
        *,
        on_unconfirmed: Callable[[], None] | None = None,
        retry: bool = True,
    ) -> Json:
        """Run `send`, which makes one request, and return the reply's JSON.

        Args:
            action: Completes "Could not ..." in an error.
            on_unconfirmed: Marks the call as a create, which is throttled. Called after each try
                that failed but may have taken effect.
            retry: False for a delete. A delete goes by name, and the name may pass to another
                resource between two tries, so the caller must read the resource before each try.
        """

        def attempt() -> Json:
            if on_unconfirmed:
                self.throttle.take()
            if not seconds_left():
                message = f"Could not {action}: Google did not answer in time."
                raise OutOfTimeError(message, hint="Try again.", transient=True)
            try:
                # Nobody blocks on a create, and to hang up would only leave its outcome in doubt.
                with no_deadline() if on_unconfirmed else contextlib.nullcontext():
                    return self._send_in_time(service, action, send)
            except CloudError as error:
                if on_unconfirmed and not isinstance(error, RateLimitError):
                    on_unconfirmed()
                raise
            except AuthenticationError as error:
                self._on_login_error(error)
                raise

        return retrying(attempt, self.clock) if retry else attempt()

    def rest(
        self,
        service: str,
        action: str,
        method: str,
        path: str,
        *,
        query: Mapping[str, Any] | None = None,
        body: Mapping[str, Any] | None = None,
        on_unconfirmed: Callable[[], None] | None = None,
        retry: bool = True,
    ) -> Json:
        """Like `call`, but sends a plain REST request without Google's client."""

        def send() -> None:
            url = self.target.base(service) + path
            self._session().request(method, url, params=query, json=body, timeout=CALL_SECONDS)

        return self.call(service, action, send, on_unconfirmed=on_unconfirmed, retry=retry)

    def exchange(
        self,
        service: str,
        action: str,
        method: str,
        path: str,
        *,
        query: Mapping[str, Any],
        headers: Mapping[str, str] | None = None,
        content: bytes | None = None,
        on_try: Callable[[], None] = lambda: None,
    ) -> requests.Response:
        """Like `rest`, for a request or a reply that is not JSON."""
        url, answers = self.target.base(service) + path, list[requests.Response]()

        def send() -> None:
            on_try()
            answers[:] = [
                self._session().request(
                    method, url, params=query, headers=headers, data=content, timeout=CALL_SECONDS
                )
            ]

        self.call(service, action, send)
        return answers[0]

    def changing(self, *resource: str) -> contextlib.AbstractContextManager[None]:
        """A lock for a read-modify-write of a resource that has no etag."""
        if self.home is None:
            return contextlib.nullcontext()
        return machine_lock(self.home, "change", self.project, *resource)

    def pages(self, fetch: Callable[[str], Json]) -> Iterator[Json]:
        """Each page of a listing, where `fetch` takes a page token."""
        token = ""
        while True:
            yield (page := fetch(token))
            if not (token := page.get("nextPageToken", "")):
                return

    def _project_from_credentials(self) -> str:
        project = getattr(self.credentials, "project_id", None) or self._default_project
        if project := project or getattr(self.credentials, "quota_project_id", None):
            return rules.project(project)
        raise InvalidSpecError(
            "No Google Cloud project is set.",
            hint="Set GOOGLE_CLOUD_PROJECT, call tpukit.configure(project=...), "
            "or run: gcloud config set project PROJECT",
        )

    def _find_account(self) -> str:
        if self.target.uses_token:
            return getpass.getuser()
        if account := auth.account_in(self.credentials):
            return account
        request = partial(self._login_request(), timeout=CALL_SECONDS)
        if not self.credentials.valid:
            self.call("oauth2", "log in", lambda: self.credentials.refresh(request))
        if account := auth.account_in(self.credentials):
            return account
        try:
            action = "learn whose credentials these are"
            token_info = self.rest("oauth2", action, "POST", "/tokeninfo")
        except TpukitError as error:
            # A guess during an outage would give this run's resources the wrong owner label.
            if isinstance(error, CloudError | AuthenticationError):
                raise
            token_info = {}
        if account := token_info.get("email") or token_info.get("sub"):
            return str(account)
        # Add the host name: different people share user names such as root.
        local, found = f"{getpass.getuser()}@{socket.gethostname()}", list[str | None]()
        self.call(
            "oauth2", "log in", lambda: found.append(auth.principal_in(self.credentials, request))
        )
        if principal := found[-1]:
            self.former_account = local
            return principal
        say(
            f"These credentials name no account, so what you create will belong to {local}. "
            "On another machine, `tpukit reap` will not find it, and deleting it needs force. "
            "To avoid that, impersonate a service account."
        )
        return local

    def require_time(self) -> None:
        """Get Google's time before a deadline is sent. Retries like any read, then raises."""
        if not self.clock.sync():
            path = f"/v2/projects/{self.project}/locations"
            try:
                self.rest("tpu", "ask Google for the time", "GET", path, query={"pageSize": "1"})
            except TpukitError:
                if not self.clock.sync():
                    raise

    def _request_time(self) -> None:
        """Threads that need the time at once share one request."""
        before = self._time_requests
        with held_in_time(self._asking_time):
            if self._time_requests == before:
                self._send_time_request()
                if seconds_left():  # One that a deadline cut short does not count for the others.
                    self._time_requests += 1

    def _send_time_request(self) -> None:
        """Send a small request for its Date header. Even a refusal has that header."""

        def send() -> None:
            url = f"{self.target.base('tpu')}/v2/projects/{self.project}/locations"
            self._session().get(url, params={"pageSize": 1}, timeout=_TIME_REQUEST_SECONDS)

        for _ in range(_TIME_REQUEST_TRIES):
            try:
                self._send_in_time("tpu", "ask Google for the time", send)
            except TpukitError as error:
                if isinstance(error, CloudError) and not error.google_message and seconds_left():
                    continue
            return

    def _send_in_time(self, service: str, action: str, send: Callable[[], object]) -> Json:
        """A socket's timeout covers neither the look-up of a host's name nor a trickling reply."""
        try:
            with awaiting_reply():
                return in_time(self.clock, partial(self._send_once, service, action, send))
        except OutOfTimeError as error:
            raise self._error_without_reply(requests.Timeout(), service, action) from error

    def _send_once(self, service: str, action: str, send: Callable[[], object]) -> Json:
        self._last_replies.reply = self._last_replies.login = None
        sent = self.clock.monotonic()
        try:
            send()
        except Exception as error:
            reply, login = self._last_replies.reply, self._last_replies.login
            # Google's libraries raise all kinds of errors for a body that they do not expect.
            if reply is None or reply.status_code == 401:
                if isinstance(error, TpukitError):
                    raise
                if login is not None and not replies.is_login_refusal(login):
                    raise replies.foreign_page(login, action) from error
            if isinstance(error, requests.RequestException | GoogleAuthError):
                raise self._error_without_reply(error, service, action) from error
            # If there is a reply, it is read below. A reply that the client cannot parse is not a
            # failure, because Google has already accepted the call.
            if reply is None:
                raise
        reply = self._last_replies.reply
        return {} if reply is None else self._parse_reply(reply, service, action, sent)

    def _parse_reply(
        self, reply: requests.Response, service: str, action: str, sent: float
    ) -> Json:
        body = replies.api_body(reply, service)
        if body is None:
            raise replies.foreign_page(reply, action)
        if isinstance(self.clock, ServerClock):
            with contextlib.suppress(ValueError):
                date = parsedate_to_datetime(reply.headers.get("Date", ""))
                self.clock.record_reply(date.timestamp(), sent)
        if reply.ok or not body:
            return body
        if not isinstance(status := body["error"], dict):
            return {}  # OAuth answers like this when it does not know the token.
        raise refusal(status, action, service=service, project=self.project, http=reply.status_code)

    def _error_without_reply(self, error: Exception, service: str, action: str) -> TpukitError:
        offline = isinstance(error, requests.RequestException | TransportError)
        if offline or getattr(error, "retryable", False):
            return CloudError(
                f"Could not {action}: no answer from {self.target.base(service)} "
                f"({type(error).__name__}).",
                hint="Check the network and try again.",
                transient=True,
            )
        return AuthenticationError(
            f"Could not {action}: the login has expired.",
            hint=login_hint(),
            google_message=str(error.args[0]) if error.args else None,
        )

    def _on_login_error(self, error: AuthenticationError) -> None:
        if self.target.uses_token:
            error.hint = f"Set TPUKIT_TOKEN to the token of {self.target.endpoint}."
        elif self.target.credentials is None:
            # A new login then takes effect without restarting the kernel.
            with self._lock:
                self._credentials, self._clients = None, {}

    def _cached(self, key: object, build: Callable[[], Client]) -> Client:
        with self._lock:
            if self._pid != os.getpid():  # A forked child must not share its parent's sockets.
                self._pid, self._clients = os.getpid(), {}
            if key not in self._clients:
                self._clients[key] = build()
            cached: Client = self._clients[key]
            return cached

    def _login_request(self) -> Request:
        session = _TimedSession()
        self._keep_last_reply(session, "login")
        return Request(session)

    def _keep_last_reply(self, session: requests.Session, key: str) -> None:
        session.hooks["response"].append(lambda reply, **_: setattr(self._last_replies, key, reply))

    def _session(self) -> requests.Session:
        return self._cached(_ApiSession, self._new_session)

    def _new_session(self) -> requests.Session:
        session = _ApiSession(self.credentials, auth_request=self._login_request())  # type: ignore[no-untyped-call]
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=AT_ONCE))
        self._keep_last_reply(session, "reply")
        if is_loopback(urlsplit(self.target.endpoint or "").hostname or ""):
            session.trust_env = False  # No proxy can reach loopback, or should see the token.
        return session
