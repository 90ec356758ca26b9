import json
import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.data.captions.files import CAPTIONS, FIRST_ID, write_coco
from tests.support import files_below

COMMAND = "captions -captionFile coco.json -imageRoot images -clusterSize 1"
PARQUET = f"{COMMAND} -output out -outputFormat parquet -vocabDir vocab"
on_spark = pytest.mark.usefixtures("_on_spark")


def json_rows(folder):
    parts = sorted(Path(folder).glob("part-*"))
    return [json.loads(line) for part in parts for line in part.read_text("utf-8").splitlines()]


def targets(folder):
    return pq.read_table(folder)["target_sentence"].to_pylist()


@on_spark
def test_a_second_file_gets_the_ids_of_the_first(run):
    write_coco()
    run(f"{PARQUET} -imageCaptionDFDir /pairs -embeddingDFDir train -vocabSize 3")
    assert Path("out/vocab/part-00000").read_text("utf-8") == "UNK\na\nblue\ncafé\n"
    assert [row["caption"] for row in json_rows("out/pairs")] == list(CAPTIONS.values())
    assert targets("out/train")[1] == [2, 3, 1, 0, *[-1] * 16]

    write_coco(captions={"red.png": "Café, café"})
    again = f"{PARQUET} -embeddingDFDir train -captionLength 4"
    assert "Add -overwrite" in run(again, 1).err
    assert "-vocabSize is 2, but" in run(f"{again} -overwrite -vocabSize 2", 2).err
    assert "-vocabSize adds no words" in run(f"{again} -overwrite -vocabSize 9").err
    assert targets("out/train") == [[4, 1, 4, 0]]


@on_spark
def test_a_folders_ending_chooses_parquet(run):
    write_coco()
    run(f"{COMMAND} -output out -vocabDir vocab -embeddingDFDir train.parquet")
    assert len(targets("out/train.parquet")) == len(CAPTIONS)


@on_spark
def test_images_alone_as_json(run):
    write_coco(captions=None)
    shown = run(f"{COMMAND} -vocabDir vocab -embeddingDFDir test").err
    assert "there is no use for -vocabDir" in shown
    assert os.listdir("output") == ["test"]
    first = json_rows("output/test")[0]
    image = np.fromfile("images/red.png", np.int8).tolist()
    assert first == {"id": "0", "data": {"height": 8, "width": 6, "image": image}, "label": 0}


@on_spark
def test_a_broken_image_leaves_no_folder(run):
    write_coco()
    Path("images/grey.png").write_text("not found")
    shown = run(f"{PARQUET} -imageCaptionDFDir pairs -embeddingDFDir train", 1).err
    assert f"grey.png, the image of the id {FIRST_ID + 2}: its bytes" in shown.splitlines()[-1]
    assert not os.listdir("out")


@on_spark
@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("-output . -vocabDir v -embeddingDFDir images", 1, "would replace images"),
        ("-output . -vocabDir v -embeddingDFDir coco.json", 1, "would replace coco.json"),
        ("-output . -vocabDir images -embeddingDFDir e", 1, "images/a b"),
        ("-vocabDir e/v -embeddingDFDir e", 2, "-vocabDir names the folder of -embeddingDFDir"),
        ("-embeddingDFDir e", 2, "-vocabDir is missing"),
        ("-vocabDir v -embeddingDFDir e -outputFormat parqet", 1, 'Did you mean "parquet"'),
    ],
)
def test_a_refusal_changes_no_file(run, flags, status, message):
    write_coco()
    Path("output").mkdir()
    before = files_below(".")
    assert message in run(f"{COMMAND} {flags} -overwrite", status).err
    assert files_below(".") == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (COMMAND, "-embeddingDFDir is missing"),
        (f"{COMMAND} -embeddingDFDir ../up", "a folder under -output"),
        (f"{COMMAND} -embeddingDFDir e -captionLength 1", "2 or more"),
        (f"{COMMAND} -embeddingDFDir e -vocabSize -2", "-1 for all"),
        ("-captionFile coco.json", "sparkdl captions -help"),
    ],
)
def test_flags_are_checked_before_spark_starts(run, line, message):
    assert message in run(line, 2).err


def test_help(run):
    assert "sparkdl captions -help" in run("-help").out
    assert "-imageCaptionDFDir NAME" in run("captions -help").out
