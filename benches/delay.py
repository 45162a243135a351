"""A TCP relay on loopback that delays bytes without throttling them, to simulate network latency."""

import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Queue
from urllib.parse import urlsplit

CHUNK_BYTES = 1 << 20
CHUNKS_IN_FLIGHT = 64


def forward_with_delay(source: socket.socket, sink: socket.socket, seconds: float) -> None:
    in_flight: Queue[tuple[float, bytes]] = Queue(CHUNKS_IN_FLIGHT)

    def receive() -> None:
        with suppress(OSError):
            while chunk := source.recv(CHUNK_BYTES):
                in_flight.put((time.perf_counter() + seconds, chunk))
        in_flight.put((0, b""))

    threading.Thread(target=receive, daemon=True).start()
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for due, chunk in iter(in_flight.get, (0, b"")):
            time.sleep(max(0, due - time.perf_counter()))
            sink.sendall(chunk)
        sink.shutdown(socket.SHUT_WR)


@contextmanager
def start_delay_relay(url: str, round_trip_seconds: float) -> Iterator[str]:
    """Returns a URL that reaches the same server through the relay. `url` must name its port."""
    parts = urlsplit(url)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection((parts.hostname, parts.port or 0)) as server:
                threading.Thread(target=forward_with_delay, args=(self.request, server, round_trip_seconds / 2), daemon=True).start()
                forward_with_delay(server, self.request, round_trip_seconds / 2)

    class Listener(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 128

    with Listener(("127.0.0.1", 0), Relay) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield url.replace(parts.netloc.rpartition("@")[2], f"127.0.0.1:{listener.server_address[1]}", 1)
        finally:
            listener.shutdown()
