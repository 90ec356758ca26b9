from pathlib import Path

import nbclient
import nbformat
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.spark
@pytest.mark.slow
def test_the_notebooks_run():
    """In one kernel, so that they share a JVM."""
    notebook, other = (nbformat.read(path, 4) for path in sorted(EXAMPLES.glob("*.ipynb")))
    notebook.cells += other.cells
    nbclient.NotebookClient(notebook, timeout=280, resources={"metadata": {"path": "."}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = "\n".join(
        each.get("text", "") + each.get("data", {}).get("text/html", "") for each in outputs
    )
    assert "<progress" in shown
    assert 'src="data:image/png' in shown
    assert 'src="data:image/svg' in shown
    scores = [
        float(line.split()[-1]) for line in shown.splitlines() if line.startswith("accuracy:")
    ]
    assert len(scores) == 2
    assert min(scores) > 0.5
