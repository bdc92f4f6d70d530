"""An HTTP server on loopback, whose answers come from a function."""

import json
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import parse_qsl, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serve(answer, tls=None):
    """Yields the port. `answer(request)` returns a status, a JSON body and, optionally, headers."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def respond(self):
            url = urlsplit(self.path)
            headers = {name.lower(): value for name, value in self.headers.items()}
            body = self.rfile.read(int(headers.get("content-length", 0)))
            request = Request(self.command, url.path, dict(parse_qsl(url.query)), headers, body)
            status, document, *extra = answer(request)
            content = json.dumps(document).encode()
            with suppress(OSError):  # the client may have gone
                self.send_response_only(status)
                for name, value in dict(*extra, **{"content-length": len(content)}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

        def handle(self):
            with suppress(OSError):
                super().handle()

        do_GET = do_POST = respond  # noqa: N815

    with Server(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
