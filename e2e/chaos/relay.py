"""A loopback relay between the sandbox's operators and its API server, whose connections can be cut or silenced."""

import select
import socket
import socketserver
import threading
from contextlib import suppress


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self._target_port, self._open, self._silenced = port, set(), set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def server_close(self):
        self.shutdown()
        self.cut()
        super().server_close()

    def cut(self):
        for client in list(self._open):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def silence(self):
        """Open connections stay open and carry nothing more, as when a load balancer forgets them."""
        self._silenced = set(self._open)

    def finish_request(self, client, _):
        self._open.add(client)
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._target_port)) as server:
            other = {client: server, server: client}
            for end in other:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select(list(other), [], [])[0][0]).recv(2**16):
                if client not in self._silenced:
                    other[source].sendall(data)
            while client in self._silenced and client.recv(2**16):
                pass
        self._open.discard(client)
