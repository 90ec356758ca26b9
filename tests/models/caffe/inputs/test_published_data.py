"""Lists and folders in the forms in which data sets are published."""

import os
from pathlib import Path

import numpy as np
import pytest

from sparkdl.data.images.label_lists import parse_label_list
from sparkdl.data.splits import find_split
from tests.models.caffe.inputs.test_batches import open_input, read
from tests.models.caffe.inputs.test_sources import IMAGES, write_folders
from tests.support import data_layer, make_solver, png, refusal, write_images, write_project

FILES = ["a.png", "b.png", "c.png"]


def layer(root="pics/"):
    return f"""layer {{ name: "data" type: "ImageData" top: "data" top: "label"
      image_data_param {{ source: "list" root_folder: "{root}" batch_size: 3 }} }}"""


def labels_of(text, files=FILES, root="pics/", **settings):
    """The label of each line, by name where it has one. The lines must name `files`, in order."""
    write_images("pics", IMAGES[: len(files)], files)
    Path("list").write_bytes(text if isinstance(text, bytes) else text.encode())
    pixels, labels = read(layer(root), **settings)
    np.testing.assert_array_equal(pixels, IMAGES[: len(files)])
    classes = open_input(layer(root), **settings).dataset.classes
    return [classes[int(label)] if classes else label for label in labels.tolist()]


def table(header, *rows, delimiter=","):
    lines = [header, *(row.format(file) for row, file in zip(rows, FILES, strict=True))]
    return "\n".join(lines).replace(",", delimiter)


@pytest.mark.parametrize("delimiter", [",", ";", "\t", " "])
@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("file,label,x,y", ["{},ant,5,41", "{},bee,7,18", "{},ant,2,33"]),
        ("file,y,Label", ["{},41,ant", "{},18,bee", "{},33,ant"]),
        ("file,x,y,class", ["{},5,41,ant", "{},7,18,bee", "{},2,33,ant"]),
        ("file,label,target", ["{},ant,1", "{},bee,1", "{},ant,0"]),
        ("file,label,id", ["{},ant,7", "{},bee,7", "{},ant,8"]),
    ],
)
def test_a_header_decides(header, rows, delimiter, capsys):
    assert labels_of(table(header, *rows, delimiter=delimiter)) == ["ant", "bee", "ant"]
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("header", "rows", "said"),
    [
        ("Image,Id", ["{},ant", "{},bee", "{},ant"], 'the values of "Id" repeat'),
        ("file,y,fold", ["{},ant,1", "{},bee,1", "{},ant,2"], '"y" is taken for the labels'),
        ("file,kind", ["{},ant", "{},bee", "{},ant"], '"kind" is taken for the labels'),
        ("Datei,Art,Nr", ["{},ant,1", "{},bee,2", "{},ant,3"], '"Art" is taken for the labels'),
        ("", ["ant,{}", "bee,{}", "ant,{}"], "column 1 is taken for the labels"),
        ("file,label,set", ["{},ant,train", "{},bee,test", "{},ant,test"], "marked train and test"),
    ],
)
def test_an_unusual_reading_is_announced(header, rows, said, capsys):
    assert labels_of(table(header, *rows)) == ["ant", "bee", "ant"]
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    "header", ["file,x,y", "file,width,height", "file,class,target", "file,x,y,species"]
)
def test_label_column_settles_what_is_refused(header):
    rows = ["{},1,4", "{},1,5", "{},2,6"]
    if header.endswith("species"):
        rows = [row.replace("{},", "{},0,") for row in rows]
    text = table(header, *rows)
    assert "-labelColumn" in refusal(labels_of, text)
    last = header.split(",")[-1]
    assert labels_of(text, labelColumn=last.upper()) == [4, 5, 6]
    assert labels_of(text, labelColumn=header.count(",") + 1) == [4, 5, 6]


def test_label_column_beats_the_header_and_is_never_ignored():
    text = table("file,label,breed", "{},dog,pug", "{},dog,lab", "{},cat,rex")
    assert labels_of(text, labelColumn="breed") == ["pug", "lab", "rex"]
    assert labels_of("a.png 1 0 7\nb.png 1 0 8\nc.png 1 0 7", labelColumn=4) == [7, 8, 7]
    assert 'Did you mean "breed"?' in refusal(labels_of, text, labelColumn="bred")
    assert "the column of files" in refusal(labels_of, text, labelColumn="file")
    write_project()
    assert "Remove -labelColumn" in refusal(make_solver, labelColumn="breed")
    write_folders()
    assert "Remove -labelColumn" in refusal(make_solver, labelColumn="breed", imageRoot="photos")


def test_a_column_without_a_heading_does_not_shift_the_others():
    assert labels_of(table("file,label", "{},1,7", "{},0,8", "{},1,9")) == [1, 0, 1]
    assert labels_of(table("file,label", "1,{},4", "2,{},0", "3,{},4")) == [4, 0, 4]


@pytest.mark.parametrize("delimiter", [",", " "])
def test_a_header_may_leave_out_the_files(delimiter, capsys):
    rows = ["{},0,1,5", "{},0,0,5", "{},1,1,5"]
    text = table("Bald,Male,Young", *rows, delimiter=delimiter)
    assert labels_of(f"3\n{text}", labelColumn="Male") == [1, 0, 1]
    assert '"Bald" is taken for the heading of column 2' in capsys.readouterr().err


def test_the_files_may_come_after_several_numbers():
    rows = ["1,4,9,{}", "2,5,9,{}", "3,4,9,{}"]
    assert labels_of(table("image_id,class_id,super_id,path", *rows, delimiter=" ")) == [4, 5, 4]


def test_a_running_number_in_place_of_the_label_is_announced(capsys):
    names = [f"n{number}.png" for number in range(12)]
    labels_of("".join(f"{name} {number}\n" for number, name in enumerate(names)), names)
    assert "no two images have the same label" in capsys.readouterr().err


def test_a_caption_may_span_lines():
    rows = ['{},"Seen twice,\n\n# 4, by the pond\n",ant', "{},none,bee", '{},"5"" long",ant']
    assert labels_of(table("file,caption,label", *rows)) == ["ant", "bee", "ant"]
    assert labels_of(table("file,label", '{},5" ant', "{},bee", '{},"ant')) == [
        '5" ant',
        "bee",
        "ant",
    ]


def test_masks_are_not_class_names(capsys):
    write_images("pics", IMAGES[:3], FILES)
    Path("list").write_text("a.png a_mask.png\nb.png b_mask.png\n")
    assert open_input(layer()).spec.lacking == ("label",)
    assert "column 2 names images" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("root", "line"),
    [
        ("pics", "/k/shot_{}.png"),
        ("pics/", "/k/shot_{}.png"),
        ("pics/k/shot_", "{}.png"),
        ("pics/k/shot_", "{}"),
        ("pics", "k/shot_{}.png"),
        ("pics", "{cwd}/pics/k/shot_{}.png"),
        ("", "{cwd}/pics/k/shot_{}.png"),
    ],
)
def test_paths_are_joined_to_the_root_as_in_caffe(root, line):
    text = "".join(f"{line.format(n, cwd=os.getcwd())} {n + 4}\n" for n in range(3))
    assert labels_of(text, [f"k/shot_{n}.png" for n in range(3)], root) == [4, 5, 6]


def test_any_name_that_caffe_reads():
    """Caffe gives these files the labels 0 to 10."""
    names = ["#x.png", '"q".png', "it's.png", "a,b;c.png", "back\\slash.png", "a.png copy.png"]
    names += [" lead.png", os.fsdecode(b"caf\xe9.png"), "x # y.png", "odd.dat", "a.png 7"]
    text = b"".join(os.fsencode(f"{name} {number:+03d}\r\n") for number, name in enumerate(names))
    assert labels_of(text, names) == list(range(11))


def test_names_without_an_ending():
    files = ["q1.jpg", "q2.PNG", "v1.2.tif"]
    assert labels_of("id,kind\nq1,tart\nq2,stew\nv1.2,stew", files) == ["tart", "stew", "stew"]
    assert labels_of("q1 4\nq2.PNG 5\nv1.2 6", files) == [4, 5, 6]
    message = refusal(labels_of, "id,label\ngone,tart\nq1,tart\nq2,stew", files)
    assert 'record "gone": its file' in message
    Path("pics/q1.png").write_bytes(png(IMAGES[5]))
    assert "could be q1.jpg or q1.png" in refusal(labels_of, "q1 4\nq2 5\nv1.2 6", files)


def test_labels_that_are_also_names_of_numbered_files():
    files = ["0.jpg", "1.jpg", "2.jpg"]
    assert labels_of("label,id\n1,0\n1,1\n0,2", files) == [1, 1, 0]
    assert labels_of("id,label\n0,1\n1,1\n2,0", files) == [1, 1, 0]
    assert labels_of("label,id\n1,0\n2,1\n0,2", files) == [1, 2, 0]


@pytest.mark.parametrize(
    "text",
    [
        "id,file,label\n1,2.jpg,7\n2,2.jpg,8\n0,1.jpg,9",
        "2.jpg,7,1\n2.jpg,8,2\n1.jpg,9,0",
        ",image_id,label\n0,2,7\n1,2,8\n2,1,9",
        ",id,label\n0,2,7\n1,2,8\n2,1,9",
        "id,image,label\n0,2,7\n1,2,8\n2,1,9",
        "image,mask,label\n2.jpg,0.jpg,7\n2.jpg,1.jpg,8\n1.jpg,2.jpg,9",
        "mask,image,label\n0.jpg,2.jpg,7\n1.jpg,2.jpg,8\n2.jpg,1.jpg,9",
        "url,id,label\nx/a.jpg,2,7\nx/b.jpg,2,8\nx/c.jpg,1,9",
    ],
)
def test_other_columns_that_could_name_files(text, capsys):
    Path("pics").mkdir()
    for number in range(3):
        Path(f"pics/{number}.jpg").write_bytes(png(IMAGES[number]))
    Path("list").write_text(text)
    pixels, labels = read(layer())
    np.testing.assert_array_equal(pixels, IMAGES[[2, 2, 1]])
    assert labels.tolist() == [7, 8, 9]
    assert "Warning" not in capsys.readouterr().err


def test_two_columns_that_could_be_the_files_are_announced(capsys):
    text = "a,b,label\n0,1,7\n1,2,8\n2,0,9"
    assert labels_of(text, ["0.jpg", "1.jpg", "2.jpg"]) == [7, 8, 9]
    assert "columns 1 and 2 could both name the files" in capsys.readouterr().err


@pytest.mark.parametrize("header", ["file,class_id,category", "file,age,uid"])
def test_a_number_beside_the_file_is_announced_as_its_label(header, capsys):
    last = ["bird", "bird", "fish"] if "category" in header else ["u1", "u2", "u3"]
    rows = [f"{{}},{number},{text}" for number, text in zip((4, 5, 6), last, strict=True)]
    assert labels_of(table(header, *rows)) == [4, 5, 6]
    assert "is taken for the labels" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["7.jpg  1", " 7.jpg 1", '"7.jpg" 1', "7.jpg 1 # check 2"])
def test_one_odd_line_in_a_long_list(line):
    names = [f"{number}.jpg" for number in range(1000)]
    lines = [line if name == "7.jpg" else f"{name} 1" for name in names]
    listed = parse_label_list("\n".join(lines).encode(), "list", set(names).__contains__)
    assert listed.paths == names
    assert set(listed.labels) == {1}


def test_a_test_folder_comes_before_one_for_development():
    assert find_split(["dev", "eval", "test", "train"]) == ("train", "test")


def test_a_list_of_paths_alone_takes_its_classes_from_their_folders(capsys):
    files = ["tart/11.jpg", "stew/12.jpg", "stew/13.jpg"]
    assert labels_of("tart/11\nstew/12\nstew/13\n", files) == ["tart", "stew", "stew"]
    assert "is taken for its class" in capsys.readouterr().err
    for text in ("stew/12\nstew/13", "train/1.jpg\ntest/2.jpg"):
        write_images("pics", IMAGES[:2], ["train/1.jpg", "test/2.jpg"])
        Path("list").write_text(text)
        assert open_input(layer()).spec.lacking == ("label",)


@pytest.mark.parametrize(
    ("training", "test"),
    [
        ("Train", "Test"),
        ("TRAINING", "validation"),
        ("seg_train", "seg_test"),
        ("train2017", "val2017"),
        ("training_set", "test_set"),
    ],
)
def test_split_folders_are_not_classes(training, test, capsys):
    write_folders(f"photos/{training}")
    write_folders(f"photos/{test}", range(7))
    write_project(records=0, test_iter=1, test_interval=8)
    make_solver(imageRoot="photos", modelPath="m").solve()
    assert Path("m.classes.txt").read_text().split() == ["cat", "dog", "emu"]
    shown = " ".join(capsys.readouterr().err.split())
    assert f"Training data: photos/{training} records: 29 columns: image files, labels" in shown
    assert "classes: 3 (cat, dog, emu)" in shown
    assert f"Validation data: photos/{test} records: 7" in shown
    write_project(layer().replace('"list"', '"photos"'))
    assert "photos has no labels" in refusal(make_solver)
    assert f"has the folders {training} and {test}" in capsys.readouterr().err


def test_classes_may_have_such_words_in_their_names(capsys):
    write_images("photos", IMAGES[:3], ["bullet_train/a.png", "test_tube/a.png", "train/a.png"])
    assert len(open_input(data_layer(), imageRoot="photos").dataset.classes) == 3
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("folders", "said"),
    [
        (["2023", "2024"], "not the folders inside those (cat, dog, emu)"),
        (["all"], 'have the class "all"'),
    ],
)
def test_classes_that_lie_deeper_are_announced(folders, said, capsys):
    for folder in folders:
        write_folders(f"photos/{folder}")
    open_input(data_layer(), imageRoot="photos")
    assert said in capsys.readouterr().err


def test_a_job_prints_what_it_understood(capsys):
    labels_of(table("image,x,label", "{},5,2", "{},7,0", "{},2,2"))
    write_project(layer())
    make_solver()
    shown = " ".join(capsys.readouterr().err.split())
    assert 'list records: 3 columns: files in "image", labels in "label" classes: 2 (0, 2)' in shown
    write_project()
    make_solver()
    shown = " ".join(capsys.readouterr().err.split())
    assert "Training data: db records: 29" in shown
    assert "classes: 3 in the net" in shown
