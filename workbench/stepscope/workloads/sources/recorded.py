"""Records a run's input, and reads it back for a repeat, since files move and are edited."""

import json
from dataclasses import dataclass
from pathlib import Path

from stepscope.config import RunConfig
from stepscope.config.requests.spec import RequestSpec
from stepscope.errors import InputError
from stepscope.models.vision.image_files import ImageFile
from stepscope.workloads.encoding import KnownPrompt, KnownPrompts, prompt_key
from stepscope.workloads.fitting import min_output_tokens
from stepscope.workloads.prepared import Cut
from stepscope.workloads.sources.builtin import BUILTINS
from stepscope.workloads.sources.dataset import Dataset, Entry
from stepscope.workloads.sources.inferred import inferred_entries
from stepscope.workloads.sources.synthetic import is_synthetic
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file import inputs
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.run_file.rows import RequestRow
from stepscope_storage.store import Store

FILE_SETTINGS = ("workload", "prompt_column", "continue_final_message")


def reads_file(config: RunConfig) -> bool:
    name = config.workload
    return bool(name and name not in BUILTINS and not is_synthetic(name))


def record_input(store: Store, run_id: str, config: RunConfig, dataset: Dataset) -> None:
    """Record the input that the settings only name: a file's requests, and the images."""
    entries = dataset.entries if reads_file(config) else ()
    specs = ((e.arrival_s, json.dumps(e.spec.model_dump(exclude_defaults=True))) for e in entries)
    inputs.write_input(store.run_path(run_id), specs, [image.data for image in dataset.images])


@dataclass(frozen=True)
class Original:
    """The run that a repeat repeats."""

    run: RunInfo
    config: RunConfig
    reader: RunReader

    def dataset(self, repeat: RunConfig) -> Dataset | None:
        """None if the repeat asks for another file or column, or for more than was kept."""
        changed = any(getattr(repeat, name) != getattr(self.config, name) for name in FILE_SETTINGS)
        if changed or "workload" in repeat.reread:
            return None
        entries = self._entries(repeat)
        if not entries or len(entries) == self.config.limit != repeat.limit:
            return None
        name = f"{Path(str(repeat.workload)).name} as run {self.run.id} read it"
        return Dataset(name, f"the record of run {self.run.id}", entries)

    def images(self) -> dict[str, ImageFile]:
        """The recorded images, by their original paths."""
        files = map(ImageFile, self.config.image, self.reader.input_images())
        return {file.path: file for file in files}

    def prompts(self, repeat: RunConfig, tokenizer_digest: str) -> KnownPrompts:
        """The recorded token ids, if they suit the repeat. A template may write today's date."""
        recorded = self.run.environment.get("tokenizer_digest")
        same = recorded == tokenizer_digest if recorded else repeat.model == self.config.model
        if not (same and (setup := self.run.setup)) or self.config.image or repeat.image:
            return {}
        known, same_side = {}, repeat.clip_side == self.config.clip_side
        for row in self.reader.requests_with_text():
            cut = _cut_of(row, setup.max_length)
            if same_side or not cut:
                key = prompt_key(row.messages or str(row.prompt), row.settings)
                known[key, cut.room if cut else None] = KnownPrompt(row.prompt_token_ids, cut)
        return known

    def _entries(self, repeat: RunConfig) -> list[Entry]:
        if not (recorded := self.reader.input_requests(repeat.limit)):
            finished = self.run.status == "finished"
            return inferred_entries(self.reader, self.config, repeat) if finished else []
        try:
            return [
                Entry(f"request {number}", RequestSpec.parse(json.loads(spec)), arrival_s)
                for number, (arrival_s, spec) in enumerate(recorded)
            ]
        except ValueError:
            raise InputError(
                f"The requests that run {self.run.id} recorded are damaged. Give its workload anew."
            ) from None


def _cut_of(row: RequestRow, max_length: int) -> Cut | None:
    settings = row.settings
    if "length_limit" in settings:
        return Cut(settings["cut"]["room"], settings["cut"]["kept"]) if "cut" in settings else None
    # Release 0.1 recorded no cut, but made none while the answer could still be shortened.
    was_cut = settings.get("clipped") and settings["max_tokens"] <= min_output_tokens(max_length)
    return Cut(len(row.prompt_token_ids), None) if was_cut else None
