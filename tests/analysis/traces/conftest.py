import pytest

from stepscope.analysis.traces.parsing.summarise import summarise


@pytest.fixture
def summary(tmp_path):
    return lambda trace: summarise(trace.save(tmp_path / "trace.json"))
