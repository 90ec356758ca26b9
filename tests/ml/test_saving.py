"""How and where stages are saved. The JVM's working directory is not that of these tests."""

import json
import shutil
import uuid
from pathlib import Path

import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel
from pyspark.sql.types import StructType
from safetensors.torch import load_file
from torch import nn

from sparkdl.ml import ImageClassifier, TaskModel, TorchEstimator, TorchModel
from sparkdl.storage.stages import STAGE_VERSION
from tests.ml.tasks import HISTORY, Linear, fitted_linear
from tests.support import FIXTURES, refusal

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


def edit_manifest(folder, **values):
    path = Path(folder, "sparkdl.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_a_model_is_saved_under_public_names_with_its_history(spark):
    fitted_linear(batchSize=7).save("model")
    assert (
        json.loads(Path("model/metadata/part-00000").read_text())["class"] == "sparkdl.ml.TaskModel"
    )
    assert load_file("model/weights.safetensors")["weight"].item() == 2
    assert b"sparkdl." not in Path("model/params.pkl").read_bytes()
    model = TaskModel.load("model")
    assert model.getBatchSize() == 7
    assert model.module.bias.item() == 1
    assert repr(model.history.to_json()) == repr(HISTORY)
    no_rows = spark.createDataFrame([], "x double")
    assert model.transform(no_rows).dtypes == [("x", "double"), ("y", "float")]


def test_an_untrained_model_loads_inside_a_validators_model(name):
    schema = StructType().add("y", "float")
    model = TaskModel(task=Linear(), inputCols=["x"], seed=5, outputSchema=schema)
    validated = CrossValidatorModel(PipelineModel([model]))
    stage = estimator().setCallbacks([lambda row: row["loss"] < 1])
    validated._set(
        estimator=stage, estimatorParamMaps=[{stage.seed: 1}], evaluator=RegressionEvaluator()
    )
    validated.save(name)
    loaded = CrossValidatorModel.load(name)
    (again,) = loaded.bestModel.stages
    assert again.getOutputSchema() == schema
    assert again.module.weight.item() == model.module.weight.item()
    assert again.module.weight.item() != again.setSeed(6).module.weight.item()
    assert loaded.getEstimator().getCallbacks()[0]({"loss": 0.5}) is True


def test_the_example_of_version_2_loads(spark):
    model = TaskModel.load(FIXTURES / "version_2.stage")
    assert model.transform(spark.createDataFrame([(3.0,)], "x double").coalesce(1)).first().y == 7
    assert repr(model.history.to_json()) == repr(HISTORY)


def test_a_stage_of_version_1_that_is_saved_again_loads(spark):
    TorchModel.load(FIXTURES / "version_1.stage").save("again")
    assert json.loads(Path("again/sparkdl.json").read_text())["version"] == 3
    rows = spark.createDataFrame([(1.0, 10.0)], ["a", "b"]).coalesce(1)
    assert TorchModel.load("again").transform(rows).first().prediction == 35


def test_what_cannot_be_loaded():
    fitted_linear().save("model")
    edit_manifest("model", python="3.0")
    assert "Load it with Python 3.0" in refusal(TaskModel.load, "model")
    shutil.copytree(FIXTURES / "version_2.stage", "no_code")
    edit_manifest("no_code", python="3.0")
    assert TaskModel.load("no_code").module.bias.item() == 1
    edit_manifest("model", version=STAGE_VERSION + 1)
    assert "Upgrade sparkdl" in refusal(TaskModel.load, "model")
    Path("model/sparkdl.json").write_text("{")
    assert "is damaged" in refusal(TaskModel.load, "model")
    assert "is not a saved stage" in refusal(TaskModel.load, "nothing")
