"""A laptop's network: a round trip to each host, and one uplink that all hosts share.

SSH goes through it by a proxy command, so traffic between hosts does not. The command hands its
input and output to the link, which is a process of its own and takes none of the client's GIL.
"""

import contextlib
import json
import os
import queue
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
import time
from unittest import mock

_PACKET = 1 << 14
# How far senders may run ahead of the uplink, as in a router's queue.
_QUEUED_SECONDS = 0.05
_HAND_OVER = (
    "import _socket as s, struct, sys; link = s.socket(s.AF_UNIX); link.connect(sys.argv[1]); "
    "link.sendmsg([sys.argv[2].encode()], [(s.SOL_SOCKET, s.SCM_RIGHTS, struct.pack('2i', 0, 1))]);"
    " link.recv(1)"
)


class Link:
    """`up` and `down` count the bytes from and to the client, SSH's own included."""

    def __init__(self, path):
        self._path = path
        self.proxy_command = shlex.join([sys.executable, "-IS", "-c", _HAND_OVER, path]) + " %p"

    def _count(self, way):
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(self._path)
            link.sendall(b"count")
            return json.loads(link.recv(100))[way]

    up = property(lambda self: self._count("up"))
    down = property(lambda self: self._count("down"))

    @contextlib.contextmanager
    def forwarding(self, port):
        """A loopback port that leads over the link to `port`, for traffic that is not SSH's."""

        def hand_over(client):
            with client, socket.socket(socket.AF_UNIX) as link, contextlib.suppress(OSError):
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                link.connect(self._path)
                socket.send_fds(link, [str(port).encode()], [client.fileno()] * 2)
                link.recv(1)
                client.shutdown(socket.SHUT_RDWR)

        def accept():
            while (client := listener.accept()[0]) and not ended.is_set():
                _in_thread(hand_over, client)
            client.close()

        ended = threading.Event()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            accepting = _in_thread(accept)
            try:
                yield listener.getsockname()[1]
            finally:
                ended.set()
                socket.create_connection(listener.getsockname()).close()
                accepting.join()


@contextlib.contextmanager
def slow_link(round_trip=0.05, megabits=20):
    """Handles made in the block use the link, and so do their `ssh_config()` and subprocesses."""
    with tempfile.TemporaryDirectory(prefix="link-", dir="/tmp") as folder:
        link = Link(f"{folder}/socket")
        command = [sys.executable, "-I", __file__, f"{folder}/socket", round_trip, megabits]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with (
            subprocess.Popen(list(map(str, command)), **pipes) as process,
            mock.patch.dict(os.environ, TPUKIT_SSH_PROXY_COMMAND=link.proxy_command),
        ):
            assert process.stdout.readline() == b"ready\n"
            yield link


def _in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _sleep_until(moment):
    time.sleep(max(moment - time.monotonic(), 0))


class _Network:
    def __init__(self, round_trip, megabits):
        self._delay = round_trip / 2
        self._rate = megabits * 1e6 / 8
        self._counts = {"up": 0, "down": 0}
        self._free_at = 0.0
        self._lock = threading.Lock()

    def serve(self, listener):
        while True:
            _in_thread(self._answer, listener.accept()[0])

    def _answer(self, caller):
        with caller, contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            word, ends, *_ = socket.recv_fds(caller, 100, 2)
            for end in ends:
                stack.callback(os.close, end)
                os.set_blocking(end, True)
            if not ends:
                caller.sendall(json.dumps(self._counts).encode())
                return
            time.sleep(2 * self._delay)  # TCP's handshake.
            with socket.create_connection(("127.0.0.1", int(word))) as host:
                host.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

                def upward():
                    self._carry("up", ends[0], host.fileno())
                    with contextlib.suppress(OSError):
                        host.shutdown(socket.SHUT_RDWR)

                sender = _in_thread(upward)
                self._carry("down", host.fileno(), ends[1])
                # The client learns of the end once nobody holds its pipe: the link or the command.
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), ends[1])
                caller.close()
                sender.join()

    def _carry(self, way, source, target):
        in_flight = queue.Queue(1024)

        def deliver():
            is_open = True
            while packet := in_flight.get():
                due, data = packet
                _sleep_until(due)
                try:
                    while data and is_open:
                        data = data[os.write(target, data) :]
                except OSError:
                    is_open = False

        courier = _in_thread(deliver)
        with contextlib.suppress(OSError):
            while data := os.read(source, _PACKET if way == "up" else 4 * _PACKET):
                with self._lock:
                    self._counts[way] += len(data)
                    sent = time.monotonic()
                    if way == "up":
                        sent = self._free_at = max(self._free_at, sent) + len(data) / self._rate
                in_flight.put((sent + self._delay, data))
                _sleep_until(sent - _QUEUED_SECONDS)
        in_flight.put(None)
        courier.join()


if __name__ == "__main__":
    _listener = socket.create_server(sys.argv[1], family=socket.AF_UNIX, backlog=512)
    _in_thread(_Network(*map(float, sys.argv[2:])).serve, _listener)
    print("ready", flush=True)
    sys.stdin.read()
