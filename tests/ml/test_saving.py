"""Where stages are saved. The JVM's working directory is not that of these tests."""

import shutil
import uuid
from pathlib import Path

import pytest
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import CrossValidator
from torch import nn

from sparkdl.ml import ImageClassifier, TorchEstimator
from tests.support import refusal

pytestmark = pytest.mark.usefixtures("spark")


@pytest.fixture
def name():
    """A relative path that no other test has used in the JVM's working directory."""
    return f"models/{uuid.uuid4().hex}"


def estimator():
    return TorchEstimator(model=nn.Linear(1, 1), inputCols=["a"], epochs=7)


def test_a_pipeline_stays_in_one_folder(name):
    stage = estimator()
    validator = CrossValidator(
        estimator=stage, estimatorParamMaps=[{stage.seed: 1}], evaluator=RegressionEvaluator()
    )
    Pipeline(stages=[estimator(), Pipeline(stages=[estimator()])]).save(name)
    validator.save(f"{name}_cv")
    assert not list(Path().iterdir())
    first, inner = Pipeline.load(name).getStages()
    assert first.getEpochs() == inner.getStages()[0].getEpochs() == 7
    assert CrossValidator.load(f"{name}_cv").getEstimator().getEpochs() == 7


def test_a_pipeline_whose_stage_lies_in_pythons_folder_loads(spark, name):
    Pipeline(stages=[estimator()]).save(name)
    (stage,) = Path(spark._jvm.System.getProperty("user.dir"), name, "stages").iterdir()
    shutil.move(stage, Path(name, "stages", stage.name))
    stage.mkdir()
    shutil.copytree(Path(name, "stages", stage.name, "metadata"), stage / "metadata")
    assert Pipeline.load(name).getStages()[0].getEpochs() == 7


def test_a_stage_alone_is_saved_in_pythons_working_directory(name):
    estimator().save(name)
    assert Path(name, "sparkdl.json").exists()
    assert TorchEstimator.load(name).getEpochs() == 7


@pytest.mark.parametrize("target", ["nets", "."])
def test_saving_never_replaces_the_files_that_a_stage_names(target):
    Path("nets").mkdir()
    Path("nets/deploy.prototxt").write_text("name: 'mine'")
    writer = ImageClassifier(model="nets/deploy.prototxt").write().overwrite()
    assert "would replace" in refusal(writer.save, target)
    assert Path("nets/deploy.prototxt").exists()
