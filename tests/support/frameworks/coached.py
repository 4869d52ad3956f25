"""The native backend, held by its own grammars to the decisions that a trained model would make.

A tiny model never chooses to call a tool or to stop. Here it calls each tool once, then says what it got.
"""

import re
from dataclasses import replace

from vlplat.backends.native.backend import NativeBackend


class Coached(NativeBackend):
    async def prepare(self, request):
        if getattr(request, "raw", None):
            return await super().prepare(request)
        request = replace(request, thinking_budget=4)
        called = {call.name for message in request.messages for call in message.calls}
        if unused := [tool for tool in request.tools.allowed if tool.name not in called]:
            tools = replace(request.tools, allowed=tuple(unused[:1]), required=True, several=False)
            return await super().prepare(replace(request, tools=tools))
        results = "".join(part for own in request.messages if own.role == "tool" for part in own.parts)
        said = f"api={request.id.partition('-')[0]} images={len(request.media)} result={results};"
        pattern = None if request.schema else re.escape(said).replace("\\ ", " ")
        return await super().prepare(
            replace(request, tools=replace(request.tools, allowed=()), pattern=pattern)
        )
