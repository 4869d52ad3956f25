"""The table in docs/backends.md, from what each backend declares. `make docs` writes it."""

import re
from importlib.metadata import entry_points
from pathlib import Path

from vlplat.protocol import features

PAGE = Path(__file__).resolve().parents[2] / "docs" / "backends.md"
_ORDER = ("native", "transformers", "remote-code", "vllm", "llamacpp")


def current_page():
    declared = [entry_points(group="vlplat.backends")[name].load().supports for name in _ORDER]
    labels = {name: name for name in (features.BATCHING, features.RESUMING, *features.OF_REQUESTS)}
    rows = [["", *(f"`{name}`" for name in _ORDER)], ["---"] * (len(_ORDER) + 1)]
    for name, label in (labels | features.OF_LAUNCHES).items():
        rows.append([f"`{label}`", *("yes" if name in supports else "" for supports in declared)])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    page, found = re.subn(
        r"(<!-- make docs -->\n)(\|.*\n)*", lambda match: match[1] + table, PAGE.read_text()
    )
    assert found == 1
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page())
