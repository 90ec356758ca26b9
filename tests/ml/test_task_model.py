import gc
import json
import math
import os
import subprocess
import sys
import time
from datetime import datetime, timezone
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pyspark.errors import PythonException
from pyspark.ml import PipelineModel
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F
from pyspark.sql import types as T
from torch import nn

from sparkdl.engine.bundle import TaskBundle
from sparkdl.ml import TaskEstimator, TaskModel
from sparkdl.ml.udf import apply_task
from sparkdl.spark.compat import IS_SPARK_3
from tests.ml.tasks import Calling, Echo, Linear, fitted_linear
from tests.support import refusal

BIG = 2**62 + 1
USERS_FILE = """
import torch, sparkdl
def doubled(values):
    return values * 2
class Mine(sparkdl.Task):
    def model(self):
        return torch.nn.Linear(1, 1)
    def predict(self, model, batch):
        return {"y": doubled(model(batch["x"][:, None])[:, 0])}
"""
OVER_CONNECT = """
import json
from pyspark.ml import PipelineModel
from pyspark.sql import SparkSession
from sparkdl.ml import TaskModel
builder = SparkSession.builder.remote("local[1]").config("spark.ui.enabled", "false")
spark = builder.config("spark.connect.grpc.binding.address", "127.0.0.1").getOrCreate()
rows = spark.read.parquet("rows")
(model,) = PipelineModel.load("pipeline").stages
stream = model.transform(spark.readStream.schema(rows.schema).parquet("rows"))
stream.writeStream.format("memory").queryName("all").start().processAllAvailable()
untrained = TaskModel(task=model.getTask(), inputCols=["x"], onBadRecord="skip").transform(rows)
found = spark.table("all").orderBy("x").collect()
print(json.dumps([[row.y for row in found], untrained.count()]))
"""


@pytest.fixture(params=["arrow_udf", "pandas_udf"])
def either_udf(request, monkeypatch):
    """Spark 3.5 and 4.0 have only pandas_udf."""
    if request.param == "pandas_udf":
        monkeypatch.delattr(F, "arrow_udf", raising=False)
    elif not hasattr(F, "arrow_udf"):
        pytest.skip("needs Spark 4.1")


@pytest.fixture
def numbers(spark):
    return spark.range(0, 5, 1, 1).select(F.col("id").cast("double").alias("x"))


@pytest.mark.parametrize(
    ("value", "has_bytes"), [(b"a", True), ({"frames": [b"a"]}, True), ("a", False)]
)
def test_files_from_parquet_are_not_gathered_on_the_heap(spark, value, has_bytes):
    session = spark.newSession()
    if not session.conf.isModifiable("spark.sql.execution.arrow.pythonUDF.columnarInput.enabled"):
        pytest.skip("this Spark always passes rows singly")
    path = str(Path("files.parquet").absolute())
    pq.write_table(pa.table({"content": [value]}), path)
    model = TaskModel(task=Echo(), inputCols=["content"], outputSchema="content_out string")
    found = model.transform(session.read.parquet(path))
    plan = found._jdf.queryExecution().executedPlan().toString()
    _, its_input = plan.split("ArrowEvalPython")
    assert ("ColumnarToRow" in its_input) == has_bytes


@pytest.mark.usefixtures("either_udf")
def test_values_go_there_and_back_unchanged(spark):
    schema = (
        "id long, ids array<long>, f float, grid array<array<double>>, text string, data binary, "
        "flag boolean, pair struct<a: long, b: array<float>>"
    )
    rows = [
        (BIG, [BIG, None], 0.5, [[0.1], []], "a", b"\xff", True, (BIG, [1.5, None])),
        (None,) * 8,
        (-BIG, [], math.inf, [None], "", b"", False, (None, None)),
        (1, [2], math.nan, [[math.nan, None, -math.inf, 1e-300]], "é", b"b", None, (3, [math.nan])),
    ]
    frame = spark.createDataFrame(rows, schema).coalesce(1)
    outputs = T.StructType([T.StructField(f"{f.name}_out", f.dataType) for f in frame.schema])
    model = TaskModel(task=Echo(), inputCols=frame.columns, outputSchema=outputs, batchSize=3)
    scored = model.transform(frame)
    assert scored.schema == T.StructType([*frame.schema, *outputs])
    found = scored.collect()
    assert len(found) == len(rows)
    for row in found:
        assert repr(row[8:]) == repr(row[:8])


@pytest.mark.usefixtures("either_udf")
def test_vectors_times_and_maps_arrive_and_a_bad_row_is_kept(spark):
    moment = datetime(2020, 1, 1, 0, 0, 0, 7, timezone.utc)
    rows = [(Vectors.sparse(2, {1: 3.0}), moment, {BIG: 0.5}), (None, moment, {})]
    frame = spark.createDataFrame(rows, ["v", "time", "m"]).coalesce(1)
    task = Calling(lambda batch: {"w": batch["v"], "us": batch["time"], "k": batch["m"]["key"]})
    model = TaskModel(task=task, inputCols=["v", "time", "m"], onBadRecord="keep")
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    try:
        good, bad = model.transform(frame).select("w", "us", "k", "error").collect()
    finally:
        spark.conf.unset("spark.sql.session.timeZone")
    assert tuple(good) == ([0, 3], 1_577_836_800_000_007, [BIG], None)
    assert bad[:3] == (None, None, None)
    assert '"v" has a null' in bad.error


def test_bad_rows_fail_or_are_skipped_or_kept(spark):
    frame = spark.createDataFrame([(0, None), (1, 1.0), (2, None)], "id int, x double").coalesce(1)
    model = fitted_linear()
    scored = model.transform(frame)
    with pytest.raises(PythonException, match=r'the row \(x=None\): the column "x" has a null'):
        scored.collect()
    assert model.setOnBadRecord("skip").transform(frame).collect() == [(1, 1.0, 3.0)]
    model.setParams(onBadRecord="keep", errorCol="why")
    assert model._config_settings()["onBadRecord"] == "skip"
    kept = model.transform(frame).collect()
    assert [(row.y, row.why is None) for row in kept] == [(None, False), (3, True), (None, False)]
    assert "or set errorCol" in refusal(model.setErrorCol("ID").transform, frame)


def test_a_stages_own_columns_are_null_in_a_bad_row_and_keep_their_metadata(spark):
    frame = spark.createDataFrame([(1.0,), (None,)], "a double").coalesce(1)
    bundle = TaskBundle(Calling(lambda batch: {"pair": batch["x"][:, None].repeat(1, 2)}))
    applied = apply_task(TaskModel(onBadRecord="keep"), frame, bundle, {"x": F.col("a") + 1})
    metadata = {"ml_attr": {"num_attrs": 2}}
    vector = array_to_vector(applied.column("pair")).alias("", metadata=metadata)
    scored = applied.finished([("vector", vector), ("constant", F.lit(1)), ("", F.lit(2))])
    assert scored.columns == ["a", "vector", "constant", "error"]
    assert scored.schema["vector"].metadata == metadata
    assert [row[1:3] for row in scored.collect()] == [(Vectors.dense(2, 2), 1), (None, None)]


def test_a_worker_loads_the_model_once_and_sees_only_the_input_columns(spark):
    class Counting(Linear):
        def model(self):
            self.load = f"{os.getpid()} {time.time_ns()}"
            return super().model()

        def predict(self, model, batch):
            count = len(batch["x"])
            return {"load": [self.load] * count, "draw": torch.rand(count)}

    frame = spark.range(0, 120, 1, 12).withColumn("x", F.lit(1.0))
    model = TaskModel(task=Counting(), inputCols=["x"], batchSize=5)
    scored = model.transform(frame)
    plan = scored._jdf.queryExecution().executedPlan().toString()
    (line,) = [each for each in plan.splitlines() if "EvalPython" in each]
    assert "id#" not in line
    rows = scored.collect()
    assert len({row.draw for row in rows}) == 120
    passed = model.transform(frame).where("draw > 0.5").collect()
    assert [row.id for row in passed] == [row.id for row in rows if row.draw > 0.5]
    assert all(row.draw > 0.5 for row in passed)
    loads = {row.load for row in rows + passed}
    assert len(loads) == len({load.split()[0] for load in loads}) < 12


@pytest.mark.slow
def test_wide_outputs_do_not_pile_up_in_a_worker(spark):
    def wide(batch):
        count = len(batch["id"])
        return {
            "wide": torch.ones(count, 25_088),
            "rss": [psutil.Process().memory_info().rss] * count,
        }

    scored = TaskModel(task=Calling(wide), inputCols=["id"]).transform(spark.range(0, 4000, 1, 1))
    floats, growth = scored.agg(F.sum(F.size("wide")), F.max("rss") - F.min("rss")).first()
    assert floats == 4000 * 25_088
    output_bytes = 4 * floats
    assert growth < output_bytes / 4


def test_types_come_from_the_first_good_rows_or_from_the_schema(spark, numbers):
    late = spark.range(0, 40, 1, 1).select(F.when(F.col("id") > 30, 1.0).alias("x"))
    model = TaskModel(task=Linear(), inputCols=["x"], onBadRecord="skip")
    assert model.transform(late).dtypes == [("x", "double"), ("y", "float")]
    assert '"x" has a null' in refusal(model.transform, late.where("x is null"))
    stream = spark.readStream.format("rate").load().withColumn("x", F.lit(1.0))
    for frame in (numbers.limit(0), stream):
        assert "outputSchema" in refusal(model.transform, frame)
        assert model.copy().setOutputSchema("y double").transform(frame).dtypes[-1][1] == "double"
        assert fitted_linear().transform(frame).dtypes[-1] == ("y", "float")
    model.setTask(Calling(lambda batch: {"tags": [[] for _ in batch["x"]]}))
    assert '"tags" is array<void>' in refusal(model.transform, numbers)
    assert model.setOutputSchema("tags array<string>").transform(numbers).first().tags == []
    for schema in ("tags", "float", "tags date", "a int, a int", "tags map<int, int>"):
        assert "outputSchema" in refusal(model.setOutputSchema(schema).transform, numbers)


def test_mistakes(numbers):
    def message(frame=numbers, **params):
        model = TaskModel(task=Linear(), inputCols=["x"]).setParams(**params)
        return refusal(model.transform, frame)

    assert "needs a task" in message(task=None)
    assert "needs inputCols" in message(inputCols=[])
    assert "none of inputCols (a, b)" in message(inputCols=["a", "b"])
    assert 'predict needs the column "x"' in message(numbers.toDF("z"), inputCols=["x", "z"])
    assert 'a column "y" already' in message(numbers.withColumn("Y", F.lit(0)))
    assert "Remove it" in message(transform_thread_per_device=2)
    assert "Give Linear()" in refusal(TaskModel, task=Linear)


def test_group_by_length_changes_the_batches_and_not_the_rows(spark, either_udf):
    def describe(batch):
        longest = max(map(len, batch["text"]))
        return {"same": batch["text"], "padding": [longest - len(each) for each in batch["text"]]}

    texts = [(id, None if id == 30 else "x" * (1 + id % 2 * 50)) for id in range(36)]
    frame = spark.createDataFrame(texts, "id long, text string").coalesce(1)
    model = TaskModel(
        task=Calling(describe), inputCols=["id", "text"], batchSize=4, onBadRecord="keep"
    )
    assert sum(row.padding or 0 for row in model.transform(frame).collect()) == 17 * 50
    rows = model.setGroupByLength("text").transform(frame).collect()
    assert [(row.id, row.same) for row in rows] == texts
    # Only the first batch is taken as it comes.
    assert sum(row.padding or 0 for row in rows) == 2 * 50
    assert "has no length" in refusal(model.setGroupByLength("id").transform, frame)
    assert "not among inputCols" in refusal(model.setGroupByLength("txt").transform, frame)
    assert "on the fitted model" in refusal(lambda: TaskEstimator(groupByLength="text"))


def test_a_changed_task_is_sent_again(numbers):
    task = Calling(lambda batch: {"y": batch["x"] + 1})
    model = TaskModel(task=task, inputCols=["x"])
    before = model.transform(numbers)
    task.function = lambda batch: {"y": batch["x"] + 2}
    assert model.transform(numbers).first().y == 2
    assert before.first().y == 1


def test_models_share_no_weights_with_the_task_or_with_each_other():
    class Holding(Linear):
        net = None

        def model(self):
            return self.net

    task = Holding()
    task.net = nn.Linear(1, 1)
    before = task.net.weight.item()
    model = fitted_linear(task, batchSize=7)
    assert model.module is model.module
    assert not model.module.training
    copied = model.copy({model.onBadRecord: "skip"})
    model.module.weight.data.zero_()
    assert copied.module.weight.item() == 2
    assert (copied.getBatchSize(), copied.getOnBadRecord()) == (7, "skip")
    assert model.getOnBadRecord() == "fail"
    assert task.net.weight.item() == before


def test_a_predict_that_fails_after_the_fit_does_not_lose_the_model(capsys):
    class Broken(Linear):
        def predict(self, model, batch):
            raise ValueError("no luck")

    assert fitted_linear(Broken()).module.bias.item() == 1
    assert "Broken.predict raised ValueError: no luck" in capsys.readouterr().err


def test_a_dataframe_outlives_its_model_and_then_nothing_is_left(spark, numbers):
    def files():
        return set(Path(spark.sparkContext._temp_dir).iterdir())

    def collect_garbage():
        gc.collect()
        spark._jvm.System.gc()
        time.sleep(1.2)

    before = files()
    model = fitted_linear()
    model.transform(numbers)
    scored = model.transform(numbers)
    (sent,) = files() - before
    del model
    collect_garbage()
    collect_garbage()
    assert [row.y for row in scored.collect()] == [1, 3, 5, 7, 9]
    del scored
    deadline = time.monotonic() + 30
    while sent.exists() and time.monotonic() < deadline:
        collect_garbage()
    assert not sent.exists()


def test_an_executor_imports_neither_spark_ml_nor_caffe():
    program = (
        "import sys, sparkdl.spark.task_function, sparkdl.spark.arrow_udfs; "
        "assert not {'pyspark.ml', 'sparkdl.models.caffe'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_a_saved_pipeline_streams_over_connect_without_the_users_file(numbers):
    if IS_SPARK_3:
        pytest.skip("pyspark.ml works over Connect from Spark 4.0 on")
    pytest.importorskip("grpc_status", reason="needs the packages of pyspark[connect]")
    Path("mine.py").write_text(USERS_FILE)
    sys.path.insert(0, os.getcwd())
    import mine

    PipelineModel([fitted_linear(mine.Mine())]).save(str(Path("pipeline").absolute()))
    Path("mine.py").unlink()
    numbers.write.parquet(str(Path("rows").absolute()))
    environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1"}
    done = subprocess.run(
        [sys.executable, "-c", OVER_CONNECT], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout.splitlines()[-1]) == [[2, 6, 10, 14, 18], 5]
