"""Real photographs, from scikit-image's sample data."""

import base64
import functools
import io

from PIL import Image
from skimage import data


def encoded(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


@functools.cache
def photo(name, size=None):
    """A PNG of "astronaut", "chelsea" (a cat), "coffee" or "rocket"."""
    picture = Image.fromarray(getattr(data, name)())
    return encoded(picture.resize(size) if size else picture)


def image_part(file, **fields):
    url = "data:image/png;base64," + base64.b64encode(file).decode()
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def user(*parts):
    """An OpenAI user message from strings, image files and ready-made parts."""
    kinds = {str: lambda text: {"type": "text", "text": text}, bytes: image_part, dict: dict}
    return {"role": "user", "content": [kinds[type(part)](part) for part in parts]}
