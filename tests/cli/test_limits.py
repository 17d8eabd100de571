"""Input past a limit gets one message, from a process that has little memory to spare."""

import gzip
import os
import zipfile

import pytest

from small_machine import cap_memory
from warm_processes import command, other_process

pytestmark = pytest.mark.slow


def padded(start, size):
    """Sparse, so that it costs no disk."""

    def write(path):
        path.write_bytes(start)
        os.truncate(path, size)

    return write


def repeated(start, piece, count):
    return lambda path: path.write_bytes(start + piece * count)


def inflating(path):
    megabytes = gzip.compress(b" " * 2**24)
    path.write_bytes(gzip.compress(b'{"traceEvents": [') + megabytes * 128)


def vast_run(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("run.db", "")
        archive.getinfo("run.db").file_size = 9 * 2**30


def run_of_many_traces(path):
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("run.db", *(f"traces/{n}.pt.trace.json" for n in range(1001))):
            archive.writestr(name, "")


LONG = b"a" * 70_000
MANY = ("seed", "top_k", "max_tokens", "max_batch", "kv_tokens", "block_size", "limit", "turns")
PREVIEW = ["preview", "--device=cpu", "--model=llama-3.2-1b", "--random-weights", "--workload"]
PAST_A_LIMIT = {
    "vast.txt": (PREVIEW, padded(b"", 3 * 2**30), "over 2 GiB"),
    "line.txt": (PREVIEW, padded(LONG, 2**29), "16,000,000 characters"),
    "line.jsonl": (PREVIEW, padded(b'{"prompt": "' + LONG, 2**29), "16,000,000 char"),
    "cell.csv": (PREVIEW, padded(b"prompt\n" + LONG, 2**29), "16,000,000 characters"),
    "item.json": (PREVIEW, repeated(b'[{"prompt": "', b"a", 17_000_000), "16,000,000 characters"),
    "lines.txt": (PREVIEW, repeated(b"", b"a\r", 2_000_001), "2,000,000 lines"),
    "items.json": (PREVIEW, repeated(b"[", b'{"prompt":"a"},', 2_001_000), "2,000,000 JSON"),
    "tokens.jsonl": (PREVIEW, repeated(b"", b'{"prompt_length": 16000001}', 1), "16000000"),
    "trace.json": (["trace"], padded(b'{"traceEvents": [', 2**31), "over 1 GiB"),
    "trace.json.gz": (["trace"], inflating, "over 1 GiB"),
    "vast.stepscope": (["open"], vast_run, "limit is 8 GiB"),
    "traces.stepscope": (["open"], run_of_many_traces, "1,000 traces"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_in_little_memory(tmp_path, name):
    words, write, limit = PAST_A_LIMIT[name]
    write(tmp_path / name)
    assert limit in refusal_in_little_memory(*words, tmp_path / name)
    (tmp_path / name).unlink()


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        (["run", "--workload", "synthetic:requests=1000000000000"], "2000000"),
        (["run", "Hi", "--kv-tokens", 10**15], "free"),
        (["run", "Hi", "--max-tokens", 10**15], "8,192"),
        (["run", "Hi", "--profile", "0:51"], "50"),
        (["sweep", "Hi", "--repeats", 10**15], "the limit is 2,000"),
        (["sweep", "Hi", *(f"--vary={name}=1,2,3,4,5,6,7,8,9" for name in MANY)], "limit is 2,000"),
    ],
)
def test_a_setting_past_a_limit_is_refused_in_little_memory(tiny_model, words, limit):
    assert limit in refusal_in_little_memory(*words, "--model", tiny_model, "--device", "cpu")


def refusal_in_little_memory(*words):
    with other_process(cap_memory, 400 * 2**20) as other:
        status, out, errors = other.submit(command, *words).result()
    assert (status, out, errors.count("\n")) == (2, "", 1)
    return errors
