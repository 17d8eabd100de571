"""The images of a run's prompts: those that all share, and those that a chat brings."""

from collections.abc import Sequence
from hashlib import blake2b

from stepscope.config import RunConfig
from stepscope.config.combinations import IMAGE_MODELS
from stepscope.config.requests.chat import MAX_IMAGES, Chat
from stepscope.errors import InputError
from stepscope.models.vision.image_files import ImageFile, from_data_url
from stepscope.models.vision.images import Image, ImageReader


class PromptImages:
    def __init__(
        self,
        config: RunConfig,
        reader: ImageReader | None,
        files: Sequence[ImageFile],
        max_length: int,
    ) -> None:
        self._config, self._reader, self._max_length = config, reader, max_length
        self.shared = list(map(reader.read, files)) if reader else []
        self._last: dict[bytes, Image] = {}
        """The last chat's, by their URLs' hashes: its next turn sends them all again."""

    def of(self, chat: Chat) -> list[Image]:
        """Those of its messages. A remote run's server reads them itself."""
        urls = [image["url"] for message in chat for image in message.get("images", ())]
        if urls and self._config.image:
            raise InputError("A chat has images of its own, and image is set. Keep one of the two.")
        if not urls or self._config.url:
            return []
        reader, images, tokens = self._checked_reader(len(urls)), dict[bytes, Image](), 0
        keys = [blake2b(url.encode()).digest() for url in urls]
        for number, (key, url) in enumerate(zip(keys, urls, strict=True), 1):
            known = images.get(key) or self._last.get(key)
            images[key] = known or reader.read(from_data_url(f"image {number}", url))
            tokens += images[key].tokens
            if self._config.served and tokens > self._max_length:  # other clients' images wait
                raise InputError(
                    f"The first {number} of the images take {tokens:,} tokens, and a request may "
                    f"have {self._max_length:,}. Send fewer, or scale them down."
                )
        self._last = images
        return [images[key] for key in keys]

    def _checked_reader(self, count: int) -> ImageReader:
        config, reader = self._config, self._reader
        if reader is None:
            raise InputError(f"{config.model} takes no images here. Use {IMAGE_MODELS}.")
        if config.ranks > 1:
            raise InputError("A sharded model takes no images. Send only text.")
        if count > MAX_IMAGES:
            raise InputError(f"The chat has {count:,} images, and the limit is {MAX_IMAGES}.")
        return reader
