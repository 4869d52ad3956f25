"""Gateways' journals and a supervisor in one process, with faults of the disk and of their link."""

import asyncio
import json
import os
import random
from collections import Counter
from contextlib import closing

import pytest

from vlplat.cluster.supervisor.service import Supervisor
from vlplat.cluster.supervisor.store import Store
from vlplat.cluster.usage import collector, journal
from vlplat.cluster.usage.counts import UsageFilter
from vlplat.gateway.monitoring import usage_reporter
from vlplat.gateway.monitoring.request_log import RequestRecord
from vlplat.gateway.monitoring.usage_reporter import UsageReporter
from vlplat.protocol.chat import Finished
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.keys import Caller


class LossyLink:
    """To a real supervisor. It loses that share of the calls, and of their replies."""

    def __init__(self, home):
        home.mkdir(exist_ok=True)
        self.home, self.loss, self._random = home, 0.0, random.Random(0)
        self.restart()

    def restart(self):
        with closing(Store(self.home / "state.db")) as store:
            self._supervisor = Supervisor(store)

    async def call(self, method, *arguments, seconds=None):
        self._maybe_lose()
        result = await asyncio.shield(method(self._supervisor, *arguments))
        self._maybe_lose()
        return result

    def _maybe_lose(self):
        if self._random.random() < self.loss:
            raise VlplatError("Lost.", 503, "supervisor_unreachable")


class Gateway:
    def __init__(self, link, folder):
        self.reporter = UsageReporter(link, folder)
        self.path = folder / f"{self.reporter._journal.id}.jsonl"
        self._running = asyncio.create_task(self.reporter.run())

    async def answer(self, tokens=1, key="k"):
        (record := RequestRecord("id", None)).model = "m"
        record.observe(0, Finished("stop", 1, 0, 0, tokens))
        await self.reporter.count_before_reply(record, Caller(key, key, "chat"))
        return Counter({key: tokens})

    async def read(self):
        rows = json.loads(await self.reporter.read_json(UsageFilter()))
        return sum((Counter({row["key"]: row["completion_tokens"]}) for row in rows), Counter())

    async def kill(self):
        self._running.cancel()
        await asyncio.wait([self._running])
        self.reporter._journal._thread.shutdown()
        self.reporter._journal._file.release()

    async def stop(self):
        await self.reporter.close(self._running)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.fixture
def link(tmp_path, monkeypatch):
    monkeypatch.setattr(usage_reporter, "_RETRY_SECONDS", 0.002)
    monkeypatch.setattr(journal, "_RETRY_SECONDS", 0.002)
    monkeypatch.setattr(collector, "REPORT_SECONDS", 0.005)
    return LossyLink(tmp_path / "supervisor")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "journals"


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_each_reply_counts_once_through_kills_and_lost_calls(link, folder, monkeypatch, seed):
    monkeypatch.setattr(journal, "APPENDED_BYTES", 500)
    draw = random.Random(seed)

    async def run():
        gateways, told = [Gateway(link, folder) for _ in range(3)], Counter()
        for _ in range(100):
            index, link.loss = draw.randrange(3), draw.choice([0, 0.3, 0.3, 1])
            replies = [gateways[index].answer(draw.randrange(1, 99), draw.choice("abc")) for _ in range(3)]
            told += sum(await asyncio.gather(*replies), Counter())
            if (chance := draw.random()) < 0.2:
                await (gateways[index].kill() if chance < 0.15 else gateways[index].stop())
                gateways[index] = Gateway(link, folder)
            elif chance < 0.25:
                link.restart()
        link.loss = 0
        await until(lambda: set(folder.glob("*.jsonl")) == {own.path for own in gateways})
        for gateway in gateways[1:]:
            await gateway.stop()
        assert await gateways[0].read() == told
        await gateways[0].stop()
        assert not list(folder.glob("*.jsonl"))

    asyncio.run(run())


def test_read_at_one_gateway_has_the_reply_that_another_has_just_given(link, tmp_path, monkeypatch):
    monkeypatch.setattr(collector, "REPORT_SECONDS", 600)

    async def run():
        one, two, told = Gateway(link, tmp_path / "one"), Gateway(link, tmp_path / "two"), Counter()
        await asyncio.gather(one.read(), two.read())
        for _ in range(5):
            told += await one.answer()
            assert await two.read() == told
        await asyncio.gather(one.stop(), two.stop())

    asyncio.run(run())


def test_file_stays_small_while_the_supervisor_is_down(link, folder, monkeypatch):
    monkeypatch.setattr(journal, "APPENDED_BYTES", 1000)
    link.loss = 1

    async def run():
        gateway = Gateway(link, folder)
        for _ in range(200):
            await gateway.answer()
            assert gateway.path.stat().st_size < 1300
        await gateway.kill()
        link.loss = 0
        successor = Gateway(link, folder)
        assert await successor.read() == {"k": 200}
        await successor.stop()
        assert not list(folder.iterdir())

    asyncio.run(run())


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs /dev/full")  # noqa: PTH110
@pytest.mark.parametrize("fault", ["No space left", "does not answer"])
def test_failing_disk_holds_up_no_reply_and_loses_nothing_once_it_works(
    link, folder, monkeypatch, caplog, fault
):
    link.loss = 1
    caplog.set_level("INFO")

    async def run():
        gateway = Gateway(link, folder)
        told, draft = await gateway.answer(), gateway.path.with_suffix(".new")
        with monkeypatch.context() as patch:
            patch.setattr(journal, "APPENDED_BYTES", -1)
            if fault == "does not answer":
                patch.setattr(journal, "DISK_SECONDS", 0.05)
                os.mkfifo(draft)
            else:
                draft.symlink_to("/dev/full")
            for _ in range(20):
                told += await gateway.answer()
        assert caplog.text.count("Cannot write") == 1 and fault in caplog.text
        if fault == "does not answer":
            await asyncio.to_thread(draft.rename(draft.with_suffix(".pipe")).read_bytes)
        else:
            draft.unlink()
        await until(lambda: "can be written again" in caplog.text)
        told += await gateway.answer()
        await gateway.kill()
        link.loss = 0
        successor = Gateway(link, folder)
        assert await successor.read() == told
        await successor.stop()

    asyncio.run(run())


def test_journals_of_another_cluster_or_a_later_release_are_left_and_damage_is_told(
    link, folder, tmp_path, caplog
):
    async def run():
        other = LossyLink(tmp_path / "other")
        await (theirs := Gateway(other, folder)).read()
        other.loss = 1
        await theirs.answer(7)
        await theirs.kill()
        line = '[1, ["2026-01-01", "k", "k", "m"], [1, 1, 2, 0, 0]]\n'
        (later := folder / "later.jsonl").write_text(f'{{"format": 2}}\n{line}')
        (folder / "damaged.jsonl").write_text(f'{{"format": 1}}\n{line}\0\0\0\n[1, 2]\n{line}')
        (folder / "empty.jsonl").touch()
        ours = Gateway(link, folder)
        assert await ours.read() == {"k": 4}
        await ours.stop()
        assert set(folder.glob("*.jsonl")) == {theirs.path, later}
        other.loss = 0
        successor = Gateway(other, folder)
        assert await successor.read() == {"k": 7}
        await successor.stop()

    asyncio.run(run())
    assert all(text in caplog.text for text in ("2 damaged lines", "from a later vlplat", "another usage.db"))


def test_read_fails_while_usage_cannot_be_stored_and_nothing_new_is_lost(link, folder):
    async def run():
        await (gateway := Gateway(link, folder)).read()
        (path := link.home / "usage.db").write_text("not a database" * 100)
        told = await gateway.answer(5)
        with pytest.raises(VlplatError, match="move it away"):
            await gateway.read()
        path.unlink()
        assert await gateway.read() == told
        await gateway.stop()

    asyncio.run(run())
