"""What a request's options for thinking come to, with one chat template."""

from dataclasses import dataclass

from vlplat.models.prompt.chat_template import ChatTemplate
from vlplat.protocol.chat import ChatRequest, Json, ReasoningEffort
from vlplat.protocol.errors import VlplatError

# For a model that was not trained to follow an effort.
_BUDGETS: dict[ReasoningEffort, int | None] = {
    "minimal": 128,
    "low": 1024,
    "medium": 4096,
    "high": 16384,
    "xhigh": 32768,
    "max": None,
}


@dataclass(frozen=True)
class Thinking:
    variables: Json  # all of the request's, for the template
    is_asked: bool | None  # None leaves it to the template
    is_known: bool  # the template has the marker that opens a thought, or a system message has
    budget: int | None


def read_thinking(template: ChatTemplate, request: ChatRequest) -> Thinking:
    effort, budget = request.reasoning_effort, request.thinking_budget
    system = (part for message in request.messages if message.role == "system" for part in message.parts)
    texts = [template.source, *(part for part in system if isinstance(part, str))]
    is_known = any(template.markers.start in text for text in texts)  # InternVL3.5 is told to think

    hints = {"reasoning_effort": effort, "thinking_budget": budget}
    implied: Json = {
        name: value for name, value in hints.items() if value is not None and template.reads(name)
    }
    if (effort or request.prefers_thinking) and template.has_thinking_switch:
        implied["enable_thinking"] = True
    if effort and "reasoning_effort" not in implied:
        if not (is_known or template.has_thinking_switch or request.prefers_thinking):
            message = "This model does not think, so it has no use for reasoning_effort. Leave it out."
            raise VlplatError(message, 400, "unsupported_parameter", "reasoning_effort")
        budget = _BUDGETS[effort] if budget is None else budget
    variables, is_asked = template.variables(implied | request.template_variables)
    return Thinking(variables, is_asked, is_known, budget)
