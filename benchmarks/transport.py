"""What a connection between two processes costs: its start, its calls and its memory.

python -m benchmarks.transport [--connections 500]
"""

import argparse
import asyncio
import os
import statistics
import sys
import time

import psutil

from vlplat.cluster.rpc import transport
from vlplat.cluster.rpc.actors import Peer, actor_pool
from vlplat.cluster.rpc.certificates import derive_ca_key, make_contexts

TOKEN = "a token for a benchmark"


class Sink:
    async def take(self, data):
        return len(data)


async def listen():
    transport.use_token(TOKEN)
    async with actor_pool("127.0.0.1") as pool:
        await pool.serve("sink", Sink())
        print(pool.port, flush=True)
        await asyncio.to_thread(sys.stdin.read)


def show(label, value, unit):
    print(f"{label:44} {value:10.2f} {unit}")


async def measure(connections):
    started = time.perf_counter()
    ca_key = derive_ca_key(TOKEN)
    show("Deriving the CA's key, once for a node", (time.perf_counter() - started) * 1000, "ms")
    started = time.perf_counter()
    context = make_contexts(ca_key).client
    show("Making a certificate, once for a process", (time.perf_counter() - started) * 1000, "ms")

    transport.use_token(TOKEN)
    pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
    child = await asyncio.create_subprocess_exec(sys.executable, "-m", __spec__.name, "--listen", **pipes)
    port, memory = int(await child.stdout.readline()), psutil.Process(child.pid).memory_info
    before, started = memory().rss, time.perf_counter()
    opened = [await asyncio.open_connection("127.0.0.1", port, ssl=context) for _ in range(connections)]
    show("A handshake", (time.perf_counter() - started) / connections * 1000, "ms")
    show("The listener's memory for a connection", (memory().rss - before) / connections / 2**10, "KiB")
    for _, writer in opened:
        writer.transport.abort()

    peer = Peer(f"127.0.0.1:{port}", "sink")
    for size, count in ((100, 1000), (2**20, 50), (20 * 2**20, 10)):
        data, times = os.urandom(size), []
        for _ in range(count):
            started = time.perf_counter()
            await peer.call(Sink.take, data)
            times.append(time.perf_counter() - started)
        show(f"A call with {size:,} bytes, the median", statistics.median(times) * 1000, "ms")
    child.stdin.close()
    await child.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--connections", type=int, default=500)
    parser.add_argument("--listen", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    asyncio.run(listen() if options.listen else measure(options.connections))


if __name__ == "__main__":
    main()
