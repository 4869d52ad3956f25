"""How long one key's chat waits for its first token while another key keeps a replica busy.

    python -m benchmarks.key_fairness MODEL [--max-running 8] [--waiting 200] [--chats 30] [--tokens 64]

It starts a server of its own. The busy key first keeps the batch just full, and then a queue behind it too.
Every request has a new photograph. It fails if the queue makes the median or the mean over twice as long.
"""

import argparse
import asyncio
import base64
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx

from benchmarks.fairness import photograph
from tests.support.cluster import Cluster, make_keys

MOST_RATIO = 2.0


def body(tokens):
    url = "data:image/jpeg;base64," + base64.b64encode(photograph((640, 480))).decode()
    image = {"type": "image_url", "image_url": {"url": url, "detail": "low"}}
    message = {"role": "user", "content": [image, {"type": "text", "text": "Describe this."}]}
    return {"model": "m", "messages": [message], "max_tokens": tokens, "ignore_eos": True}


async def first_token_seconds(site, keys, max_running, waiting, chats, tokens):
    """Each chat's, and how many requests the replica had before each."""
    finished, limits = [], httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=site.url, timeout=None, trust_env=False, limits=limits) as client:

        async def ask(name, asked):
            headers = {"authorization": f"Bearer {keys[name]}"}
            (await client.post("/v1/chat/completions", json=asked, headers=headers)).raise_for_status()

        async def keep_asking():
            while True:
                await ask(
                    "batch", await asyncio.to_thread(body, random.randint(tokens // 2, tokens * 3 // 2))
                )
                finished.append(time.monotonic())

        async with asyncio.TaskGroup() as group:
            busy = [group.create_task(keep_asking()) for _ in range(max_running + waiting)]
            while len(finished) < max_running:
                await asyncio.sleep(0.1)
            waits, held, pause = [], [], 1.0
            for _ in range(chats):
                await asyncio.sleep(random.uniform(0, 2 * pause))  # so that chats fall anywhere in a step
                [replica] = (await asyncio.to_thread(site.http.get, "/v1/models/m/replicas")).json()
                held.append(replica["stats"]["open"])
                asked, sent = await asyncio.to_thread(body, 1), time.monotonic()
                await ask("chat", asked)
                waits.append(time.monotonic() - sent)
                pause = statistics.median(waits)
            for task in busy:
                task.cancel()
    return waits, held


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--max-running", type=int, default=8)
    parser.add_argument("--waiting", type=int, default=200)
    parser.add_argument("--chats", type=int, default=30)
    parser.add_argument("--tokens", type=int, default=64, help="in the busy key's answers, give or take half")
    parser.add_argument("--backend", default="native")
    arguments, runs = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as root, Cluster(Path(root)) as cluster:
        cluster.supervisor("serve")
        options = {"max_running": arguments.max_running, "backend": arguments.backend}
        cluster.site.launch(arguments.model, "m", **options)
        keys = make_keys(cluster.site, "batch", "chat")
        for waiting in 0, arguments.waiting:
            waits, held = asyncio.run(
                first_token_seconds(
                    cluster.site, keys, arguments.max_running, waiting, arguments.chats, arguments.tokens
                )
            )
            runs.append([statistics.median(waits), statistics.mean(waits), max(waits)])
            times = "median {:.2f} s, mean {:.2f} s, at most {:.2f} s".format(*runs[-1])
            print(f"{waiting} waiting: {times}; the replica had {min(held)} to {max(held)} open", flush=True)
    ratios = [queued / alone for alone, queued in zip(*runs, strict=True)]
    print("Ratios: median {:.2f}, mean {:.2f}, longest {:.2f}".format(*ratios))
    sys.exit(max(ratios[:2]) > MOST_RATIO)


if __name__ == "__main__":
    main()
