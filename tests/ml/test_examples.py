import re
import runpy
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest

from tests.models.text.tiny import write_bert, write_gpt

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_notebook(notebook):
    """Returns all that it shows."""
    nbclient.NotebookClient(notebook, timeout=280, resources={"metadata": {"path": "."}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    texts = [each.get("text", "") for each in outputs]
    return "\n".join(
        texts + [str(form) for each in outputs for form in each.get("data", {}).values()]
    )


@pytest.mark.spark
@pytest.mark.slow
def test_the_text_notebook_runs_on_tiny_models():
    """A hub's name also names a folder, and the folder comes first."""
    write_bert("distilbert/distilbert-base-uncased")
    write_bert("sentence-transformers/all-MiniLM-L6-v2")
    write_gpt("distilbert/distilgpt2")
    shown = run_notebook(nbformat.read(EXAMPLES / "text.ipynb", 4))
    assert f"Training {Path.cwd()}/distilbert/distilgpt2" in shown
    assert re.search(r"best: .*'f1': \[0\.\d+", shown)
    assert re.search(r"'label': '(math|os|operator|socket|statistics|signal)'", shown)
    assert "module_prediction|" in shown
    assert "generated|" in shown


@pytest.mark.spark
@pytest.mark.slow
def test_the_image_notebooks_run():
    """In one kernel, so that they share a JVM."""
    notebook = nbformat.read(EXAMPLES / "features_into_mllib.ipynb", 4)
    notebook.cells += nbformat.read(EXAMPLES / "fine_tuning.ipynb", 4).cells
    shown = run_notebook(notebook)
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
