import asyncio
import random

import pytest
import torch

from vlplat.backends.inputs import pixel_cache
from vlplat.backends.inputs.pixel_cache import PixelCache, PixelReservation
from vlplat.fairness import current_key


def pixels(size):
    return {"pixel_values": torch.empty(size, dtype=torch.uint8)}


async def ask(cache, size):
    """The reservation, granted or still waiting."""
    reservation = PixelReservation(size)
    reservation.task = asyncio.create_task(cache.reserve(reservation))
    await asyncio.sleep(0)
    return reservation


@pytest.mark.parametrize("seed", range(5))
def test_requests_of_any_sizes_all_get_through_and_lose_no_pixels(seed):
    generator, cache, lost = random.Random(seed), PixelCache(1000, lambda: True), []

    async def pause():
        for _ in range(generator.randrange(6)):
            await asyncio.sleep(0)

    async def client(number):
        await pause()
        sizes = [generator.randint(1, 60) for _ in range(generator.choice([1, 1, 1, 2, 10]))]
        await cache.reserve(own := PixelReservation(sum(sizes) + generator.randrange(20)))
        for index, size in enumerate(sizes):
            await pause()
            cache.put(f"{number} {index}", pixels(size), own)
            cache.put(f"counted {number} {index}", pixels(generator.randint(1, 60)), None)
            assert cache.bytes <= 1000
        cache.settle(own)
        for index in range(len(sizes) if generator.random() < 0.8 else 0):  # the others are aborted
            await pause()
            lost.append(cache.take(f"{number} {index}", keep=False) is None)
        cache.release(own)

    async def run():
        await asyncio.wait_for(asyncio.gather(*map(client, range(100))), 60)

    asyncio.run(run())
    assert cache.waits > 50
    assert (len(lost) > 100, sum(lost)) == (True, 0)


def test_small_requests_pass_a_waiting_document_and_do_not_delay_it():
    async def run():
        cache = PixelCache(1000, lambda: True)
        first, second, alike = [await ask(cache, size) for size in (700, 5000, 2000)]
        small = [await ask(cache, 100) for _ in range(3)]
        assert [own.granted.done() for own in (first, second, alike, *small)] == [1, 0, 0, 1, 1, 0]
        cache.release(first)
        assert (second.granted.done(), alike.granted.done()) == (True, False)

    asyncio.run(run())


def test_room_is_taken_back_only_once_the_model_awaits_no_pixels(monkeypatch):
    monkeypatch.setattr(pixel_cache, "STALL_SECONDS", 0.01)
    answers = [False, True, True]

    async def run():
        cache = PixelCache(1000, answers.pop)
        forgotten = await ask(cache, 700)
        cache.put("old", pixels(700), forgotten)
        await cache.reserve(new := PixelReservation(700))
        cache.put("new", pixels(700), new)
        assert (answers, cache.take("old", keep=False), cache.bytes) == ([], None, 700)

    asyncio.run(run())


def test_key_that_holds_no_room_waits_behind_no_other_keys_pixels():
    async def run():
        cache = PixelCache(1000, lambda: True)
        batch = [await ask(cache, 100) for _ in range(30)]
        current_key.set("chat")
        first, second, third = [await ask(cache, 100) for _ in range(3)]
        assert first.granted.done() and not second.granted.done()
        cache.release(batch[0])
        assert second.granted.done() and not third.granted.done()

    asyncio.run(run())
