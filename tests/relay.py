"""A loopback proxy in front of the emulator, through which a test bends or delays replies."""

import contextlib
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests

import tpukit


@contextlib.contextmanager
def relay(cloud):
    """Its `hook(method, path)` gives a status and bytes to answer with, or None to pass it on."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer, date = server.hook(self.command, self.path.partition("?")[0]), None
            if answer is None:
                url, headers = cloud.endpoint + self.path, dict(self.headers)
                reply = requests.request(self.command, url, data=body, headers=headers, timeout=30)
                answer, date = (reply.status_code, reply.content), reply.headers["Date"]
            with contextlib.suppress(ConnectionError):  # The caller may have given up.
                self.send_response_only(answer[0])
                self.send_header("Date", date or "Thu, 01 Jan 2015 00:00:00 GMT")
                self.end_headers()
                self.wfile.write(answer[1])

        do_POST = do_PATCH = do_DELETE = do_GET

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *arguments):
            """A request that was held back can outlast the emulator."""
            if not isinstance(sys.exception(), requests.ConnectionError):
                super().handle_error(*arguments)

    with Server(("127.0.0.1", 0), Handler) as server:
        server.url, server.hook = f"http://127.0.0.1:{server.server_port}", lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def session_through(proxy, cloud, credentials=None):
    """A session on the emulator's clock, whose guard is a thread."""
    session = tpukit.Session(cloud.project, credentials or cloud.token, proxy.url, progress=False)
    session._backend.clock, session._backend.detached = cloud.clock, False
    try:
        yield session
    finally:
        session._backend.close()
