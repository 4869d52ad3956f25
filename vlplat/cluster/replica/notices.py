"""The lines that a replica writes to its worker, on its standard output."""

import json

LISTENING, ANSWERED = "listening", "answered"
CANNOT_LISTEN = "cannot-listen"  # and why. It then waits to be ended.
FATAL = "fatal"  # why the process is about to end itself, as a JSON string


def fatal_notice(message: str) -> str:
    return f"{FATAL} {json.dumps(message[:2000])}"
