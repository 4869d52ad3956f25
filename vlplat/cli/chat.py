"""`vlplat chat`."""

import sys
from contextlib import suppress
from typing import Any

from vlplat.cli.terminal import printable, say
from vlplat.client.client import Client
from vlplat.client.wire import Json, image_part
from vlplat.protocol.errors import VlplatError

_HELP = "/image FILE adds an image to your next message. /reset starts over, /exit leaves, Ctrl-C interrupts."


class Conversation:
    def __init__(
        self, client: Client, model: str, system: str | None, detail: str | None, options: dict[str, Any]
    ) -> None:
        self._client, self._model, self._detail, self._options = client, model, detail, options
        self._opening: list[Json] = [{"role": "system", "content": system}] if system else []
        self.reset()

    def reset(self) -> None:
        self._messages = list(self._opening)
        self.images: list[Json] = []

    def attach(self, image: str) -> None:
        self.images.append(image_part(image, self._detail))

    def ask(self, question: str) -> None:
        """Print the answer as it comes. A turn that gets no text leaves the history as it was."""
        turn = {"role": "user", "content": [*self.images, {"type": "text", "text": question}]}
        answer = ""
        try:
            for piece in self._client.stream(self._model, [*self._messages, turn], **self._options):
                answer += piece
                print(printable(piece), end="", flush=True)
        finally:
            if answer:
                print(flush=True)
                self._messages += [turn, {"role": "assistant", "content": answer}]
                self.images = []
        if not answer:
            say("The model ended its turn without writing anything. Try other words.")


def chat(
    model: str,
    prompt: str | None,
    images: list[str],
    system: str | None,
    detail: str | None,
    options: dict[str, Any],
) -> None:
    with Client() as client:
        conversation = Conversation(client, model, system, detail, options)
        for image in images:
            conversation.attach(image)
        if prompt is not None:
            conversation.ask(prompt)
        else:
            client._describe(model)  # say now, not after the first message, that it is not there
            _converse(conversation)


def _converse(conversation: Conversation) -> None:
    on_terminal = sys.stdin.isatty()
    if on_terminal:
        with suppress(ImportError):  # line editing, where the system has it
            import readline  # noqa: F401
        say(_HELP)
    failed = False
    while True:
        try:
            line = input(">>> " if on_terminal else "").strip()
        except EOFError:
            break
        if line in ("/exit", "/quit"):
            break
        try:
            _take_line(conversation, line)
        except KeyboardInterrupt:
            say("Stopped.")
        except VlplatError as error:
            say(f"Error: {error}")
            failed = True
            # Kept, a refused image would fail every later turn too.
            if error.status == 400 and error.param and conversation.images:
                conversation.images = []
                say("That message's images were dropped.")
    if failed and not on_terminal:
        sys.exit(1)


def _take_line(conversation: Conversation, line: str) -> None:
    command, _, argument = line.partition(" ")
    if command == "/image" and argument:
        conversation.attach(argument.strip().strip("'\""))  # terminals quote a dropped file
        say("Added to your next message.")
    elif line == "/reset":
        conversation.reset()
        say("Starting over.")
    elif line.startswith("/") and line[1:].isalpha():
        say(_HELP)
    elif line:
        conversation.ask(line)
