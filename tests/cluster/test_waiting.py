import asyncio

from vlplat.cluster.waiting import Mailbox


def test_mailbox_gives_all_that_has_come_and_nothing_after_each_silence():
    async def read():
        mailbox = Mailbox()
        with mailbox.waking_after(0.01):
            mailbox.put(1)
            mailbox.put(2)
            return [await mailbox.take() for _ in range(3)]

    assert asyncio.run(read()) == [[1, 2], [], []]
