import asyncio
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.cluster import Cluster, make_keys
from tests.support.photos import user
from tests.support.server import eventually
from tests.support.tiny import build
from vlplat.fairness import FairQueue, FairSemaphore, FairThreadPool, current_key, has_room


@pytest.mark.parametrize("seed", range(20))
def test_queue_keeps_each_keys_order_and_passes_a_key_over_once_for_each_other(seed):
    generator, queue = random.Random(seed), FairQueue()
    put, taken, passed_over = Counter(), Counter(), Counter()
    for _ in range(1000):
        if generator.random() < 0.6:
            key = generator.choices("abc", (20, 2, 1))[0]
            queue.put(key, put[key])
            put[key] += 1
        elif queue:
            key, number = queue.take()
            queue.finish(key)
            assert number == taken[key]
            taken[key] += 1
            passed_over.update(list(put - taken))
            passed_over[key] = 0
            assert max(passed_over.values()) <= 2


def test_free_place_goes_to_the_key_with_the_fewest_running():
    queue = FairQueue()
    for key in ["long"] * 5 + ["short"] * 5:
        queue.put(key, None)
    assert [queue.take()[0] for _ in range(2)] == ["long", "short"]
    for _ in range(4):
        queue.finish("short")
        assert queue.take()[0] == "short"


@pytest.mark.parametrize("seed", range(20))
def test_full_queue_takes_a_newcomer_and_stays_bounded(seed):
    generator, held = random.Random(seed), Counter()
    capacity = generator.randint(1, 60)
    while has_room(held, "batch", 1, capacity):
        held["batch"] += 1
    assert held["batch"] == capacity
    assert has_room(held, "chat", 1, capacity)
    for _ in range(2000):
        key, amount = generator.choice(["batch", *"abcdef"]), generator.randint(1, 3)
        if has_room(held, key, amount, capacity):
            held[key] += amount
        if generator.random() < 0.2:
            held -= Counter([key])
        assert held.total() <= capacity + max(1, capacity / 4)


def test_thread_pool_runs_another_keys_work_next_and_passes_failures_on():
    release, order = threading.Event(), []

    def submit_all():
        with FairThreadPool(1, "test") as pool:
            current_key.set("batch")
            pool.submit(release.wait)
            futures = [pool.submit(lambda: order.append(current_key.get())) for _ in range(4)]
            assert futures[0].cancel()
            current_key.set("chat")
            pool.submit(lambda: order.append(current_key.get()))
            failing = pool.submit(int, "x")
            release.set()
        return failing.exception()

    with ThreadPoolExecutor(1) as own_context:
        assert isinstance(own_context.submit(submit_all).result(), ValueError)
    assert order == ["chat", "batch", "batch", "batch"]


@pytest.mark.parametrize("seed", range(10))
def test_semaphore_loses_no_slot_whenever_its_users_are_cancelled(seed):
    generator, inside, most = random.Random(seed), set(), []

    async def use(semaphore, key, pauses):
        async with semaphore.slot(key):
            inside.add(task := asyncio.current_task())
            most.append(len(inside))
            try:
                for _ in range(pauses):
                    await asyncio.sleep(0)
            finally:
                inside.remove(task)

    async def run():
        semaphore, tasks = FairSemaphore(3), []
        for _ in range(300):
            tasks.append(asyncio.create_task(use(semaphore, generator.choice("aab"), generator.randrange(9))))
            generator.choice(tasks[-8:]).cancel()
            await asyncio.sleep(0)
        await asyncio.wait(tasks)
        await asyncio.gather(*(use(semaphore, "a", 2) for _ in range(3)))

    asyncio.run(asyncio.wait_for(run(), 60))
    assert max(most) == most[-1] == 3


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_chat_goes_ahead_of_another_keys_queue(tmp_path, backend):
    with Cluster(tmp_path) as cluster, ThreadPoolExecutor(40) as pool:
        cluster.supervisor("serve")
        site, finished = cluster.site, []
        site.launch(build("llava", tmp_path / "llava"), "m", backend=backend, max_running=2)
        keys = make_keys(site, "batch", "chat")

        def ask(name, tokens):
            body = {"model": "m", "messages": [user("Hi")], "max_tokens": tokens, "ignore_eos": True}
            headers = {"authorization": f"Bearer {keys[name]}"}
            response = site.http.post("/v1/chat/completions", json=body, headers=headers)
            finished.append(name)
            return response.status_code

        def have_all_arrived():
            [replica] = site.http.get("/v1/models/m/replicas").json()
            return replica["stats"].get("open", 0) + len(finished) >= 40

        batch = [pool.submit(ask, "batch", 150) for _ in range(40)]
        eventually(have_all_arrived, 120)
        before = len(finished)
        assert ask("chat", 1) == 200
        assert finished.index("chat") - before <= 6 < 30 - before
        assert {request.result() for request in batch} == {200}


@pytest.mark.slow
def test_key_that_has_filled_the_queue_is_refused_and_another_is_not(tmp_path):
    with Cluster(tmp_path) as cluster, ExitStack() as streams:
        cluster.supervisor("serve")
        cluster.launch(max_queue=4)
        keys = make_keys(cluster.site, "batch", "chat")

        def status(name):
            body = {"model": "m", "messages": [user("Hi")], "max_tokens": 4000, "stream": True}
            headers = {"authorization": f"Bearer {keys[name]}"}
            stream = cluster.site.http.stream("POST", "/v1/chat/completions", json=body, headers=headers)
            return streams.enter_context(stream).status_code

        assert [status("batch") for _ in range(5)] == [200] * 4 + [429]
        assert [status("chat"), status("chat"), status("batch")] == [200, 429, 429]
