import asyncio
import itertools
import random

from vlplat.cluster.replica.event_queue import (
    LEASE_SECONDS,
    PACE_SECONDS,
    EventQueue,
    pack_events,
    unpack_events,
)
from vlplat.protocol.chat import CallPiece, Delta, Finished, Token

WORD, END = Delta("word", ()), Finished("stop", 1, 0, 0, 1)


def test_each_reader_gets_its_own_requests_events_in_one_pull():
    event_queue = EventQueue()
    for reader, request in [("one", "a"), ("one", "b"), ("two", "c")]:
        event_queue.open(reader, request)
    event_queue.put([("a", WORD), ("c", WORD), ("b", END), ("b", WORD), ("unknown", WORD)])
    assert asyncio.run(event_queue.pull("one", 0, 1)) == [("a", WORD), ("b", END)]
    assert asyncio.run(event_queue.pull("two", 0, 1)) == [("c", WORD)]


def test_only_the_middle_of_an_answer_waits_for_company():
    now = 0
    event_queue, numbers = EventQueue(lambda: now), itertools.count()

    async def comes_at_once(*events):
        pulling = asyncio.create_task(event_queue.pull("one", next(numbers), 3600))
        event_queue.put(list(events))
        await asyncio.sleep(0)
        at_once = pulling.done()
        assert await pulling == list(events)  # with nothing more to push it
        return at_once

    async def run():
        nonlocal now
        event_queue.open("one", "a")
        event_queue.open("one", "b")
        assert await comes_at_once(("a", Delta("", ())))
        assert await comes_at_once(("a", WORD))
        assert not await comes_at_once(("a", WORD), ("a", WORD))
        assert await comes_at_once(("a", WORD), ("b", WORD))
        assert await comes_at_once(("a", WORD), ("a", END))
        assert not await comes_at_once(("b", WORD))
        now += PACE_SECONDS
        assert await comes_at_once(("b", WORD))

    asyncio.run(run())


def test_requests_of_a_reader_that_stopped_pulling_expire():
    now = 0
    event_queue = EventQueue(lambda: now)
    event_queue.open("dead", "orphan")
    event_queue.open("alive", "wanted")
    now = LEASE_SECONDS + 1
    asyncio.run(event_queue.pull("alive", 0, 0))
    assert event_queue.expire() == ["orphan"]
    [(_, event)] = asyncio.run(
        event_queue.pull("dead", 0, 1)
    )  # it was only paused, and must not wait for ever
    assert event.error.status == 503


def test_reader_gets_each_event_once_however_pulls_are_lost_repeated_or_late():
    async def run(rng):
        event_queue, received, number, strays = EventQueue(), [], 0, []
        event_queue.open("one", "a")
        events = [("a", Delta(str(index), ())) for index in range(50)] + [("a", END)]
        unput = list(events)
        while len(received) < len(events):
            strays.append(asyncio.create_task(event_queue.pull("one", rng.randint(0, number), 0.001)))
            pulling = asyncio.create_task(event_queue.pull("one", number, 0))
            count = rng.randrange(4)
            event_queue.put(unput[:count])
            del unput[:count]
            answer = await pulling
            if rng.random() < 0.6:  # or else it was lost
                received, number = received + answer, number + 1
            assert number < 1000
        await asyncio.gather(*strays)
        assert received == events

    for seed in range(10):
        asyncio.run(run(random.Random(seed)))


def test_packed_events_come_back_as_they_were():
    rng = random.Random(0)

    def tokens():
        kinds = [
            Token(3),
            Token(4),
            Token(4),
            Token(5, b"a", 0.0),
            Token(6, b"b"),
            Token(7, b"", -1.0, (Token(1),)),
        ]
        return tuple(rng.choices(kinds, k=rng.randrange(3)))

    def delta():
        own, calls = tokens(), (CallPiece(0, "f", "{"),) * (rng.random() < 0.2)
        return Delta(rng.choice(["", "a"]), own, rng.choice([own, tokens()]), rng.choice(["", "why"]), calls)

    events = [(str(number), rng.choice([END, delta(), delta()])) for number in range(300)]
    assert unpack_events(pack_events(events, {})) == (events, {})
