"""The logprobs of a prompt's tokens, however its steps are cut, repeated or interrupted."""

import random
from dataclasses import replace

import pytest
import torch

from tests.support.local import LocalModel, Oracle, request, says
from vlplat.protocol.chat import Delta, RawPrompts
from vlplat.protocol.errors import VlplatError


def scoring(ids, **fields):
    return request(raw=RawPrompts((tuple(ids),), echo=True), **{"top_logprobs": 2} | fields)


def echoes(model):
    found = {}
    while not model.events.empty():
        for id_, event in model.events.get():
            if isinstance(event, Delta) and event.echo:
                assert found.setdefault(id_, event.echo) is event.echo
    return found


@pytest.mark.parametrize(
    "kind", ["qwen3_vl", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("qwen3_5", "gemma3"))]
)
def test_scores_survive_chunks_preemption_failing_steps_and_the_step_ahead(tiny, kind):
    rng, oracle = random.Random(kind), Oracle(tiny(kind))
    start = [rng.randrange(40, 120) for _ in range(48)]
    prompts = [start + [rng.randrange(40, 120) for _ in range(rng.randrange(60))] for _ in range(6)]
    with LocalModel(tiny(kind)) as model, torch.inference_mode():
        model.backend.close()  # its thread; the test takes its place
        engine = model.backend._engine
        scheduler, executor, rows = engine._scheduler, engine._executor, []
        execute, logits = executor.execute, executor._decoder.logits

        def fail_at_times(step, *tensors):
            result = execute(step, *tensors)
            if len(step.chunks) > 1 and rng.random() < 0.2:
                raise torch.OutOfMemoryError
            return result

        executor.execute, executor.max_running, engine._overlaps = fail_at_times, 8, True
        executor._decoder.logits = lambda hidden, own: rows.append(len(own)) or logits(hidden, own)
        scheduler.token_budget = scheduler._most_tokens = 32
        chats = [scoring(ids, max_tokens=rng.choice([0, 1, 9]), top_logprobs=len(ids) % 3) for ids in prompts]
        for chat in (request(says("Hello"), max_tokens=30), *chats):
            engine.add(model.prepare(chat))
        interrupted = 0
        while engine.busy:
            engine.step()
            if (midway := [s for s in scheduler.running if s.reusable]) and rng.random() < 0.3:
                scheduler.remove(midway[-1])  # as a preemption does
                scheduler.add(midway[-1])
                interrupted += 1
        found = echoes(model)
    assert interrupted > 2
    assert max(rows) <= 8
    for ids, chat in zip(prompts, chats, strict=True):
        with torch.no_grad():
            expected = oracle.model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        _, *tokens = found[chat.id].tokens
        assert [token.id for token in tokens] == ids[1:]
        assert [t.logprob for t in tokens] == pytest.approx(
            expected[range(len(tokens)), ids[1:]].tolist(), abs=2e-3
        )
        best = torch.tensor([[other.logprob for other in token.alternatives] for token in tokens])
        torch.testing.assert_close(best, expected.topk(chat.top_logprobs).values, atol=2e-3, rtol=0)


def test_resumed_completion_does_not_echo_again_and_a_full_context_can_be_scored(tiny):
    with LocalModel(tiny("qwen3_vl"), context=512) as model:
        [whole] = model.together(chat := scoring(range(40, 90)))
        rest = replace(chat, id="resumed", generated=tuple(whole.tokens[:5]))
        events = model.run(rest)
        assert not any(event.echo for event in events[:-1])
        assert [token.id for event in events[:-1] for token in event.tokens] == whole.ids[5:]
        delta, end = model.run(scoring([50] * 512, max_tokens=0))
        assert (len(delta.echo.tokens), end.completion_tokens) == (512, 0)
        with pytest.raises(VlplatError, match="needs 513 tokens"):
            model.prepare(scoring([50] * 513, max_tokens=0))


@pytest.mark.slow
def test_transformers_backend_completes_as_native_and_refuses_prompt_logprobs(tiny):
    def complete(model, **fields):
        return model.ask(raw=RawPrompts((tuple(range(40, 60)),)), **fields).ids

    with (
        LocalModel(tiny("qwen3_vl")) as native,
        LocalModel(tiny("qwen3_vl"), backend="transformers") as other,
    ):
        assert complete(other) == complete(native)
        assert complete(other, max_tokens=0) == []
        with pytest.raises(VlplatError, match="echo with logprobs is not supported"):
            other.prepare(scoring([50, 51]))
