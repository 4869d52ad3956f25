import random
from functools import partial
from itertools import takewhile
from operator import is_not

import pytest

from vlplat.backends.native.cache_manager import CacheManager
from vlplat.backends.native.scheduler import Scheduler
from vlplat.backends.native.sequence import ImageSpan, Sequence


def scheduler_of(blocks=32, budget=16, encoded=lambda sequence, image: True):
    return Scheduler(CacheManager(blocks, block_size=4), budget, 8, encoded)


def run_step(scheduler):
    step = scheduler.schedule()
    for chunk in step.chunks:
        gives_token = chunk.end == len(chunk.sequence.tokens)
        scheduler.cache.advance(chunk.sequence, chunk.end - chunk.start)
        if gives_token:
            chunk.sequence.tokens.append(7)
    return step


def sizes(step):
    return {chunk.sequence.id: chunk.end - chunk.start for chunk in step.chunks}


def test_long_prompt_is_chunked_around_a_running_stream():
    scheduler = scheduler_of()
    scheduler.add(Sequence("stream", [1, 2]))
    run_step(scheduler)
    scheduler.add(Sequence("long", list(range(40))))
    assert [sizes(run_step(scheduler))["long"] for _ in range(4)] == [15, 15, 10, 1]
    assert len(scheduler.running[0].tokens) == 2 + 5


def test_text_passes_a_request_that_waits_for_the_encoder():
    scheduler = scheduler_of(encoded=lambda sequence, image: False)
    pictured = Sequence("pictured", [9] * 8, (ImageSpan("cat", 1, 6),))
    scheduler.add(pictured)
    scheduler.add(Sequence("text", [1, 2, 3]))
    step = run_step(scheduler)
    assert sizes(step) == {"text": 3}
    assert step.encode == [(pictured, pictured.images[0])]


@pytest.mark.parametrize(("key", "cached"), [("cat", 12), ("dog", 4)])
def test_prefix_is_shared_only_as_far_as_the_images_agree(key, cached):
    scheduler = scheduler_of()
    first = Sequence("first", [9] * 14, (ImageSpan("cat", 5, 10),))
    scheduler.add(first)
    run_step(scheduler)
    scheduler.remove(first)
    second = Sequence("second", [9] * 14, (ImageSpan(key, 5, 10),))
    scheduler.add(second)
    assert sizes(run_step(scheduler)) == {"second": 14 - cached}


def test_image_inside_a_cached_prefix_needs_no_features():
    encoded = {"cat"}
    scheduler = scheduler_of(encoded=lambda sequence, image: image.key in encoded)
    scheduler.add(Sequence("first", [9] * 14, (ImageSpan("cat", 1, 6),)))
    run_step(scheduler)
    encoded.clear()
    scheduler.add(Sequence("second", [9] * 14, (ImageSpan("cat", 1, 6),)))
    assert sizes(run_step(scheduler))["second"] == 2


def test_newest_is_preempted_when_blocks_run_out():
    scheduler = scheduler_of(blocks=5)
    scheduler.add(Sequence("old", [1] * 4))
    scheduler.add(Sequence("new", [2] * 4))
    preempted = [sequence.id for _ in range(8) for sequence in run_step(scheduler).preempted]
    assert preempted == ["new"]


@pytest.mark.parametrize("seed", range(30))
def test_every_sequence_reads_its_own_tokens_and_all_blocks_return(seed):
    """A model of the cache's memory, under random arrivals, shared prefixes, aborts and preemption."""
    rng, scheduler, memory, goals = random.Random(seed), scheduler_of(blocks=14, budget=9), {}, {}

    def slot(sequence, position):
        return sequence.blocks[position // 4], position % 4

    def content(sequence, position):
        return tuple(sequence.tokens[: position + 1]), [i.key for i in sequence.images if i.start <= position]

    for turn in range(5000):
        if turn < 150 and rng.random() < 0.4:
            tokens = [1] * rng.randrange(8, 20) + rng.choices((1, 2), k=rng.randrange(1, 10))
            sequence = Sequence(str(turn), tokens, (ImageSpan(rng.choice("ab"), 5, 8),))
            sequence.key_id = str(rng.randrange(1 + seed % 3))
            goals[sequence] = len(tokens) + rng.randrange(1, 25)
            scheduler.add(sequence)
        step = run_step(scheduler)
        assert sum(sizes(step).values()) <= 9
        for chunk in step.chunks:
            for position in range(chunk.start, chunk.end):
                memory[slot(chunk.sequence, position)] = content(chunk.sequence, position)
        for sequence in scheduler.running:
            assert all(memory[slot(sequence, p)] == content(sequence, p) for p in range(sequence.computed))
        for sequence in [s for s, goal in goals.items() if len(s.tokens) >= goal or rng.random() < 0.002]:
            scheduler.remove(sequence)
            del goals[sequence]
        if turn >= 150 and not goals:
            break
    assert not goals
    assert scheduler.cache.blocks.used == 0
    assert scheduler.preemptions > 0


def test_prompt_that_waits_for_room_is_not_walked_at_every_step(monkeypatch):
    scheduler, walks = scheduler_of(blocks=12), []
    scheduler.add(running := Sequence("running", [1] * 8))
    run_step(scheduler)
    scheduler.add(Sequence("waiting", [2] * 40))
    walk = scheduler.cache.cached_prefix
    monkeypatch.setattr(scheduler.cache, "cached_prefix", lambda s: walks.append(s) or walk(s))
    assert [sizes(run_step(scheduler)) for _ in range(9)] == [{"running": 1}] * 9
    assert len(walks) == 1
    scheduler.remove(running)
    assert sizes(run_step(scheduler)) == {"waiting": 16}


@pytest.mark.parametrize("long_ones", [1, 3])
def test_short_prompt_gets_its_token_in_the_next_step_behind_long_ones(long_ones):
    scheduler = scheduler_of(blocks=400)
    for number in range(long_ones):
        scheduler.add(Sequence(f"long{number}", [number] * 400))
    run_step(scheduler)
    scheduler.add(Sequence("short", [8] * 5))
    assert sizes(run_step(scheduler)) == {"short": 5, "long0": 4}
    assert sizes(run_step(scheduler)) == {"short": 1, "long0": 15}


def test_turn_of_a_long_conversation_counts_as_short():
    scheduler = scheduler_of(blocks=400)
    scheduler.add(first := Sequence("first", [1] * 200))
    while first.remaining > 1:
        run_step(scheduler)
    scheduler.remove(first)
    scheduler.add(Sequence("long", [2] * 400))
    run_step(scheduler)
    scheduler.add(Sequence("next turn", [1] * 200 + [3] * 6))
    assert sizes(run_step(scheduler))["next turn"] == 6


@pytest.mark.parametrize("seed", range(10))
def test_long_prompts_finish_under_an_endless_stream_of_short_ones(seed):
    rng, scheduler = random.Random(seed), scheduler_of(blocks=90)
    long_ones = [Sequence(f"long{n}", [n] * rng.randrange(200, 350)) for n in range(3)]
    for sequence in long_ones:
        scheduler.add(sequence)
    for turn in range(600):
        while len(scheduler.waiting) < 8:
            scheduler.add(Sequence(f"{turn} {rng.random()}", rng.choices(range(99), k=rng.randrange(2, 30))))
        step = run_step(scheduler)
        assert 0 < sum(sizes(step).values()) <= 16
        for chunk in step.chunks:
            if chunk.end == len(chunk.sequence.tokens) - 1 and chunk.sequence.tokens[-1] == 7:
                scheduler.remove(chunk.sequence)
    assert not set(long_ones) & {*scheduler.waiting, *scheduler.running}


def keep_batch_waiting(scheduler, generator, count):
    while sum(sequence.key_id == "batch" for sequence in scheduler.waiting) < count:
        tokens = generator.choices(range(1000), k=generator.randint(2, 6))
        scheduler.add(Sequence(str(generator.random()), tokens, key_id="batch"))


@pytest.mark.parametrize("blocks", [16, 200])
@pytest.mark.parametrize("seed", range(10))
def test_no_request_of_a_busier_key_starts_while_another_keys_is_ready(seed, blocks):
    """Whether places or blocks are scarce, and though the busier key's prompts are much shorter."""
    generator, scheduler = random.Random(seed), scheduler_of(blocks=blocks)
    chat, answered = None, 0
    for _ in range(600):
        keep_batch_waiting(scheduler, generator, 200)
        if chat is None and len(scheduler.running) > 1:
            scheduler.add(chat := Sequence("chat", generator.choices(range(1000), k=30), key_id="chat"))
        was_waiting = chat in scheduler.waiting
        step = run_step(scheduler)
        ahead = list(takewhile(partial(is_not, chat), step.started)) if was_waiting else []
        assert ahead in ([], scheduler.running[:1])  # a key with none running is no busier
        for sequence in list(scheduler.running):
            if sequence is chat and len(chat.tokens) > 30:
                scheduler.remove(chat)
                chat, answered = None, answered + 1
            elif sequence is not chat and generator.random() < 0.1:
                scheduler.remove(sequence)
    assert answered > 10


def test_image_of_the_next_in_turn_is_encoded_while_the_batch_is_full():
    encoded = set()
    scheduler = scheduler_of(budget=64, encoded=lambda sequence, image: image.key in encoded)
    keep_batch_waiting(scheduler, random.Random(0), 20)
    run_step(scheduler)
    scheduler.add(chat := Sequence("chat", [9] * 8, (ImageSpan("cat", 1, 6),), key_id="chat"))
    assert run_step(scheduler).encode == [(chat, chat.images[0])]
    encoded.add("cat")
    scheduler.remove(scheduler.running[0])
    assert run_step(scheduler).started == [chat]


def test_busiest_key_gives_way_when_blocks_run_out():
    scheduler = scheduler_of(blocks=12)
    for number in range(3):
        scheduler.add(Sequence(f"batch{number}", [number] * 2, key_id="batch"))
    run_step(scheduler)
    scheduler.add(Sequence("chat", [9] * 2, key_id="chat"))
    preempted = [sequence.id for _ in range(30) for sequence in run_step(scheduler).preempted]
    assert preempted == ["batch2", "batch1", "chat"]
