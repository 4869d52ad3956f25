"""An image file's bytes in, the upright RGB picture that a person would see out."""

import io
import math
import warnings

from PIL import Image, ImageOps, UnidentifiedImageError

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
MAX_PIXELS = 120_000_000
MAX_ASPECT = 100  # processors refuse thinner pictures
MIN_SIDE = 4  # below this, processors can mistake a side for the channel axis
MAX_PADDED_SIDE = 20_000


class UndecodableError(ValueError):
    """The message completes the sentence "The image …"."""


def decode(data: bytes) -> Image.Image:
    too_large = f"has more than {MAX_PIXELS // 10**6} megapixels. Send a smaller one."
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(data), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise UndecodableError(too_large)
            image.load()
        return _padded(_to_rgb(ImageOps.exif_transpose(image)))
    except UndecodableError:
        raise
    except UnidentifiedImageError:
        raise UndecodableError(f"is not in a known format. Send {', '.join(FORMATS)}.") from None
    except Image.DecompressionBombError:
        raise UndecodableError(too_large) from None
    except Exception as error:  # codecs raise nearly every type for a damaged file
        raise UndecodableError(f"is damaged or cut short ({error}). Send the whole file.") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    import numpy as np  # rarely needed, and slow to import

    values = np.nan_to_num(np.asarray(image, dtype=np.float32)).clip(0)
    peak = float(values.max())
    ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((limit for limit in ranges if peak <= limit), peak)
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))


def _padded(image: Image.Image) -> Image.Image:
    if max(image.size) < MIN_SIDE:
        return image.resize((image.width * MIN_SIDE, image.height * MIN_SIDE), Image.Resampling.NEAREST)
    if min(image.size) >= max(MIN_SIDE, max(image.size) / MAX_ASPECT):
        return image
    image.thumbnail((MAX_PADDED_SIDE, MAX_PADDED_SIDE))  # padding multiplies the pixels
    least = max(MIN_SIDE, math.ceil(max(image.size) / MAX_ASPECT))
    canvas = Image.new("RGB", (max(image.width, least), max(image.height, least)), "white")
    canvas.paste(image)
    return canvas
