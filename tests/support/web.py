"""Stand-ins for outside services, on loopback: any web server, and a model hub."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class Exchange(BaseHTTPRequestHandler):
    def reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body) if length is None else length))
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def stall(self):
        self.wfile.flush()
        self.server.closing.wait(60)

    def do_GET(self):
        self.server.paths.append(self.path)
        with suppress(ConnectionError):
            self.server.answer(self)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def web_server(answer):
    """`answer(exchange)` serves each request. The server has `url`, and the `paths` that it was asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Exchange) as server:
        server.answer, server.paths, server.closing = answer, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def hub(folder):
    """Serves `folder` as acme/tiny. acme/stalls stops in mid-file, and acme/gated is gated."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()} | {"model.onnx": b"unwanted"}
    commit = "a" * 40

    def answer(exchange):
        steps = urlsplit(exchange.path).path.strip("/").split("/")
        is_api = steps[:2] == ["api", "models"]
        name = "/".join(steps[2:4] if is_api else steps[:2])
        if name == "acme/gated":
            return exchange.reply(403, b"{}", X_Error_Code="GatedRepo")
        if name not in ("acme/tiny", "acme/stalls"):
            return exchange.reply(404, b"{}", X_Error_Code="RepoNotFound")
        if is_api and "tree" in steps:
            tree = [{"type": "file", "path": p, "size": len(d), "oid": _etag(d)} for p, d in files.items()]
            return exchange.reply(200, json.dumps(tree).encode())
        if is_api:
            return exchange.reply(200, json.dumps({"id": name, "sha": commit}).encode())
        data = files[steps[-1]]
        headers = {"ETag": f'"{_etag(data)}"', "X_Repo_Commit": commit}
        if name == "acme/stalls" and steps[-1].endswith(".safetensors") and exchange.command == "GET":
            exchange.reply(200, data[: len(data) // 2], len(data), **headers)
            return exchange.stall()
        return exchange.reply(200, data, **headers)

    return web_server(answer)


def _etag(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
