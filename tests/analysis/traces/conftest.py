import pytest

from stepscope.analysis.traces.parsing.summarize import summarize


@pytest.fixture
def summary(tmp_path):
    return lambda trace: summarize(trace.save(tmp_path / "trace.json"))
