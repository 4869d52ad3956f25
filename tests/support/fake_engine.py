"""An engine's server that misbehaves as a request's body says, in ways that a real one cannot be made to."""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    is_healthy = True

    def do_GET(self):
        self._send(200 if Handler.is_healthy else 503, "")

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        Handler.is_healthy = not asked.get("break")
        time.sleep(asked.get("sleep", 0))
        until = time.monotonic() + asked.get("spin", 0)
        while time.monotonic() < until:
            pass
        self._send(asked.get("status", 200), asked.get("reply", "{}"))

    def _send(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    *_, host, _, port = sys.argv
    ThreadingHTTPServer((host, int(port)), Handler).serve_forever()
