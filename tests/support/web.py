"""A stand-in for any web server, on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Exchange(BaseHTTPRequestHandler):
    def reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body) if length is None else length))
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    @property
    def first_byte(self):
        return int(self.headers.get("Range", "0").removeprefix("bytes=").partition("-")[0])

    @property
    def last_byte(self):
        """None where it asks for the file to its end."""
        last = self.headers.get("Range", "").partition("-")[2]
        return int(last) if last else None

    def send_file(self, data, until=None, **headers):
        """Honours Range. With `until`, it promises the whole and stops at that byte."""
        start, end = (
            self.first_byte,
            len(data) if self.last_byte is None else min(self.last_byte + 1, len(data)),
        )
        if is_part := "Range" in self.headers:
            headers["Content_Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        self.reply(
            206 if is_part else 200, data[start:end][: until and until - start], end - start, **headers
        )

    def stall(self):
        self.wfile.flush()
        self.server.closing.wait(60)

    def do_GET(self):
        self.server.paths.append(self.path)
        self.server.exchanges.append(self)
        with suppress(ConnectionError):
            self.server.answer(self)

    do_HEAD = do_GET

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def web_server(answer):
    """`answer(exchange)` serves each request. The server has `url`, and records `paths` and `exchanges`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Exchange) as server:
        server.answer, server.paths, server.closing = answer, [], threading.Event()
        server.exchanges = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
