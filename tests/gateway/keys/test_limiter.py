"""Gateways' limiters and the supervisor's ledger, with a clock and a link that the test moves."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from vlplat.cluster.rate_limits import LEASE_SECONDS, Ledger, Spending
from vlplat.gateway.keys.limiter import Limiter
from vlplat.gateway.keys.permit import Permit, as_duration
from vlplat.gateway.monitoring.request_log import RequestRecord
from vlplat.protocol.api.validation import validate
from vlplat.protocol.chat import Finished
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.keys import Caller, KeyInfo, KeyLimits


class World:
    def __init__(self, **limits):
        self.now, self.fault, self.late, self.calls = 0.0, None, [], 0
        self.caller = Caller(
            "id", "k", "chat", KeyInfo(name="k", role="chat", created=0, ends_with="", **limits)
        )
        self.restart()
        table = SimpleNamespace(keys={"id": self.caller.key}, refresh=self.refresh)
        self.gateways = [Limiter(self, table, lambda: self.now) for _ in range(2)]

    def restart(self):
        self.ledger = Ledger(lambda: self.now)

    async def refresh(self):
        if self.fault:
            raise VlplatError("It is away.", 503)

    async def call(self, _, report, seconds):
        self.calls += 1
        await asyncio.sleep(0)
        if self.fault == "late":
            self.late.append(report)
        verdict = self.ledger.take(report) if self.fault in (None, "unanswered") else None
        await self.refresh()
        return verdict

    async def report(self):
        for gateway in self.gateways * 2:
            await gateway.report()

    async def start(self, gateway=0, prompt=0):
        """Gives an open request, or the seconds that its refusal says to wait."""
        record = RequestRecord("r", None)
        permit = Permit(self.gateways[gateway].account_of(self.caller), "k", record)
        try:
            await permit.admit()
            if prompt:
                await permit.reserve(prompt, 10)
        except VlplatError:
            await permit.close(429)
            return int(permit._headers()["retry-after"])

        async def end(tokens=0, status=200):
            record.observe(0, Finished("stop", tokens, 0, 0, 0))
            await permit.close(status)

        return end

    async def count_started(self, tries, prompt=0):
        started = await asyncio.gather(*(self.start(number % 2, prompt) for number in range(tries)))
        return sum(map(callable, started))


def test_key_with_no_rate_has_no_account_and_so_costs_no_call():
    world = World(models=["m"], expires_at=2**40)
    assert world.gateways[0].account_of(world.caller) is None


@pytest.mark.parametrize(("limits", "count"), [({"rpm": 7}, 7), ({"concurrency": 3}, 3), ({"tpm": 500}, 5)])
def test_requests_that_start_together_at_two_gateways_share_one_limit(limits, count):
    assert asyncio.run(World(**limits).count_started(50, prompt=90)) == count


def test_request_larger_than_the_limit_runs_and_is_paid_off():
    async def run(world):
        await (await world.start(prompt=1))(30_000)
        assert await world.start(1) == 121
        world.now += 120
        assert await world.start(1) == 1
        world.now += 1
        assert callable(await world.start(1, prompt=30_000))

    asyncio.run(run(World(tpm=10_000)))


def test_full_queue_costs_no_request_and_a_bad_body_does():
    async def run(world):
        for status in (429, 503, 400):
            await (await world.start())(status=status)
        assert await world.start() == 60

    asyncio.run(run(World(rpm=1)))


def test_slots_of_a_silent_gateway_come_back_and_a_live_one_keeps_its_own():
    async def run(world):
        assert await world.count_started(2) == 2
        world.now += LEASE_SECONDS - 1
        await world.gateways[0].report()
        assert await world.start(0) == 1
        world.now += 2
        assert [callable(await world.start(0)) for _ in range(2)] == [True, False]

    asyncio.run(run(World(concurrency=2)))


def test_each_gateway_goes_on_alone_from_the_last_count_and_tells_a_new_supervisor():
    async def run(world):
        assert await world.count_started(6) == 6
        await world.report()
        world.fault = "down"
        assert await world.count_started(20) == 2 * 4
        world.restart()
        world.fault = None
        await world.report()
        assert await world.count_started(20) == 0

    asyncio.run(run(World(rpm=10)))


@pytest.mark.parametrize("seed", range(10))
def test_count_is_exact_after_reports_that_were_lost_late_or_unanswered(seed):
    async def run(world, chance):
        running, requests, tokens = [], 0, 0
        for _ in range(200):
            world.fault = chance.choice([None, None, None, "down", "late", "unanswered"])
            if chance.random() < 0.3:
                await world.report()
            elif running and chance.random() < 0.5:
                tokens += (cost := chance.randrange(300))
                await running.pop(chance.randrange(len(running)))(cost)
            elif callable(end := await world.start(chance.randrange(2), chance.randrange(1, 200))):
                running, requests = [*running, end], requests + 1
            if world.late and chance.random() < 0.3:
                world.ledger.take(world.late.pop(chance.randrange(len(world.late))))
        world.fault = None
        for end in running:
            await end()
        await world.report()
        assert [own.account_of(world.caller).allowance.used for own in world.gateways] == [
            (requests, tokens)
        ] * 2
        assert await world.count_started(9) == 4

    async def introduced(world):
        """A gateway that the supervisor has never heard is taken as one that outlived a restart."""
        for gateway in world.gateways:
            gateway.account_of(world.caller).follow("idle", Spending)
        await world.report()
        await run(world, random.Random(seed))

    asyncio.run(introduced(World(rpm=10**6, tpm=10**6, concurrency=4)))


@pytest.mark.parametrize("seed", range(5))
def test_client_that_obeys_retry_after_always_passes_and_keeps_to_the_rates(seed):
    async def run(world, chance):
        spent = 0
        for _ in range(200):
            if not callable(end := await world.start(chance.randrange(2), 50)):
                world.now += end
                end = await world.start(chance.randrange(2), 50)
            assert spent < 1000 * (1 + world.now / 60)
            spent += (cost := chance.choice([1, 1, 1, 100, 3000]))
            await end(cost)
        assert 30 * (1 + world.now / 60) >= 200
        world.now += 3600
        await world.report()
        assert [gateway._accounts for gateway in world.gateways] == [{}, {}]

    asyncio.run(run(World(rpm=30, tpm=1000), random.Random(seed)))


def test_durations_are_written_as_openai_writes_them():
    written = [as_duration(seconds) for seconds in (0, 0.012, 1, 59.999, 90.5, 360, 3600)]
    assert written == ["0s", "12ms", "1s", "59.999s", "1m30.5s", "6m0s", "1h0m0s"]


@pytest.mark.parametrize(
    "fields",
    [{"rpm": 0}, {"tpm": True}, {"concurrency": 1.5}, {"models": []}, {"models": "m"}, {"models": ["a,b"]}]
    + [{"expires": own} for own in ("30", "0d", "1y", "-1d", "2030-01-01", "9999999999w", 30)]
    + [{"rmp": 1}],
    ids=str,
)
def test_bad_limit_is_refused_by_name(fields):
    with pytest.raises(VlplatError, match=f"^{next(iter(fields))}"):
        validate(fields, KeyLimits)


def test_requests_that_wait_for_the_supervisor_share_a_call():
    """Or a key could start only one request for each round trip."""

    async def run(world):
        ends = await asyncio.gather(*(world.start(prompt=1) for _ in range(200)))
        assert [callable(end) for end in ends] == [True] * 150 + [False] * 50
        await asyncio.gather(*(end(7) for end in ends[:150]))
        assert world.gateways[0].account_of(world.caller).allowance.used == (150, 7 * 150)
        assert world.calls < 15

    asyncio.run(run(World(rpm=1000, tpm=10**6, concurrency=150)))


@pytest.mark.parametrize("seed", range(10))
def test_requests_that_are_cancelled_while_they_share_a_call_keep_nothing(seed):
    async def run(world, chance):
        async def ask():
            permit = Permit(world.gateways[0].account_of(world.caller), "k", RequestRecord("r", None))
            try:
                await permit.admit()
                inside.add(permit)
                assert len(inside) <= 5
                await permit.reserve(50, 10)
            except VlplatError:
                pass
            finally:
                inside.discard(permit)
                await permit.close(503)

        tasks, inside = [], set()
        for _ in range(300):
            tasks += [asyncio.create_task(ask()) for _ in range(chance.randrange(3))]
            for task in chance.sample(tasks[-9:], min(len(tasks), chance.randrange(2))):
                task.cancel()
            await asyncio.sleep(0)
        await asyncio.wait(tasks)
        assert not any(task.exception() for task in tasks if not task.cancelled())
        await world.report()
        assert world.gateways[0].account_of(world.caller).allowance.used == (0, 0)
        assert await world.count_started(9) == 5

    asyncio.run(run(World(rpm=1000, tpm=10**6, concurrency=5), random.Random(seed)))


@pytest.mark.parametrize("fault", [None, "down"])
def test_lowering_a_busy_keys_limits_makes_no_debt(fault):
    async def run(world):
        world.fault = fault
        for _ in range(600):
            await (await world.start(prompt=1))(1000)
        world.caller.key.rpm, world.caller.key.tpm = 6, 600
        assert await world.start() == 10
        world.now += 10
        assert callable(await world.start())

    asyncio.run(run(World(rpm=600, tpm=600_000)))
