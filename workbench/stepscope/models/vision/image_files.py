"""Reading an image file, within limits."""

import base64
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import PIL.Image
import PIL.ImageOps

from stepscope.errors import InputError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
MAX_IMAGE_BYTES = 64 * 2**20
MAX_PIXELS = 64_000_000
MAX_ASPECT_RATIO = 200  # processors scale the short side up


class ImageFile(NamedTuple):
    path: str
    data: bytes


def read_image_file(path: str) -> ImageFile:
    """Reads at most one byte past the limit, which `open_image` then enforces."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from None
    return ImageFile(path, data)


def from_data_url(name: str, url: str) -> ImageFile:
    try:
        return ImageFile(name, base64.b64decode(url.partition(",")[2]))
    except ValueError as error:
        raise _unreadable(name, error) from None


def open_image(file: ImageFile) -> PIL.Image.Image:
    """Decode an image as a viewer shows it: in RGB, upright, and on white if transparent."""
    path = file.path
    if len(file.data) > MAX_IMAGE_BYTES:
        raise _too_large(path)
    try:
        with PIL.Image.open(BytesIO(file.data), formats=FORMATS) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise _too_large(path)
            if max(stored.size) > MAX_ASPECT_RATIO * min(stored.size):
                raise InputError(
                    f"{path} is over {MAX_ASPECT_RATIO} times as long as wide. Crop it."
                )
            image = _in_8_bits(_upright(stored)).convert("RGBA")
    except InputError:
        raise
    except PIL.Image.DecompressionBombError:
        raise _too_large(path) from None
    except PIL.UnidentifiedImageError:
        raise InputError(f"{path} is not an image in one of {', '.join(FORMATS)}.") from None
    except Exception as error:  # Pillow raises all kinds for a damaged file
        raise _unreadable(path, error) from None
    white = PIL.Image.new("RGBA", image.size, "white")
    return PIL.Image.alpha_composite(white, image).convert("RGB")


def _too_large(path: str) -> InputError:
    return InputError(
        f"{path} is too large. An image may have {MAX_PIXELS:,} pixels, in a file of "
        f"{MAX_IMAGE_BYTES // 2**20} MiB. Scale it down."
    )


def _unreadable(path: str, error: Exception) -> InputError:
    cause = getattr(error, "strerror", None) or error
    return InputError(f"The image {path} cannot be read: {cause}.")


def _upright(stored: PIL.Image.Image) -> PIL.Image.Image:
    stored.load()
    with suppress(Exception):  # damaged EXIF data leaves the pixels whole
        PIL.ImageOps.exif_transpose(stored, in_place=True)
    return stored


def _in_8_bits(image: PIL.Image.Image) -> PIL.Image.Image:
    """Pillow would clip 16-bit greys to white."""
    deep = image.mode.startswith("I;16")
    return image.convert("I").point(lambda grey: grey / 257) if deep else image
