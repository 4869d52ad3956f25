"""Stand-ins for outside services, on loopback: any web server, and the model hubs."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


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
        return int(self.headers.get("Range", "0").removeprefix("bytes=").rstrip("-"))

    def send_file(self, data, until=None, **headers):
        """Honours Range. With `until`, it promises the whole and stops at that byte."""
        if start := self.first_byte:
            headers["Content_Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        self.reply(206 if start else 200, data[start:until], len(data) - start, **headers)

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


def hub(folder):
    """Serves `folder` as acme/tiny. acme/stalls stops in mid-file, and acme/gated is gated."""
    files = _files(folder)
    commit = "a" * 40

    def entry(name, data):
        large = {"lfs": {"oid": _etag(name, data), "size": len(data), "pointerSize": 134}}
        oid = {"oid": _etag("", data)} | (large if _is_weights(name) else {})
        return {"type": "file", "path": name, "size": len(data)} | oid

    def answer(exchange):
        steps = urlsplit(exchange.path).path.strip("/").split("/")
        is_api = steps[:2] == ["api", "models"]
        name = "/".join(steps[2:4] if is_api else steps[:2])
        if name == "acme/gated":
            return exchange.reply(403, b"{}", X_Error_Code="GatedRepo")
        if name not in ("acme/tiny", "acme/stalls"):
            return exchange.reply(404, b"{}", X_Error_Code="RepoNotFound")
        if is_api and "tree" in steps:
            return exchange.reply(200, json.dumps([entry(*file) for file in files.items()]).encode())
        if is_api:
            return exchange.reply(200, json.dumps({"id": name, "sha": commit}).encode())
        data = files[steps[-1]]
        headers = {"ETag": f'"{_etag(steps[-1], data)}"', "X_Repo_Commit": commit}
        return _send(exchange, name, steps[-1], data, **headers)

    return web_server(answer)


def modelscope(folder):
    """Serves `folder`, as it is at each request, like `hub`. acme/private wants the token "sesame"."""

    def answer(exchange):
        url, files = urlsplit(exchange.path), _files(folder)
        name, _, rest = url.path.removeprefix("/api/v1/models/").partition("/repo")
        if name == "acme/private" and exchange.headers["Cookie"] != "m_session_id=sesame":
            refusal = {"Code": 10010101004, "Message": "no permission", "Success": False}
            return exchange.reply(200, json.dumps(refusal).encode())
        if name not in ("acme/tiny", "acme/stalls", "acme/private", "acme/escapes"):
            return exchange.reply(404, b"{}")
        if rest != "/files":
            [path] = parse_qs(url.query)["FilePath"]
            return _send(exchange, name, path, files[path])
        if name == "acme/escapes":
            files["../escaped.json"] = b"{}"
        listing = [{"Type": "tree", "Path": "folder.json", "Size": 0, "Sha256": ""}] + [
            {"Type": "blob", "Path": path, "Size": len(data), "Sha256": hashlib.sha256(data).hexdigest()}
            for path, data in files.items()
        ]
        body = {"Code": 200, "Data": {"Files": listing}, "Success": True}
        return exchange.reply(200, json.dumps(body).encode())

    return web_server(answer)


def _files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()} | {"model.onnx": b"unwanted"}


def _is_weights(name):
    return name.endswith(".safetensors")


def _send(exchange, model, name, data, **headers):
    """acme/stalls sends the first half of its weights, and the rest only to a request that resumes."""
    if model == "acme/stalls" and _is_weights(name) and exchange.command == "GET" and not exchange.first_byte:
        exchange.send_file(data, until=len(data) // 2, **headers)
        return exchange.stall()
    return exchange.send_file(data, **headers)


def _etag(name, data):
    if _is_weights(name):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
