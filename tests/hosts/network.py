"""The network between this machine and one host, which can stall while the host is well."""

import contextlib
import socket
import threading

ADDRESS = "127.0.0.2"


class Network:
    """Serves the host's port at another loopback address, which stands for its external one."""

    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server((ADDRESS, port))
        self._sockets = []
        self._gates = []
        self._open = threading.Event()
        self._open.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def stall(self, *, new_connections=True):
        """Hold back what the open connections carry, without ending them."""
        for gate in self._gates:
            gate.clear()
        if new_connections:
            self._open.clear()

    def resume(self):
        """Deliver all that was held back, however late."""
        self._open.set()
        for gate in self._gates:
            gate.set()

    def close(self):
        for each in (self._listener, *self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
        self.resume()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self._sockets.append(near)
                self._open.wait()
                with contextlib.suppress(ConnectionRefusedError), contextlib.ExitStack() as failed:
                    failed.callback(near.close)
                    far, gate = (
                        socket.create_connection(("127.0.0.1", self._port)),
                        threading.Event(),
                    )
                    failed.pop_all()
                    gate.set()
                    self._sockets.append(far)
                    self._gates.append(gate)
                    for ends in ((near, far, gate, True), (far, near, gate, False)):
                        threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink, gate, outward):
        """A host is never told that this machine has hung up, as when a laptop's lid closes."""
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                gate.wait()
                with contextlib.suppress(OSError):
                    sink.sendall(data)
            if not outward:
                sink.shutdown(socket.SHUT_WR)
