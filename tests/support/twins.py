"""Either client behind the same blocking calls, so that one test serves both."""

import asyncio
import inspect
from contextlib import contextmanager

from vlplat import AsyncClient, AsyncConversation, Client

KINDS = [Client, AsyncClient]


class Blocking:
    def __init__(self, target, runner):
        self._target, self._runner = target, runner

    def __getattr__(self, name):
        value = getattr(self._target, name)
        return (lambda *args, **kwargs: self._settle(value(*args, **kwargs))) if callable(value) else value

    def _settle(self, result):
        if inspect.iscoroutine(result):
            return self._runner.run(result)
        if inspect.isasyncgen(result):
            return self._pieces(result)
        return Blocking(result, self._runner) if isinstance(result, AsyncConversation) else result

    def _pieces(self, stream):
        async def wait(step):
            return await step

        try:
            while (piece := self._runner.run(wait(anext(stream, None)))) is not None:
                yield piece
        finally:
            self._runner.run(wait(stream.aclose()))


@contextmanager
def connected(kind, *args, **kwargs):
    if kind is Client:
        with Client(*args, **kwargs) as client:
            yield client
    else:
        with asyncio.Runner() as runner:
            client = Blocking(AsyncClient(*args, **kwargs), runner)
            yield client
            client.close()
