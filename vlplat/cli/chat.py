"""`vlplat chat`."""

import sys
from contextlib import closing, suppress
from typing import Any

from vlplat.cli.terminal import printable, say
from vlplat.client.client import Client
from vlplat.client.conversation import Conversation
from vlplat.client.question import file_part
from vlplat.protocol.chat import Json
from vlplat.protocol.errors import VlplatError

_HELP = "/image FILE adds an image to your next message. /reset starts over, /exit leaves, Ctrl-C interrupts."


class _Talk:
    """A conversation, and the images that wait for its next message."""

    def __init__(self, conversation: Conversation, detail: str | None) -> None:
        self._conversation, self._detail = conversation, detail
        self.images: list[Json] = []

    def reset(self) -> None:
        self._conversation.reset()
        self.images = []

    def attach(self, image: str) -> None:
        self.images.append(file_part(image, self._detail))

    def ask(self, question: str) -> None:
        """Print the answer as it comes."""
        turn = {"role": "user", "content": [*self.images, {"type": "text", "text": question}]}
        has_text = False
        try:
            with closing(self._conversation.stream([turn])) as pieces:
                for piece in pieces:
                    has_text, self.images = True, []
                    print(printable(piece), end="", flush=True)
        finally:
            if has_text:
                print(flush=True)
        if not has_text:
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
        talk = _Talk(client.conversation(model, system=system, **options), detail)
        for image in images:
            talk.attach(image)
        if prompt is not None:
            talk.ask(prompt)
        else:
            client.describe(model)  # say now, not after the first message, that it is not there
            _converse(talk)


def _converse(talk: _Talk) -> None:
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
            _take_line(talk, line)
        except KeyboardInterrupt:
            say("Stopped.")
        except VlplatError as error:
            say(f"Error: {error}")
            failed = True
            # Kept, a refused image would fail every later turn too.
            if error.status == 400 and error.param and talk.images:
                talk.images = []
                say("That message's images were dropped.")
    if failed and not on_terminal:
        sys.exit(1)


def _take_line(talk: _Talk, line: str) -> None:
    command, _, argument = line.partition(" ")
    if command == "/image" and argument:
        talk.attach(argument.strip().strip("'\""))  # terminals quote a dropped file
        say("Added to your next message.")
    elif line == "/reset":
        talk.reset()
        say("Starting over.")
    elif line.startswith("/") and line[1:].isalpha():
        say(_HELP)
    elif line:
        talk.ask(line)
