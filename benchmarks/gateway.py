"""What the gateway and the actors cost, measured on loopback with a backend that computes nothing.

    python -m benchmarks.gateway [first] [streams] [length] [--streams 256] [--rate 6400] [--seconds 5]

`first` times the first token of requests sent in turn, with text alone and with a new 100 KB image.
`streams` offers `--rate` tokens a second over `--streams` streams, and shows what arrived and how late.
`length` compares the processor time for a token early and late in long answers.
It fails if a token is lost, repeated or out of order, or if `first` or `streams` misses its goal.
"""

import argparse
import asyncio
import base64
import io
import json
import os
import re
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
from PIL import Image

from tests.support import weightless
from tests.support.cluster import Cluster

FIRST_TOKEN_GOAL, RATE_GOAL = 0.010, 5000
FIRST_REQUESTS, WARM_UP_REQUESTS = 100, 20
LONG_STREAMS, LONG_TOKENS, LONG_STEP_SECONDS = 8, 3000, 0.002
TOKEN = re.compile(rb'"content":"(\d+)@([\d.]+) "')


class Connection(asyncio.Protocol):
    """A bare HTTP client, because a library's would cost more for a token than the server does."""

    def __init__(self, arrivals):
        self.arrivals = arrivals  # for each token, when it came and how long after it was made

    def connection_made(self, transport):
        self.transport = transport

    async def ask(self, model, content, tokens):
        """Gives the seconds to the first token, once the answer is whole."""
        messages = [{"role": "user", "content": content}]
        body = json.dumps({"model": model, "messages": messages, "max_tokens": tokens, "stream": True})
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        request = f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()
        self._positions, self._rest, self._first_at = [], b"", None
        self._ended, sent_at = asyncio.get_running_loop().create_future(), time.monotonic()
        self.transport.write(request)
        last_words = await self._ended
        if self._positions != list(range(tokens)):
            sys.exit(f"Not the {tokens} tokens in order, but {len(self._positions)}, and then: {last_words}")
        return self._first_at - sent_at

    def data_received(self, data):
        now, data = time.monotonic(), self._rest + data
        whole, _, self._rest = data.rpartition(b"\n\n")
        for position, made_at in TOKEN.findall(whole):
            self._first_at = self._first_at or now
            self._positions.append(int(position))
            self.arrivals.append((now, now - float(made_at)))
        if data.endswith(b"\r\n0\r\n\r\n") or b'{"error"' in data:
            self._end(data[-400:])

    def connection_lost(self, error):
        self._end(f"the connection closed ({error})")

    def _end(self, last_words):
        if not self._ended.done():
            self._ended.set_result(last_words)


async def connect(port, arrivals):
    loop = asyncio.get_running_loop()
    return (await loop.create_connection(lambda: Connection(arrivals), "127.0.0.1", port))[1]


def spread(seconds):
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return ", ".join(f"p{rank} {cuts[rank - 1] * 1000:.1f} ms" for rank in (50, 90, 99))


def with_new_image():
    file = io.BytesIO()
    Image.frombytes("RGB", (400, 400), os.urandom(3 * 400 * 400)).save(file, "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]


class Rig:
    """One `vlplat serve`, whose process holds the gateway, the supervisor and the worker."""

    def __init__(self, cluster):
        self.port, self._cluster = cluster.site.port, cluster
        self._processes = {"gateway": psutil.Process(cluster.supervisor("serve").pid)}
        cluster.wait_for_workers(1)

    @contextmanager
    def model(self, name, step_seconds, places=1):
        site, folder = self._cluster.site, self._cluster.root / name
        weightless.install(folder, step_seconds=step_seconds)
        site.launch(folder, name, backend="weightless", max_queue=max(places, 512))
        self._processes |= {"replica": psutil.Process(site.replica(name)["pid"]), "client": psutil.Process()}
        yield
        site.http.delete(f"/v1/models/{name}").raise_for_status()

    def processor_seconds(self):
        return {name: sum(process.cpu_times()[:2]) for name, process in self._processes.items()}

    def cost_since(self, before, count):
        now = self.processor_seconds()
        return ", ".join(f"{name} {(now[name] - before[name]) / count * 1e6:,.0f} µs" for name in now)

    async def watch(self, arrivals, start, stop):
        """The tokens between two counts of arrivals, and the processor time for each."""
        while len(arrivals) < start:
            await asyncio.sleep(0.02)
        start, before = len(arrivals), self.processor_seconds()
        while len(arrivals) < stop:
            await asyncio.sleep(0.02)
        return arrivals[start:], self.cost_since(before, len(arrivals) - start)

    async def ask_together(self, model, streams, tokens, arrivals):
        connections = [await connect(self.port, arrivals) for _ in range(streams)]
        await asyncio.gather(*(connection.ask(model, "Go on.", tokens) for connection in connections))
        for connection in connections:
            connection.transport.close()


async def first(rig, _):
    medians = []
    with rig.model("first", step_seconds=0.05):
        connection = await connect(rig.port, [])
        for kind, content in (("text", lambda: "Hello."), ("image", with_new_image)):
            contents = [content() for _ in range(WARM_UP_REQUESTS + FIRST_REQUESTS)]
            waits = []
            for index, content in enumerate(contents):
                if index == WARM_UP_REQUESTS:
                    waits, before = [], rig.processor_seconds()
                waits.append(await connection.ask("first", content, 1))
                await asyncio.sleep(0.005)  # so that each finds the server at rest
            print(f"first token, {kind}: {spread(waits)}")
            print(f"  processor time for a request: {rig.cost_since(before, FIRST_REQUESTS)}")
            medians.append(statistics.median(waits))
        connection.transport.close()
    return max(medians) < FIRST_TOKEN_GOAL


async def streams(rig, options):
    count, arrivals = options.streams, []
    tokens = max(10, round(options.rate * options.seconds / count))
    with rig.model("streams", step_seconds=count / options.rate, places=count):
        _, (steady, cost) = await asyncio.gather(
            rig.ask_together("streams", count, tokens, arrivals),
            rig.watch(arrivals, count * tokens * 0.2, count * tokens * 0.8),  # while all are open
        )
    rate = len(steady) / (steady[-1][0] - steady[0][0] + count / options.rate)
    print(f"{count} streams, {options.rate:,} tokens a second offered: {rate:,.0f} arrived")
    print(f"  from the backend to the client: {spread([delay for _, delay in steady])}")
    print(f"  processor time for a token: {cost}")
    return rate >= RATE_GOAL


async def length(rig, _):
    arrivals, total = [], LONG_STREAMS * LONG_TOKENS
    parts = {"early": (0.02, 0.32), "late": (0.68, 0.98)}
    with rig.model("length", LONG_STEP_SECONDS):
        _, *watched = await asyncio.gather(
            rig.ask_together("length", LONG_STREAMS, LONG_TOKENS, arrivals),
            *(rig.watch(arrivals, total * start, total * stop) for start, stop in parts.values()),
        )
    print(f"{LONG_STREAMS} answers of {LONG_TOKENS:,} tokens")
    for name, (_, cost) in zip(parts, watched, strict=True):
        print(f"  processor time for a token, {name}: {cost}")
    return True


def main():
    parts = {part.__name__: part for part in (first, streams, length)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="first, streams or length; default: all")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--rate", type=int, default=6400, help="tokens a second, over all streams")
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as root, Cluster(Path(root)) as cluster:
        rig = Rig(cluster)
        missed = [
            name
            for name in options.parts or parts
            if not asyncio.run(asyncio.wait_for(parts[name](rig, options), 60 + 2 * options.seconds))
        ]
    sys.exit(f"Short of the goal: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
