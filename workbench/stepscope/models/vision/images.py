"""Preprocessed images, and their tokens in a prompt. No torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from stepscope.config.requests.chat import Chat
from stepscope.config.requests.openai_messages import content_parts
from stepscope.errors import InputError
from stepscope.models.vision.image_files import ImageFile


class Image(NamedTuple):
    """An image, preprocessed for one model."""

    name: str
    digest: bytes
    """A hash of its pixels, for the prefix cache."""
    token_ids: Sequence[int]
    """What it becomes in a prompt: an image token for each embedding, and any tiles' labels."""
    inputs: Any = None
    """The vision tower's inputs."""
    grid: tuple[int, int] | None = None
    """Rows and columns of tokens, if the model gives them positions in two dimensions."""

    @property
    def tokens(self) -> int:
        return len(self.token_ids)


class PlacedImage(NamedTuple):
    start: int
    image: Image


class ImageReader(Protocol):
    token: int
    """Stands for an image in a prompt, and is then repeated for each of its embeddings."""
    placeholder: str
    """That token as text."""

    @property
    def mark(self) -> list[int]:
        """That token, between any that open and close an image."""

    def read(self, file: ImageFile) -> Image: ...


def require_image_processor(folder: Path) -> None:
    if not any((folder / f"{name}_config.json").exists() for name in ("preprocessor", "processor")):
        raise InputError(
            f"{folder} has no preprocessor_config.json, which says how to scale an image. "
            "Add the model's own, or drop image."
        )


def with_image_marks(chat: Chat, shared: int, image_reader: ImageReader, template: str) -> Chat:
    """The chat with a mark for each image of its messages, and for the `shared` ones of its run.

    Those go at the start of the user's first message, unless the chat marks them itself. A
    template that knows of images reads each message as a list of parts, and drops plain text.
    """
    if any(image_reader.placeholder in message["content"] for message in chat):
        shared = 0
    first = next((message for message in chat if message["role"] == "user"), chat[0])

    def marked(message: dict[str, Any]) -> dict[str, Any]:
        parts = [*[{}] * shared * (message is first), *content_parts(message)]
        content: Any = "".join(p if isinstance(p, str) else image_reader.placeholder for p in parts)
        if "image" in template:
            content = [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                for part in parts
            ]
        return {key: message[key] for key in message if key != "images"} | {"content": content}

    return list(map(marked, chat))


def place_images(
    token_ids: Sequence[int], images: Sequence[Image], token: int
) -> tuple[list[int], tuple[PlacedImage, ...]]:
    """Expand each of the prompt's image tokens to the tokens of its image."""
    if (marks := token_ids.count(token)) != len(images):
        raise InputError(
            f"The prompt marks {marks} place(s) for an image (token {token}), and "
            f"{len(images)} image(s) are given. Mark one for each, or leave it to Stepscope."
        )
    expanded: list[int] = []
    placed: list[PlacedImage] = []
    for each in token_ids:
        if each == token:
            placed.append(PlacedImage(len(expanded), images[len(placed)]))
        expanded += placed[-1].image.token_ids if each == token else [each]
    return expanded, tuple(placed)
