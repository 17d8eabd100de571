import gzip
import json
from pathlib import Path

import pytest

from stepscope.cli import main
from stepscope.store import open_store


class Samples:
    """The files that benchmarks/import_samples.py had the tools write."""

    folder = Path(__file__).parent / "data"

    def path(self, name):
        return self.folder / f"{name}.gz"

    def text(self, name):
        return gzip.decompress(self.path(name).read_bytes()).decode()

    def json(self, name):
        return json.loads(self.text(name))

    def lines(self, name):
        return list(map(json.loads, self.text(name).splitlines()))


@pytest.fixture
def samples():
    return Samples()


@pytest.fixture
def written(tmp_path):
    """Writes bytes, or JSON values a line each, and returns the path."""

    def write(*contents, name="result.json"):
        (path := tmp_path / "given" / name).parent.mkdir(parents=True, exist_ok=True)
        lines = (c if isinstance(c, bytes) else json.dumps(c).encode() for c in contents)
        path.write_bytes(b"\n".join(lines))
        return path

    return write


@pytest.fixture
def opened(capsys):
    """The runs that `stepscope open` prints for these paths."""

    def run(*paths):
        capsys.readouterr()
        assert main(["open", *map(str, paths)]) == 0
        return [open_store().run(run_id) for run_id in capsys.readouterr().out.split()]

    return run


@pytest.fixture
def refusal(capsys):
    """Why `stepscope open` refuses these paths, of which it must add nothing."""

    def run(*paths):
        assert main(["open", *map(str, paths)]) == 2
        assert not open_store().runs()
        return capsys.readouterr().err

    return run
