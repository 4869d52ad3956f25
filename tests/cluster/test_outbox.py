import asyncio

from vlplat.cluster.outbox import LEASE_SECONDS, Outbox
from vlplat.protocol.chat import Delta, Finished

WORD, END = Delta("word", ()), Finished("stop", 1, 0, 0, 1)


def test_each_reader_gets_its_own_requests_events_in_one_pull():
    outbox = Outbox()
    for reader, request in [("one", "a"), ("one", "b"), ("two", "c")]:
        outbox.open(reader, request)
    outbox.put([("a", WORD), ("c", WORD), ("b", END), ("b", WORD), ("unknown", WORD)])
    assert asyncio.run(outbox.pull("one", 1)) == [("a", WORD), ("b", END)]
    assert asyncio.run(outbox.pull("two", 1)) == [("c", WORD)]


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
