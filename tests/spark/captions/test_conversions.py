from pathlib import Path

import pytest
from pyspark.ml.linalg import Vectors

from sparkdl import CaffeOnSpark, Config, DataSource, DFConversions, Vocab
from sparkdl.spark.failures import explained
from sparkdl.spark.storage import HadoopStorage
from tests.data.captions.files import CAPTIONS, FIRST_ID, write_coco
from tests.support import refusal, write_project

IDS = [str(FIRST_ID + number) for number in range(3)]
WORDS = dict(zip(IDS, ["a red wall", "a blue sky", "one grey café"], strict=True))
ROW_SCHEMA = "id long, file string, height long, width long, caption string"
LENGTH = 5
SENTENCE = f"type: INT_ARRAY channels: {LENGTH} sample_num_axes: 1 transpose: true"
DATA = f"""
layer {{ name: "data" type: "CoSData" source_class: "com.yahoo.ml.caffe.DataFrameSource"
  top: "data" top: "cont_sentence" top: "input_sentence" top: "target_sentence"
  cos_data_param {{ source: "rows" batch_size: 3
    top {{ name: "data" type: ENCODED_IMAGE_WITH_DIM channels: 3 height: 8 width: 6
      transform_param {{ scale: 0.004 mean_value: 100 }} }}
    top {{ name: "cont_sentence" {SENTENCE} }}
    top {{ name: "input_sentence" {SENTENCE} }}
    top {{ name: "target_sentence" {SENTENCE} }} }} }}"""
LRCN = """
layer { name: "seen" type: "InnerProduct" bottom: "data" top: "seen"
  inner_product_param { num_output: 8 weight_filler { type: "xavier" } } }
layer { name: "embed" type: "Embed" bottom: "input_sentence" top: "embed"
  embed_param { input_dim: 10 num_output: 8 weight_filler { type: "xavier" } } }
layer { name: "lstm" type: "LSTM" bottom: "embed" bottom: "cont_sentence" bottom: "seen" top: "lstm"
  recurrent_param { num_output: 16 weight_filler { type: "xavier" } } }
layer { name: "scores" type: "InnerProduct" bottom: "lstm" top: "scores"
  inner_product_param { num_output: 10 axis: 2 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "target_sentence" top: "loss"
  softmax_param { axis: 2 } loss_param { ignore_label: -1 } }
layer { name: "best" type: "ArgMax" bottom: "scores" top: "best" argmax_param { axis: 2 }
  include { phase: TEST } }"""


@pytest.fixture
def tools(spark):
    write_coco()
    return DFConversions(spark.sparkContext)


@pytest.fixture
def vocab(spark):
    """Its ids are 1 for UNK, 2 for "a", 3 for "red" and 4 for "sky"."""
    Path("vocab.txt").write_text("UNK\na\nred\nsky\n")
    loaded = Vocab(spark)
    loaded.load(vocabFilePath="vocab.txt")
    return loaded


def collect(frame):
    with explained("collect"):
        return frame.collect()


def test_a_net_learns_the_captions_of_a_coco_file(spark, tools):
    captions = tools.Coco2ImageCaptionFile(src="coco.json", clusterSize=2)
    vocab = Vocab(sc=spark.sparkContext)
    vocab.genFromData(dataset=captions, columnName="caption", vocabSize=-1)
    rows = tools.ImageCaption2Embedding(
        imageRootFolder="images", imageCaptionDF=captions, vocab=vocab, captionLength=LENGTH
    )
    rows.write.parquet(str(Path("rows").absolute()))
    write_project(DATA, LRCN, records=0, base_lr=0.3, lr_policy='"fixed"', max_iter=150, display=1)
    conf = Config(
        spark, protoFile="solver.prototxt", modelPath="model", features=["best"], label=""
    )
    driver = CaffeOnSpark(spark)
    driver.train(DataSource(spark).getSource(conf, True))
    assert driver.history[-1]["loss"] < 0.1 * driver.history[0]["loss"]
    features = driver.features(DataSource(spark).getSource(conf, False))
    # The net has not been taught what to say in the place of the padding.
    spoken = features.selectExpr("SampleID", "slice(best, 1, 4) AS best")
    predicted = tools.Embedding2Caption(
        embeddingDF=spoken, vocab=vocab, embeddingColumn="best", captionColumn="prediction"
    )
    assert predicted.columns == ["id", "prediction"]
    assert dict(predicted.collect()) == WORDS


def test_the_rows_of_captions(tools, vocab, capsys):
    # Some of the partitions are empty.
    captions = tools.Coco2ImageCaptionFile(Path("coco.json").absolute().as_uri(), 5)
    assert captions.rdd.getNumPartitions() == 5
    assert captions.schema.simpleString() == (
        "struct<id:bigint,height:int,width:int,file:string,url:string,caption:string>"
    )
    frame = tools.ImageCaption2Embedding("file:images/", captions, vocab, 5)
    assert "lacks 5 of the captions' 9 words" in capsys.readouterr().err
    assert frame.schema.simpleString() == (
        "struct<id:string,data:struct<height:int,width:int,image:binary>,label:int,"
        "input_sentence:array<int>,cont_sentence:array<int>,target_sentence:array<int>>"
    )
    rows = frame.collect()
    assert [row.id for row in rows] == IDS
    assert [row.data for row in rows] == [(8, 6, Path("images", n).read_bytes()) for n in CAPTIONS]
    assert rows[0][2:] == (0, [0, 2, 3, 1, -1], [0, 1, 1, 1, -1], [2, 3, 1, 0, -1])
    for column in ("input_sentence", "target_sentence"):
        back = tools.Embedding2Caption(frame, vocab, column, "a.b").collect()
        assert [row["a.b"] for row in back] == ["a red UNK", "a UNK sky", "UNK UNK UNK"]


def test_images_alone_through_hadoop(spark, tools):
    write_coco(captions=None)
    storage = HadoopStorage(spark)
    root = "viewfs://test/d/coco [1]"
    for name in ["coco.json", *(f"images/{each}" for each in CAPTIONS)]:
        storage.publish(f"{root}/{name}", Path(name).read_bytes())
    images = tools.Coco2ImageCaptionFile(f"{root}/coco.json", 1)
    assert images.columns == ["id", "height", "width", "file", "url"]
    again = images.selectExpr("id + 3", "height", "width", "concat('./', file)", "url")
    frame = tools.Image2Embedding(f"{root}/images/", images.union(again))
    assert frame.columns == ["id", "data", "label"]
    files = [Path("images", name).read_bytes() for name in CAPTIONS] * 2
    assert [row.data.image for row in sorted(frame.collect())] == files
    storage.delete(f"{root}/images/red.png")
    message = refusal(tools.Image2Embedding, f"{root}/images", images)
    assert f"1 of 3 rows: {root}/images/red.png, the image of the id 0, does not exist" in message


def test_cut_and_empty_captions_are_announced(spark, tools, vocab, capsys):
    texts = ["a red", "a red sky", "a a a a a.", ""]
    rows = [(1, "red.png", None, None, text) for text in texts]
    frame = tools.ImageCaption2Embedding(
        "images", spark.createDataFrame(rows, ROW_SCHEMA), vocab, 3
    )
    shown = capsys.readouterr().err
    assert "cut 2 of 4 captions to 2 words. A captionLength of 6 would" in shown
    assert "no words in 1 of 4 captions" in shown
    found = frame.collect()
    assert [row.target_sentence for row in found] == [[2, 3, 0], [2, 3, 0], [2, 2, 0], [0, -1, -1]]
    assert found[0].data[:2] == (8, 6)


def test_bad_rows(spark, tools, vocab):
    def embed(file, caption):
        frame = spark.createDataFrame([(7, file, 8, 6, caption)], ROW_SCHEMA)
        return tools.ImageCaption2Embedding("images", frame, vocab, 3)

    assert "images/gone.png, the image of the id 7, does not" in refusal(embed, "gone.png", "a")
    assert '"caption" is null in the row of 7' in refusal(embed, "red.png", None)
    Path("images/cut.png").write_bytes(Path("images/red.png").read_bytes()[:40])
    message = refusal(collect, embed("cut.png", "a"))
    assert "cut.png, the image of the id 7: its bytes are not a whole image" in message


def test_ids_of_other_kinds(spark, tools, vocab):
    def decode(*values):
        frame = spark.createDataFrame([("row", each) for each in values], ["id", "ids"])
        return [row.text for row in collect(tools.Embedding2Caption(frame, vocab, "ids", "text"))]

    assert decode([2.0, 4.0, 0.0], None, [0.0]) == ["a sky", None, ""]
    assert decode(Vectors.dense(2, 3), Vectors.sparse(3, {1: 4})) == ["a red", "sky"]
    assert 'the column "ids", in the row of row: it holds the id 5' in refusal(decode, [5])
    assert "must name an array" in refusal(decode, "2 3")


def test_wrong_arguments(spark, tools, vocab):
    captions = tools.Coco2ImageCaptionFile("coco.json", 1)
    embed = tools.ImageCaption2Embedding
    assert "clusterSize must be" in refusal(tools.Coco2ImageCaptionFile, "coco.json", 0)
    assert "is a folder" in refusal(tools.Coco2ImageCaptionFile, "images", 1)
    assert 'images "photos" does not exist' in refusal(embed, "photos", captions, vocab, 5)
    assert "is a file" in refusal(embed, "coco.json", captions, vocab, 5)
    assert "captionLength must be" in refusal(embed, "images", captions, vocab, 1)
    assert "has no words yet" in refusal(embed, "images", captions, Vocab(spark), 5)
    assert "must be a sparkdl.Vocab" in refusal(embed, "images", captions, "vocab.txt", 5)
    assert "must be a Spark DataFrame" in refusal(embed, "images", [], vocab, 5)
    assert 'no column "caption"' in refusal(embed, "images", captions.drop("caption"), vocab, 5)
    assert "other than" in refusal(tools.Embedding2Caption, captions, vocab, "ids", "id")


@pytest.mark.parametrize("kind", [DFConversions, Vocab])
def test_spark_connect_is_refused(kind):
    session = type("SparkSession", (), {"__module__": "pyspark.sql.connect.session"})()
    assert refusal(kind, session).startswith(f"{kind.__name__} needs a SparkContext")
