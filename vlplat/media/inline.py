"""Files that a request holds as text: data URLs and bare base64, however they are spelt."""

import binascii
import re
from urllib.parse import unquote, unquote_to_bytes

_LABEL = re.compile(r"\s*(?:data:[^,]{0,1000},|(?:[\w/+.-]{0,100};)?base64(?:,|://))", re.IGNORECASE)
_STANDARD = str.maketrans("-_", "+/", " \t\r\n")
_SLICE = 4 * 2**18  # characters between two chances for other threads to run


def is_labelled(text: str) -> bool:
    return bool(_LABEL.match(text))


def read_inline(text: str) -> bytes | None:
    """None where it is not base64."""
    label, start = "", 0
    while found := _LABEL.match(text, start):  # a client may label what was labelled already
        label, start = found[0].lower(), found.end()
    text = text[start:].strip()
    if text[:2] in ("b'", 'b"') and text[-1] == text[1]:  # Python's bytes, formatted without decoding
        text = text[2:-1]
    data = _decode(text)
    if data is None and label and "base64" not in label:
        return unquote_to_bytes(text.encode(errors="replace"))
    return data


def _decode(text: str) -> bytes | None:
    if "%" in text:
        text = "".join(map(unquote, re.findall(r"(?s).{1,65536}[^%]{0,2}", text)))
    if "\\" in text:  # escaped for JSON twice
        text = text.replace("\\r", "").replace("\\n", "").replace("\\/", "/")
    if " " in text and "+" not in text and "\n" not in text:  # read as a form's field on its way
        text = text.replace(" ", "+")
    pieces: list[bytes] = []
    rest = ""
    try:
        for start in range(0, len(text), _SLICE):
            # Padding within the text ends a chunk that was encoded by itself.
            *chunks, rest = (rest + text[start : start + _SLICE].translate(_STANDARD)).split("=")
            whole = len(rest) // 4 * 4
            pieces += map(_strictly, filter(None, [*chunks, rest[:whole]]))
            rest = rest[whole:]
        return b"".join([*pieces, _strictly(rest)])
    except ValueError:
        return None


def _strictly(text: str) -> bytes:
    return binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)
