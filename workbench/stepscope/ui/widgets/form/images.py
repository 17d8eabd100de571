"""Attaching images to a run, and showing them."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import streamlit as st

from stepscope.config.combinations import IMAGE_MODELS
from stepscope.config.requests.chat import MAX_IMAGES
from stepscope.errors import InputError
from stepscope.formatting import format_bytes
from stepscope.models.model_config import ModelConfig
from stepscope.models.vision import image_files
from stepscope.repeats import find_original
from stepscope.store import open_store
from stepscope.ui.widgets.form.draft import Draft
from stepscope.ui.widgets.text import literal, show_error
from stepscope.workloads.sources.uploads import store_image

THUMBNAIL_PIXELS = 96


def choose_images(
    draft: Draft, initial: Sequence[str], run_id: str | None, model_config: ModelConfig | None
) -> list[str]:
    """The `image` setting. It is also offered with no `model_config`: the model may take images."""
    attached: list[str] = draft.entries.setdefault("image", list(dict.fromkeys(initial)))
    expected = bool(model_config and model_config.takes_images)
    if model_config and not expected and not attached:
        return []
    field = st.expander(
        "Images",
        expected or bool(attached),
        key=f"{draft.name}.images.{expected}",
        icon=":material/image:",
        on_change="rerun",
    )
    if field.open:
        with field, st.container(key="image-picker"):
            _uploader(draft, attached)
            _attached_images(attached, run_id)
    return list(attached)


def _uploader(draft: Draft, attached: list[str]) -> None:
    files, key = draft.uploader("image")
    refusals = []
    for file in files:
        try:
            path = str(store_image(open_store().home, file.name, file.getvalue()))
        except InputError as error:
            refusals.append(error)
        else:
            attached += [path] * (path not in attached)
    st.file_uploader(
        f"For {IMAGE_MODELS}, with every prompt: up to {MAX_IMAGES} files of "
        f"{format_bytes(image_files.MAX_IMAGE_BYTES)} in {', '.join(image_files.FORMATS)}.",
        accept_multiple_files=True,
        key=key,
    )
    for refusal in refusals:
        show_error(refusal)


def _attached_images(attached: list[str], run_id: str | None) -> None:
    with st.container(horizontal=True, vertical_alignment="bottom"):
        for path in attached:
            with st.container(width="content", gap="xxsmall"):
                _show_image(path, run_id)
                if st.button("Remove", f"remove-{path}", type="tertiary", icon=":material/close:"):
                    attached.remove(path)
                    st.rerun()


def show_images(paths: Sequence[str], run_id: str) -> None:
    with st.container(horizontal=True, vertical_alignment="bottom"):
        for path in paths:
            _show_image(path, run_id)


def _show_image(path: str, run_id: str | None) -> None:
    name = literal(Path(path).name)
    try:
        st.image(_thumbnail(path, run_id), name)
    except InputError:
        st.caption(f"{name} cannot be read on this machine.")


@st.cache_resource(max_entries=4 * MAX_IMAGES, ttl=600, show_spinner=False)
def _thumbnail(path: str, run_id: str | None) -> bytes:
    """A PNG of the copy that run `run_id` recorded, or else of the file."""
    original = find_original(run_id)
    recorded = original and original.images().get(path)
    picture, file = image_files.open_image(recorded or image_files.read_image_file(path)), BytesIO()
    picture.thumbnail((2 * THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    picture.save(file, "PNG")
    return file.getvalue()
