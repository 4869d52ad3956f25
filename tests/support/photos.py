"""Real photographs, from scikit-image's sample data."""

import base64
import functools
import io
from importlib import import_module
from pathlib import Path

from PIL import Image

NAMES = ("astronaut", "chelsea", "coffee", "rocket")  # chelsea is a cat


def encoded(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


@functools.cache
def photo(name, size=None):
    """A PNG. The GPU bundle carries them as files, in place of scikit-image."""
    if (carried := Path(__file__).with_name(f"{name}.png")).exists():
        picture = Image.open(carried)
    else:
        picture = Image.fromarray(getattr(import_module("skimage.data"), name)())
    return encoded(picture.resize(size) if size else picture)


def image_part(file, **fields):
    url = "data:image/png;base64," + base64.b64encode(file).decode()
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def user(*parts):
    """An OpenAI user message from strings, image files and ready-made parts."""
    kinds = {str: lambda text: {"type": "text", "text": text}, bytes: image_part, dict: dict}
    return {"role": "user", "content": [kinds[type(part)](part) for part in parts]}
