import asyncio

from vlplat.cluster.outbox import LEASE_SECONDS, PACE_SECONDS, Outbox
from vlplat.protocol.chat import Delta, Finished

WORD, END = Delta("word", ()), Finished("stop", 1, 0, 0, 1)


def test_each_reader_gets_its_own_requests_events_in_one_pull():
    outbox = Outbox()
    for reader, request in [("one", "a"), ("one", "b"), ("two", "c")]:
        outbox.open(reader, request)
    outbox.put([("a", WORD), ("c", WORD), ("b", END), ("b", WORD), ("unknown", WORD)])
    assert asyncio.run(outbox.pull("one", 1)) == [("a", WORD), ("b", END)]
    assert asyncio.run(outbox.pull("two", 1)) == [("c", WORD)]


def test_only_the_middle_of_an_answer_waits_for_company():
    now = 0
    outbox = Outbox(lambda: now)

    async def comes_at_once(*events):
        pulling = asyncio.create_task(outbox.pull("one", 3600))
        outbox.put(list(events))
        await asyncio.sleep(0)
        at_once = pulling.done()
        assert await pulling == list(events)  # with nothing more to push it
        return at_once

    async def run():
        nonlocal now
        outbox.open("one", "a")
        outbox.open("one", "b")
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
    outbox = Outbox(lambda: now)
    outbox.open("dead", "orphan")
    outbox.open("alive", "wanted")
    now = LEASE_SECONDS + 1
    asyncio.run(outbox.pull("alive", 0))
    assert outbox.expire() == ["orphan"]
    [(_, event)] = asyncio.run(outbox.pull("dead", 1))  # it was only paused, and must not wait for ever
    assert event.error.status == 503
