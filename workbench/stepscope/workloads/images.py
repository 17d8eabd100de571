"""Image files, and their places in a prompt."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import PIL.Image
import PIL.ImageOps

from stepscope.errors import InputError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
MOST_BYTES = 64 * 2**20
MOST_PIXELS = 64_000_000
MOST_ELONGATION = 200  # processors scale the short side up


class Image(NamedTuple):
    """An image as one model sees it."""

    name: str
    digest: bytes
    """Of its pixels."""
    tokens: int
    grid: tuple[int, int] | None
    """Rows and columns of tokens, if the model gives them positions in two dimensions."""
    inputs: Any
    """For the vision tower."""


class PlacedImage(NamedTuple):
    start: int
    image: Image


class Eyes(Protocol):
    token: int
    """Stands for an image in a prompt, and is then repeated for each of its embeddings."""
    placeholder: str
    """That token as text."""
    mark: list[int]
    """That token, between any that open and close an image."""

    def read(self, path: str) -> Image: ...


def open_image(path: str) -> PIL.Image.Image:
    """In RGB, upright, and on white where it is transparent: as a viewer shows it."""
    too_large = InputError(
        f"{path} is too large. An image may have {MOST_PIXELS:,} pixels, in a file of "
        f"{MOST_BYTES // 2**20} MiB. Scale it down."
    )
    try:
        if Path(path).stat().st_size > MOST_BYTES:
            raise too_large
        with PIL.Image.open(path, formats=FORMATS) as stored:
            if stored.width * stored.height > MOST_PIXELS:
                raise too_large
            if max(stored.size) > MOST_ELONGATION * min(stored.size):
                raise InputError(
                    f"{path} is over {MOST_ELONGATION} times as long as wide. Crop it."
                )
            picture = _in_8_bits(PIL.ImageOps.exif_transpose(stored)).convert("RGBA")
    except InputError:
        raise
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except PIL.UnidentifiedImageError:
        raise InputError(f"{path} is not an image in one of {', '.join(FORMATS)}.") from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow's kinds for a damaged file
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"The image {path} cannot be read: {cause}.") from None
    white = PIL.Image.new("RGBA", picture.size, "white")
    return PIL.Image.alpha_composite(white, picture).convert("RGB")


def with_image_marks(
    chat: list[dict[str, str]], images: int, eyes: Eyes, template: object
) -> list[dict[str, Any]]:
    """The chat with its images at the start of the user's first message, unless it marks them.

    A template that knows of images reads each message as a list of parts, and drops plain text.
    """
    if any(eyes.placeholder in message["content"] for message in chat):
        images = 0
    first = next((message for message in chat if message["role"] == "user"), chat[0])

    def content(text: str, marks: int) -> Any:
        if "image" in str(template):
            return [*[{"type": "image"}] * marks, {"type": "text", "text": text}]
        return eyes.placeholder * marks + text

    return [
        {**message, "content": content(message["content"], images * (message is first))}
        for message in chat
    ]


def place_images(
    token_ids: Sequence[int], images: Sequence[Image], token: int
) -> tuple[list[int], tuple[PlacedImage, ...]]:
    """Widen each of the prompt's image tokens to as many as its image has."""
    if (marks := token_ids.count(token)) != len(images):
        raise InputError(
            f"The prompt marks {marks} place(s) for an image (token {token}), and "
            f"{len(images)} image(s) are given. Mark one for each, or leave it to Stepscope."
        )
    widened: list[int] = []
    placed: list[PlacedImage] = []
    for each in token_ids:
        if each == token:
            placed.append(PlacedImage(len(widened), images[len(placed)]))
        widened += [each] * (placed[-1].image.tokens if each == token else 1)
    return widened, tuple(placed)


def _in_8_bits(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Pillow would clip 16-bit greys to white."""
    deep = picture.mode.startswith("I;16")
    return picture.convert("I").point(lambda grey: grey / 257) if deep else picture
