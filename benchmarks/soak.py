"""A long run on a cluster of real processes on loopback, bounded in count and in time.

    python -m benchmarks.soak requests [--count 100000] [--kills 100] [--minutes 60]
    python -m benchmarks.soak cycles [--count 500] [--minutes 30]

`requests` sends distinct images to a tiny LLaVA on two workers, through a separate gateway. A tenth are
abandoned, and a tenth malformed. `cycles` launches, asks and terminates a weightless model on one worker.
Both fail if a good request does, or if a warm process that was never killed grows by more than 5%.
`requests` prints the memory after each tenth, and also fails unless /v1/usage is the sum of the replies'.
"""

import argparse
import asyncio
import base64
import io
import json
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil
from PIL import Image

from benchmarks import heap_probe
from tests.support.cluster import Cluster, make_keys, send
from tests.support.photos import user
from tests.support.server import eventually

CLIENTS, ANSWER_TOKENS, TOLERANCE = 16, 4, 0.05
KILLED_PARTS = ["replica"] * 7 + ["worker"] * 2 + ["supervisor"]


def own_bytes(process):
    """Without the pages of mapped files, which the system drops as it likes, and which would hide a leak."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def measure(parts):
    """Each process's own bytes, open descriptors (sockets among them) and threads, once it is idle."""
    time.sleep(7)  # for the last pulls and aborts
    sizes = {}
    for name, root in parts.items():
        for process in (psutil.Process(root.pid), *psutil.Process(root.pid).children(recursive=True)):
            role = next((word for word in process.cmdline() if word.startswith("vlplat.")), None)
            if role or process.pid == root.pid:
                label = f"{name} {(role or '').removeprefix('vlplat.')} {process.pid}"
                looks = [
                    (own_bytes(process), process.num_fds(), process.num_threads())
                    for _ in range(3)
                    if not time.sleep(0.2)
                ]
                sizes[label] = [min(values) for values in zip(*looks, strict=True)]
    return sizes


def heap_in_use(cluster, pid):
    send(pid, heap_probe.SIGNAL)
    eventually((note := cluster.plugin / f"{pid}.heap").exists)
    blocks, allocated = map(int, note.read_text().split())
    note.unlink()
    # A request that is abandoned before its image is encoded leaves its pixels in a cache that fills slowly.
    pixels = sum(own["stats"].get("pixel_bytes", 0) for own in cluster.replicas() if own["pid"] == pid)
    return f"{blocks} Python blocks, {allocated / 2**20:.1f} MiB from malloc ({pixels / 2**20:.1f} of pixels)"


def compare(warm, last, has_kills=False):
    """Prints both, and gives whether every process stayed within the tolerance."""
    steady = has_kills or warm.keys() == last.keys()
    for label in sorted(warm.keys() & last.keys()):
        (memory, *counts), (memory_now, *counts_now) = warm[label], last[label]
        grew = any(
            now > before * (1 + TOLERANCE) for before, now in zip(warm[label], last[label], strict=True)
        )
        steady &= not grew
        print(
            f"{label:45} {memory / 2**20:6.1f} -> {memory_now / 2**20:6.1f} MiB "
            f"({memory_now / memory - 1:+.1%}), descriptors, threads {counts} -> {counts_now}{' !' * grew}"
        )
    return steady


def request_body(number, kind):
    generator, file = random.Random(number), io.BytesIO()
    size = generator.randint(20, 90), generator.randint(20, 90)
    Image.frombytes("RGB", size, generator.randbytes(3 * size[0] * size[1])).save(file, "JPEG")
    data = file.getvalue()
    fault = generator.choice(["image", "field", "json"]) if kind == "malformed" else None
    url = (
        "data:image/jpeg;base64,"
        + base64.b64encode(data[: len(data) // 2] if fault == "image" else data).decode()
    )
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": f"What is {number}?"},
    ]
    body = {"model": "m", "messages": [{"role": "user", "content": content}], "ignore_eos": True}
    body |= {
        "stream": kind == "abandoned" or generator.random() < 0.5,
        "stream_options": {"include_usage": True},
    }
    body |= {
        "max_tokens": 2000 if kind == "abandoned" else ANSWER_TOKENS,
        "temperature": -1 if fault == "field" else 1,
    }
    if not body["stream"]:
        del body["stream_options"]
    return json.dumps(body)[: -9 if fault == "json" else None]


class Clients:
    """Those that abandon a stream have a key of their own, since they never see its usage."""

    def __init__(self, url, keys, deadline):
        self.outcomes, self.usage = Counter(), Counter()
        self._url, self._keys, self._deadline = url, keys, deadline

    async def send(self, numbers):
        async def keep_sending():
            async with httpx.AsyncClient(base_url=self._url, timeout=300, trust_env=False) as client:
                for number in pending:
                    if time.monotonic() > self._deadline:
                        return
                    outcome = await self._send_one(client, number)
                    self.outcomes[outcome] += 1

        pending = iter(numbers)
        await asyncio.gather(*(keep_sending() for _ in range(CLIENTS)))

    async def _send_one(self, client, number):
        kind = {3: "abandoned", 7: "malformed"}.get(number % 10, "good")
        headers = {"authorization": f"Bearer {self._keys['leaving' if kind == 'abandoned' else 'staying']}"}
        body = request_body(number, kind)
        async with client.stream("POST", "/v1/chat/completions", content=body, headers=headers) as response:
            if kind == "abandoned" and response.status_code == 200:
                return kind
            text = (await response.aread()).decode()
        if kind == "malformed" and response.status_code == 400:
            return kind
        if kind == "good" and response.status_code == 200 and '"error"' not in text:
            last = text.removesuffix("data: [DONE]\n\n").rpartition("data: ")[2]
            if (usage := json.loads(last)["usage"])["completion_tokens"] == ANSWER_TOKENS:
                self.usage.update(requests=1, images=1, **usage["prompt_tokens_details"])
                self.usage.update({name: usage[name] for name in ("prompt_tokens", "completion_tokens")})
                return kind
        print(f"Request {number} ({kind}) got {response.status_code}: {text[-300:]}", flush=True)
        return "failed"


def kill_one(cluster, parts, generator):
    """A process that is killed is started again, as a service manager would. Gives what it was."""
    kind = generator.choice(KILLED_PARTS)
    if kind == "replica":  # one that is loading will do, too
        pids = eventually(lambda: [replica["pid"] for replica in cluster.replicas() if replica["pid"]], 120)
        send(generator.choice(pids))
        return kind
    name = kind if kind == "supervisor" else generator.choice(["one", "two"])
    parts[name].kill()
    parts[name].wait()
    parts[name] = cluster.supervisor() if kind == "supervisor" else cluster.worker(name)
    return kind


async def load_and_kill(cluster, clients, parts, numbers, kills, killed):
    sending, generator = asyncio.create_task(clients.send(numbers)), random.Random(numbers.start)
    for due in sorted(generator.sample(numbers[: int(len(numbers) * 0.98)], kills)):
        while clients.outcomes.total() < due and not sending.done():
            await asyncio.sleep(0.05)
        if not sending.done():
            killed[await asyncio.to_thread(kill_one, cluster, parts, generator)] += 1
    await sending


def wait_until_idle(cluster):
    cluster.ready(2, seconds=300)
    eventually(lambda: not any(replica["stats"].get("open") for replica in cluster.replicas()))


def is_usage_exact(site, replied):
    rows = site.http.get("/v1/usage", params={"key": "staying"}).json()["data"]
    names = "requests", "prompt_tokens", "completion_tokens", "cached_tokens", "images"
    pairs = {name: (sum(row[name] for row in rows), replied[name]) for name in names}
    print(f"Usage as stored, and as replied: {pairs}")
    return all(stored == summed for stored, summed in pairs.values())


def soak_requests(cluster, count, kills, deadline):
    from tests.support.tiny import build

    shutil.copy(heap_probe.__file__, cluster.plugin / "sitecustomize.py")
    parts = {"supervisor": cluster.supervisor(), "one": cluster.worker("one"), "two": cluster.worker("two")}
    keys = make_keys(cluster.site, "staying", "leaving")
    unreached = {"rpm": 10**6, "tpm": 10**9, "concurrency": 10**3}  # but they are kept count of
    cluster.site.http.patch("/v1/keys/leaving", json=unreached).raise_for_status()
    gateway, parts["gateway"] = cluster.gateway()
    gateway.http.headers = cluster.site.http.headers
    cluster.wait_for_workers(2)
    cluster.site.launch(build("llava", cluster.root / "llava"), "m", replicas=2, context=2048, devices="cpu")
    clients, killed, sizes, started = Clients(gateway.url, keys, deadline), Counter(), [], time.monotonic()
    for tenth in range(10):
        numbers = range(count * tenth // 10, count * (tenth + 1) // 10)
        due = kills * (tenth + 1) // 10 - kills * tenth // 10
        asyncio.run(load_and_kill(cluster, clients, parts, numbers, due, killed))
        wait_until_idle(cluster)
        sizes.append(measure(parts))
        print(f"After {numbers.stop} requests and {time.monotonic() - started:.0f} s:", flush=True)
        for label, (memory, *_) in sizes[-1].items():
            if label in sizes[0] and "decode" not in label:
                in_use = heap_in_use(cluster, int(label.split()[-1]))
                print(f"  {label:45} {memory / 2**20:6.1f} MiB; in use: {in_use}", flush=True)
    outcomes, resumed = clients.outcomes, (gateway.home / "process.log").read_text().count("lost its replica")
    print(f"{dict(outcomes)}; killed {dict(killed)}; resumed {resumed}")
    checks = compare(sizes[2], sizes[-1], bool(kills)), is_usage_exact(gateway, clients.usage)
    return all(checks) and not outcomes["failed"] and outcomes.total() == count and killed.total() == kills


def soak_cycles(cluster, count, deadline):
    parts, warm, started, done = (
        {"supervisor": cluster.supervisor(), "worker": cluster.worker("one")},
        {},
        time.monotonic(),
        0,
    )
    cluster.wait_for_workers(1)
    while done < count and time.monotonic() < deadline:
        if done == count // 10:
            cluster.site.http.get("/v1/devices")  # as below
            warm = measure(parts)
        cluster.launch(f"m{done}")
        cluster.site.chat(f"m{done}", user("Hi"), max_tokens=1).raise_for_status()
        cluster.site.http.delete(f"/v1/models/m{done}").raise_for_status()
        done += 1
    left = psutil.Process(parts["worker"].pid).children(recursive=True) + list(
        cluster.root.glob("one/scratch/*/*")
    )
    reserved = [
        device["models"] for device in cluster.site.http.get("/v1/devices").json() if device["models"]
    ]
    print(f"{done} cycles in {time.monotonic() - started:.0f} s; left behind: {left + reserved}")
    return compare(warm, measure(parts)) and not left and not reserved and done == count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["requests", "cycles"])
    parser.add_argument("--count", type=int)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--minutes", type=float, default=60)
    arguments = parser.parse_args()
    deadline, root = time.monotonic() + 60 * arguments.minutes, Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"The logs are under {root}.", flush=True)
    with Cluster(root, OMP_NUM_THREADS="1") as cluster:
        if arguments.what == "requests":
            passed = soak_requests(cluster, arguments.count or 100_000, arguments.kills, deadline)
        else:
            passed = soak_cycles(cluster, arguments.count or 500, deadline)
    print("Passed." if passed else "FAILED.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
