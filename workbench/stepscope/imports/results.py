"""Finds the benchmarks in the files and folders that a user gives, whichever tool wrote them."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from typing import IO, NamedTuple

from pydantic import ValidationError

from stepscope.errors import InputError
from stepscope.formatting import one_line
from stepscope.imports import aiperf, guidellm, vllm
from stepscope.imports.benchmark import Benchmark, Document
from stepscope.imports.documents import WHAT_OPENS, ForeignFileError, read_documents
from stepscope_storage.gc_pause import gc_paused

MAX_FOLDER_ENTRIES = 10_000
MAX_BENCHMARKS = 1000
_JSON_NAME = re.compile(r"([^.].*?)(_aiperf)?\.(jsonl?)(\.gz)?")
# AIPerf's other files, some of which are very large.
_OTHER_ARTIFACTS = re.compile(
    r"(inputs|outputs)\.json|.*(_raw|_timeslices|server_metrics|gpu_telemetry)(_export)?\.json"
)


class Source(NamedTuple):
    content: Path | IO[bytes]
    name: str
    """What to call it in a refusal."""


@gc_paused()
def read_results(sources: Sequence[Source]) -> list[list[Benchmark]]:
    """The benchmarks in each source. AIPerf's records go with their summary, in any source."""
    found = [_in_source(source) for source in sources]
    records = [each for listed in found for each in listed if aiperf.is_lone_records(each)]
    wholes = [[_with_records(each, records) for each in listed] for listed in found]
    taken = {id(each.requests) for listed in wholes for each in listed if each.reported}
    return [
        _told_apart([each for each in listed if each.reported or id(each.requests) not in taken])
        for listed in wholes
    ]


def _with_records(summary: Benchmark, candidates: list[Benchmark]) -> Benchmark:
    return next(filter(None, (aiperf.joined(summary, each) for each in candidates)), summary)


def _in_source(source: Source) -> list[Benchmark]:
    if not isinstance(path := source.content, Path):
        return _in_file(source)
    try:
        if path.is_dir():
            return _in_folder(path)
    except OSError as error:
        raise InputError(f"Cannot open {source.name}: {error.strerror}.") from None
    return [_with_sibling(each, path) for each in _in_file(source)]


def _with_sibling(benchmark: Benchmark, path: Path) -> Benchmark:
    """One of AIPerf's files brings the other from beside it, if that can be read."""
    is_summary, name = aiperf.is_lone_summary(benchmark), _JSON_NAME.fullmatch(path.name)
    if not name or not (is_summary or aiperf.is_lone_records(benchmark)):
        return benchmark
    endings = [".jsonl"] if is_summary else ["_aiperf.json", ".json"]
    for ending, packed in product(endings, ("", ".gz")):
        with suppress(InputError, OSError):
            for other in _in_file_if_result(path.with_name(name[1] + ending + packed)):
                if whole := aiperf.joined(benchmark, other) or aiperf.joined(other, benchmark):
                    return whole
    return benchmark


def _in_folder(folder: Path) -> list[Benchmark]:
    paths = list(islice(_entries(folder), MAX_FOLDER_ENTRIES + 1))
    if len(paths) > MAX_FOLDER_ENTRIES:
        raise InputError(
            f"Cannot open {folder}. It holds more than the limit of {MAX_FOLDER_ENTRIES:,} files "
            "and folders. Give the one that the tool wrote to."
        )
    named = (
        p for p in paths if _JSON_NAME.fullmatch(p.name) and not _OTHER_ARTIFACTS.match(p.name)
    )
    if found := [each for path in sorted(named) for each in _in_file_if_result(path)]:
        return found
    raise InputError(f"Cannot open {folder}. It is a folder with no result in it. {WHAT_OPENS}")


def _entries(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        # AIPerf sums up each phase again there, the warm-up too.
        repeats = ["phases"] * any(name.startswith("phase_manifest.json") for name in files)
        folders[:] = [name for name in folders if not name.startswith(".") and name not in repeats]
        yield from (Path(parent, name) for name in files + folders)


def _in_file_if_result(path: Path) -> list[Benchmark]:
    with suppress(ForeignFileError):
        return _in_file(Source(path, str(path))) if path.is_file() else []
    return []


def _in_file(source: Source) -> list[Benchmark]:
    try:
        return _in_documents(read_documents(source.content))
    except InputError as fault:
        raise type(fault)(f"Cannot open {source.name}. {fault}") from None
    except ValidationError as error:
        first = error.errors()[0]  # its input is not quoted: it may be a key
        place = ".".join(map(str, first["loc"]))
        raise InputError(
            f"Cannot open {source.name}. It is damaged, or from a version of its tool that "
            f"Stepscope does not know ({one_line(place, 120)}: {first['msg']})."
        ) from None


def _in_documents(documents: list[Document]) -> list[Benchmark]:
    if aiperf.is_record(documents[0]):
        return [aiperf.read_records(documents)]
    found: list[Benchmark] = []
    for number, document in enumerate(documents, 1):
        if vllm.is_result(document):
            found.append(vllm.read(document))
        elif guidellm.is_report(document):
            found += guidellm.read(document)
        elif aiperf.is_summary(document):
            found.append(aiperf.read_summary(document))
        elif found:
            raise InputError(f"Its record {number:,} is not a benchmark result. Remove that.")
        else:
            raise ForeignFileError(f"It is JSON, but not a result that is known. {WHAT_OPENS}")
        if len(found) > MAX_BENCHMARKS:
            raise InputError(f"It holds more than the limit of {MAX_BENCHMARKS:,} benchmarks.")
    return found


def _told_apart(benchmarks: list[Benchmark]) -> list[Benchmark]:
    """Numbers those that would have the same name."""
    total, seen = Counter(each.name for each in benchmarks), Counter[str]()
    numbered = []
    for each in benchmarks:
        seen[each.name] += 1
        numbered.append(replace(each, number=seen[each.name]) if total[each.name] > 1 else each)
    return numbered
