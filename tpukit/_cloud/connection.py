"""The one seam through which every call to Google passes."""

from __future__ import annotations

import getpass
import os
import socket
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import google.api_core.exceptions
import google.auth.exceptions
import requests
import requests.adapters
from google.auth.transport.requests import AuthorizedSession, Request
from google.protobuf.json_format import ParseError

from tpukit._clock import Clock
from tpukit._cloud import credentials as auth
from tpukit._cloud.refusals import RateLimitError, login_hint, refusal
from tpukit._cloud.retries import Throttle, retrying
from tpukit._cloud.target import Target, is_loopback
from tpukit._model import rules
from tpukit.errors import AuthenticationError, CloudError, InvalidSpecError, TpukitError

Json = dict[str, Any]
Client = TypeVar("Client")

CALL_SECONDS = 30.0
_CONNECTIONS = 64

# Google counts creates by project, so sessions on one project share a throttle.
_throttles: weakref.WeakValueDictionary[object, Throttle] = weakref.WeakValueDictionary()


class _NamedEnums(requests.adapters.HTTPAdapter):
    """Google's clients ask for enums as numbers, which would hide the name of a new state."""

    def send(self, request: requests.PreparedRequest, *args: Any, **kwargs: Any) -> Any:
        request.url = (request.url or "").replace("%3Benum-encoding%3Dint", "")
        return super().send(request, *args, **kwargs)


class Connection:
    """Sends calls with a deadline and retries, and returns Google's own JSON.

    The clients' message types drop fields newer than they are, so their results go unused.
    """

    def __init__(self, target: Target, clock: Clock, credentials: Any = None) -> None:
        """`credentials` are the target's, where they have been looked up already."""
        self.target = target
        self.clock = clock
        self._lock = threading.RLock()
        self._last = threading.local()
        self._credentials = credentials
        self._default_project: str | None = None
        self._clients: dict[object, Any] = {}
        self._pid = os.getpid()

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

    @cached_property
    def project(self) -> str:
        if self.target.project:
            return self.target.project
        own = getattr(self.credentials, "project_id", None) or self._default_project
        if own := own or getattr(self.credentials, "quota_project_id", None):
            return rules.project(own)
        raise InvalidSpecError(
            "No Google Cloud project is set.",
            hint="Set GOOGLE_CLOUD_PROJECT, call tpukit.configure(project=...), "
            "or run: gcloud config set project PROJECT",
        )

    @cached_property
    def account(self) -> str:
        """The caller's Google account; the local user where there is none to learn."""
        if self.target.uses_token:
            return getpass.getuser()
        if account := auth.account_in(self.credentials):
            return account
        if not self.credentials.valid:
            self.call(
                "oauth2",
                "log in",
                lambda: self.credentials.refresh(partial(Request(), timeout=CALL_SECONDS)),
            )
        if account := auth.account_in(self.credentials):
            return account
        try:
            about = self.rest("oauth2", "learn whose credentials these are", "POST", "/tokeninfo")
        except TpukitError as error:
            # Guessing during an outage would label this run's resources as someone else's.
            if isinstance(error, CloudError | AuthenticationError):
                raise
            about = {}
        # A bare user name such as root would make strangers each other's owners.
        return (
            about.get("email") or about.get("sub") or f"{getpass.getuser()}@{socket.gethostname()}"
        )

    @property
    def known_account(self) -> str | None:
        """`account`, if learning it takes no call."""
        return self.account if self.target.uses_token or "account" in vars(self) else None

    @cached_property
    def throttle(self) -> Throttle:
        key = (self.target.endpoint, self.project, type(self.clock) is Clock or self.clock)
        return _throttles.setdefault(key, Throttle(self.clock))

    def client(self, service: str, client_class: Callable[..., Client]) -> Client:
        """One of Google's clients, speaking REST through this connection."""

        def build() -> Client:
            transport = client_class.get_transport_class("rest")(  # type: ignore[attr-defined]
                host=self.target.base(service), credentials=self.credentials
            )
            self._tap(transport._session)
            return client_class(transport=transport)

        return self._cached(client_class, build)

    def call(
        self,
        service: str,
        action: str,
        send: Callable[[], object],
        *,
        on_doubt: Callable[[], None] | None = None,
        retry: bool = True,
    ) -> Json:
        """Run `send`, which makes one request, and return the reply's JSON.

        Args:
            action: Completes "Could not ..." in an error.
            on_doubt: Marks the call as a create, which is throttled. It is told of each attempt
                that may have taken effect although it failed.
            retry: False for a delete, which goes by name: its caller must look again before each
                attempt, since by then the name may be someone else's.
        """

        def attempt() -> Json:
            if on_doubt:
                self.throttle.take()
            try:
                return self._exchange(service, action, send)
            except CloudError as error:
                if on_doubt and not isinstance(error, RateLimitError):
                    on_doubt()
                raise
            except AuthenticationError as error:
                self._logged_out(error)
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
        on_doubt: Callable[[], None] | None = None,
    ) -> Json:
        """`call`, for what Google's clients lack."""

        def send() -> None:
            session = self._cached(AuthorizedSession, self._new_session)
            url = self.target.base(service) + path
            session.request(method, url, params=query, json=body, timeout=CALL_SECONDS)

        return self.call(service, action, send, on_doubt=on_doubt)

    def pages(self, fetch: Callable[[str], Json]) -> Iterator[Json]:
        """Each page of a listing, where `fetch` takes a page token."""
        token = ""
        while True:
            yield (page := fetch(token))
            if not (token := page.get("nextPageToken", "")):
                return

    def _exchange(self, service: str, action: str, send: Callable[[], object]) -> Json:
        self._last.reply = None
        try:
            send()
        except (google.api_core.exceptions.GoogleAPICallError, ParseError):
            # The reply itself is read below. A type that the client cannot parse must not pass
            # for a failure: by then Google has accepted the call.
            if self._last.reply is None:
                raise
        except (requests.RequestException, google.auth.exceptions.GoogleAuthError) as error:
            raise self._unanswered(error, service, action) from error
        reply: requests.Response | None = self._last.reply
        return {} if reply is None else self._read(reply, service, action)

    def _read(self, reply: requests.Response, service: str, action: str) -> Json:
        try:
            body = reply.json() if reply.content else {}
        except ValueError:
            body = None
        if reply.ok and isinstance(body, dict):
            return body
        status = body.get("error") if isinstance(body, dict) else None
        if isinstance(status, dict):
            raise refusal(
                status, action, service=service, project=self.project, http=reply.status_code
            )
        if service == "oauth2" and reply.status_code < 500:
            return {}
        # A proxy's or a hotel network's page: its 404 must not be taken for "it is gone".
        raise CloudError(
            f"Could not {action}: the answer (HTTP {reply.status_code}) was not the API's.",
            hint=f"Check the network, and any proxy, on the way to {self.target.base(service)}.",
            transient=True,
        )

    def _unanswered(self, error: Exception, service: str, action: str) -> TpukitError:
        offline = isinstance(
            error, requests.RequestException | google.auth.exceptions.TransportError
        )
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

    def _logged_out(self, error: AuthenticationError) -> None:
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

    def _new_session(self) -> Any:
        return self._tap(AuthorizedSession(self.credentials))  # type: ignore[no-untyped-call]

    def _tap(self, session: requests.Session) -> requests.Session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, _NamedEnums(pool_maxsize=_CONNECTIONS))
        session.hooks["response"].append(lambda reply, **_: setattr(self._last, "reply", reply))
        if is_loopback(urlsplit(self.target.endpoint or "").hostname or ""):
            session.trust_env = False  # No proxy can reach it, or should see its token.
        return session
