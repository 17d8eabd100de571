from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow
TOUR = Path(__file__).parents[2] / "examples" / "tour.ipynb"


def test_the_example_notebook_runs_and_shows_html_and_figures(tmp_path, monkeypatch):
    for variable in ("JUPYTER_DATA_DIR", "IPYTHONDIR"):  # so that the kernel is this Python's
        monkeypatch.setenv(variable, str(tmp_path / variable))
    notebook = nbformat.read(TOUR, as_version=4)
    NotebookClient(notebook).execute()
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in cells:
        kind = "application/vnd.plotly.v1+json" if ".plot(" in cell.source else "text/html"
        assert kind in cell.outputs[-1].data
    assert "full" in cells[0].outputs[-1].data["text/html"]
    assert "requests a second meet the SLOs" in cells[-2].outputs[-1].data["text/html"]
    assert not any("Warning" in out.get("text", "") for cell in cells for out in cell.outputs)
