"""A second dialect, which shares no shape with OpenAI's. As a program, this is `vlplat` with its route."""

from fastapi import APIRouter, Request

from vlplat.cli.app import main
from vlplat.gateway import app
from vlplat.gateway.access import Requires
from vlplat.gateway.dialect import Dialect, sse_data
from vlplat.gateway.validation import Body
from vlplat.protocol.chat import ChatRequest, Message
from vlplat.protocol.media import ImagePart


class PlainBody(Body):
    model: str
    prompt: str
    image: str | None = None
    live: bool = False


class PlainDialect(Dialect):
    body_type, id_prefix = PlainBody, "plain"

    def __init__(self, request_id, body):
        self.model, self.is_streamed, self._id, self._body = body.model, body.live, request_id, body

    async def translate(self, fetch):
        files = await fetch([("image", self._body.image)] if self._body.image else [])
        images = (ImagePart(**vars(file)) for file in files.values())
        return ChatRequest(self._id, (Message("user", (*images, self._body.prompt)),))

    def reply(self, outputs):
        return {"answer": outputs[0].text}

    @staticmethod
    def error_body(error):
        return {"problem": error.code, "at": error.param}

    def stream_start(self):
        return sse_data("begin")

    def stream_delta(self, index, delta):
        return sse_data({"more": delta.text})

    def stream_choice_end(self, output):
        assert self._body.prompt != "Bug."
        return sse_data({"because": output.end.reason})

    def stream_end(self, outputs):
        return sse_data(self.reply(outputs))

    def stream_error(self, error):
        return sse_data(self.error_body(error))


def plain_routes(service):
    routes = APIRouter()

    @routes.post("/plain")
    @Requires("chat", PlainDialect)
    async def answer(request: Request):
        return await service.answer(request, PlainDialect)

    return routes


if __name__ == "__main__":
    app.DIALECT_ROUTES.append(plain_routes)
    main()
