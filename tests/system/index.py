"""What a host reaches on the internet: a package index, and builds of Python for uv."""

import contextlib
import http.server
import platform
import re
import shutil
import threading

from tests.outside import SYSTEM_HOST


def wheel_folder(name):
    """What was downloaded for the list wheels-NAME.txt."""
    return SYSTEM_HOST / "wheels" / f"wheels-{name}"


def _project(name):
    return re.sub(r"[-_.]+", "-", name).lower()


class Index:
    """A simple repository on loopback.

    Attributes:
        requests: The path of each.
        failures: How many of the next requests get a 503.
        has_packages, has_pythons: False makes those a 404, as where they are out of reach.
    """

    def __init__(self):
        self.requests = []
        self.failures = 0
        self.has_packages = self.has_pythons = True
        self._wheels = {path.name: path for path in SYSTEM_HOST.glob("wheels/*/*.whl")}
        self._pythons = {path.name: path for path in SYSTEM_HOST.glob("downloads/*.tar.gz")}
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.index = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def add(self, wheel):
        self._wheels[wheel.name] = wheel

    def python_downloads(self):
        """As uv's `python-downloads-json-url` lists them."""
        found = {}
        for name in self._pythons:
            major, minor, patch = map(int, re.findall(r"\d+", name))
            found[f"cpython-{major}.{minor}.{patch}-linux-{platform.machine()}-gnu"] = {
                "name": "cpython",
                "arch": {"family": platform.machine(), "variant": None},
                "os": "linux",
                "libc": "gnu",
                "major": major,
                "minor": minor,
                "patch": patch,
                "prerelease": "",
                "url": f"{self.url}/python/{name}",
                "sha256": None,
                "variant": None,
            }
        return found

    def find(self, path):
        """A page's text, a file's path, or None."""
        folder, _, name = path.strip("/").partition("/")
        if folder == "python":
            return self._pythons.get(name) if self.has_pythons else None
        if not self.has_packages:
            return None
        if folder == "files":
            return self._wheels.get(name)
        wheels = [each for each in self._wheels if _project(each.split("-")[0]) == _project(name)]
        return "".join(f'<a href="/files/{each}">{each}</a>\n' for each in wheels) or None


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        index = self.server.index
        index.requests.append(self.path)
        if index.failures:
            index.failures -= 1
            self.send_error(503)
        elif (found := index.find(self.path)) is None:
            self.send_error(404)
        elif isinstance(found, str):
            self._begin("text/html", len(found))
            self.wfile.write(found.encode())
        else:
            self._begin("application/octet-stream", found.stat().st_size)
            with found.open("rb") as file:
                shutil.copyfileobj(file, self.wfile)

    def do_HEAD(self):
        self.send_error(405)

    def _begin(self, kind, size):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(size))
        self.end_headers()

    def handle(self):
        with contextlib.suppress(ConnectionError):  # A host that halts in mid-download.
            super().handle()

    def log_message(self, *_):
        pass
