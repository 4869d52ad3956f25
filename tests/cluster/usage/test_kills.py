"""Usage equals the sum of the replies' usage, while real processes are killed."""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.support.cluster import Cluster, send
from tests.support.dialects import PATHS, body_for
from tests.support.photos import user
from tests.support.server import eventually
from tests.support.usage import reported, told

pytestmark = pytest.mark.slow


def ask(site, number):
    api = list(PATHS)[number % 3]
    fields = {"n": 2} if api == "chat" else {}
    body = body_for(api, [user("Hi")], 16 + number % 7, model="m", stream=number % 2 == 0, **fields)
    return told(site.http.post(PATHS[api], json=body))


@contextmanager
def clients(sites, replies, may_fail=()):
    """Gives a function that waits for some more replies."""
    is_done, numbers = threading.Event(), itertools.count()

    def keep_asking(site):
        while not is_done.is_set():
            with suppress(*may_fail):
                replies.append(ask(site, next(numbers)))

    def some_more():
        wanted = len(replies) + 16
        eventually(lambda: len(replies) >= wanted or any(own.done() for own in asking), 120)

    with ThreadPoolExecutor(8) as pool:
        asking = [pool.submit(keep_asking, sites[index % len(sites)]) for index in range(8)]
        try:
            some_more()
            yield some_more
        finally:
            is_done.set()
    for own in asking:
        own.result()


def kill(process):
    process.kill()
    process.wait()


def test_kills_of_each_part_of_a_cluster(tmp_path):
    with Cluster(tmp_path, VLPLAT_WORKER_TIMEOUT="10") as cluster:
        supervisor, worker, replies = cluster.supervisor(), cluster.worker("worker"), []
        (one, first), (two, second) = cluster.gateway("shared"), cluster.gateway("shared")
        cluster.wait_for_workers(1)
        cluster.launch()
        with clients([one, two], replies) as some_more:
            send(*cluster.ready(1))
            some_more()
            kill(worker)
            cluster.worker("worker")
            some_more()
            kill(supervisor)
            some_more()
            supervisor = cluster.supervisor()
            some_more()
        assert reported(cluster.site) == sum(replies, Counter())

        kill(supervisor)
        replies += [ask(site, 0) for site in (one, two)]
        kill(first)  # so all that it has left is in its journal
        second.terminate()
        second.wait()
        three, _ = cluster.gateway("shared")
        cluster.supervisor()
        assert eventually(lambda: three.http.get("/v1/usage").is_success, 60)
        assert reported(three) == reported(cluster.site) == sum(replies, Counter())
        assert len(list((three.home / "usage-journals").glob("*.jsonl"))) == 1


def test_kills_and_a_restart_of_the_one_process_server(tmp_path):
    with Cluster(tmp_path) as cluster:
        server, site, replies = cluster.supervisor("serve"), cluster.site, []
        cluster.launch()
        for number in range(3):
            replies.append(ask(site, number))
            server.kill() if number < 2 else server.terminate()
            server.wait()
            server = cluster.supervisor("serve")
            assert reported(site) == sum(replies, Counter())

        with clients([site], replies, [httpx.TransportError]):
            kill(server)
        cluster.supervisor("serve")
        counted, received = reported(site), sum(replies, Counter())
        # A reply can be in the journal, and not yet on its way.
        assert counted >= received and counted["requests"] <= received["requests"] + 8
