import pytest

from stepscope.workloads.readers.files import read_file


@pytest.fixture
def read(tmp_path):
    def read(name, content, limit=None, prompt_column=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_file(tmp_path / name, limit, prompt_column)

    return read
