"""A step's image inputs: the embeddings of its image tokens, and its M-RoPE position shifts."""

from itertools import count

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stepscope.config.requests.chat import MAX_IMAGES
from stepscope.engine.devices import Device
from stepscope.engine.profiling import label
from stepscope.engine.runner.staging import StagedTables
from stepscope.models.batch import ImageRows
from stepscope.models.decoder import Decoder
from stepscope.models.vision.images import Image, PlacedImage
from stepscope.models.vision.tower import Vision
from stepscope.scheduler.plan import Plan
from stepscope_storage.run_file.rows import ImageRow

# The columns of a token's marks: whether it is an image's, and its shift on each M-RoPE axis.
IS_IMAGE, SHIFTS = slice(0, 1), slice(1, 4)


class ImageFeed:
    """An image is encoded when a span reaches it. The latest ones' embeddings are kept."""

    def __init__(self, device: Device, vision: Vision, decoder: Decoder, tokens: int) -> None:
        self._device, self._vision = device, vision
        self._encoded: dict[bytes, Tensor] = {}  # least recently used first
        self._encodings, self._is_marked = count(), False
        model_config = decoder.model_config
        levels = 1 + model_config.deepstack_layers
        self._features = decoder.zeros(levels, tokens, model_config.hidden_size)
        self._marks = StagedTables(device, [(tokens, SHIFTS.stop)])
        axes = vision.rotary_axes(model_config.attention()[0].rope_size)
        self._axes = None if axes is None else axes.to(device.torch)

    def rows(self, tokens: int) -> ImageRows:
        marks, features = self._marks.on_device[0][:tokens], self._features[:, :tokens]
        return ImageRows(
            features[0], features[1:], marks[:, IS_IMAGE], marks[:, SHIFTS], self._axes
        )

    def stage(self, plan: Plan) -> list[ImageRow]:
        """Upload the step's image inputs. Returns the images that had to be encoded."""
        shown = [index for index, sequence in enumerate(plan.sequences) if sequence.images]
        if not (shown or self._is_marked):
            return []
        self._is_marked, marks, encoded = bool(shown), self._marks.on_host[0], list[ImageRow]()
        marks[:] = 0
        for index in shown:
            _, start, length, offset = plan.span(index)
            span = slice(offset, offset + length)
            for placed in plan.sequences[index].images:
                if start - placed.image.tokens < placed.start < start + length:
                    encoded += self._make_ready(placed.image, plan.step)
                self._fill_span(placed, start, marks[span], self._features[:, span])
        self._marks.upload(through=0, rows=len(marks))
        return encoded

    def _make_ready(self, image: Image, step: int) -> list[ImageRow]:
        if image.digest in self._encoded:
            self._encoded[image.digest] = self._encoded.pop(image.digest)
            return []
        if len(self._encoded) == MAX_IMAGES:
            del self._encoded[next(iter(self._encoded))]
        stopwatch = self._device.stopwatch()
        stopwatch.start()
        with label("encode image"):
            self._encoded[image.digest] = self._vision.encode(image)
        stopwatch.stop()
        return [
            ImageRow(next(self._encodings), step, image.name, image.tokens, stopwatch.wait_ms())
        ]

    def _fill_span(
        self, placed: PlacedImage, start: int, marks: NDArray[np.int32], features: Tensor
    ) -> None:
        """Fill in one image's marks and features, for a span that begins at `start`."""
        image, skipped = placed.image, start - placed.start
        first, end = (min(max(edge - skipped, 0), len(marks)) for edge in (0, image.tokens))
        if first < end:
            own = slice(first + skipped, end + skipped)
            marks[first:end, IS_IMAGE] = np.equal(image.token_ids[own], self._vision.token)[:, None]
            features[:, first:end] = self._encoded[image.digest][:, own]
        if image.grid:
            # M-RoPE: an image's tokens share one time, and later text resumes at its longer side.
            within = np.arange(first, end) + skipped
            coordinates = np.stack([0 * within, *np.divmod(within, image.grid[1])], axis=1)
            marks[first:end, SHIFTS] += coordinates - within[:, None]
            marks[end:, SHIFTS] += max(image.grid) - image.tokens
