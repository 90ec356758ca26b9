import runpy
from pathlib import Path

import nbclient
import nbformat
import numpy as np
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


def run_example(name):
    """Its `getOrCreate` finds the tests' session."""
    assert len((EXAMPLES / name).read_text().splitlines()) < 60
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_the_recommender_ranks_clicks_first(spark):
    made = run_example("recommender.py")
    assert made["model"].history.best["validation"]["auc"] > [0.95]
    scored = made["model"].transform(made["visits"].where("held"))
    means = scored.groupBy("click").avg("score", "expected_minutes").orderBy("click").collect()
    assert [row[1] for row in means] == pytest.approx([0, 1], abs=0.2)
    assert [row[2] for row in means] == pytest.approx([0, 3], abs=0.6)


def test_the_segmentation_net_gives_masks(spark):
    made = run_example("segmentation.py")
    assert made["model"].history.best["validation"]["iou"] > [0.85]
    assert made["masks"].schema["mask"].dataType.simpleString() == "array<array<bigint>>"
    row = made["model"].transform(made["images"]).first()
    labels = np.array(row.labels)
    assert (np.array(row.mask) == labels)[labels != 255].mean() > 0.95
