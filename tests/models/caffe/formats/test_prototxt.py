import pickle

import pytest
from google.protobuf import descriptor_pool

from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.definitions import parse_net, parse_solver
from tests.support import make_net, refusal

CLEAN = '# caf\u00e9 \u201cquoted\u201d\nname: "n"\nlayer {\n  name: "a"\n  type: "ReLU"\n}\n'


def net(text):
    return parse_net(text if isinstance(text, bytes) else text.encode(), "net.prototxt")


@pytest.mark.parametrize(
    "saved",
    [
        *(
            CLEAN.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
        ),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("  ", "\t").encode(),
        CLEAN.replace("  ", "\u00a0").encode(),
    ],
)
def test_files_as_people_save_them(saved):
    assert net(saved) == net(CLEAN)
    assert net(saved).lines == {"a": [3]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            'layer {\n nmae: "a" }',
            'line 2: LayerParameter has no field "nmae". Did you mean "name"?',
        ),
        (
            "\nlayer {\n multibox_loss_param {} }",
            'line 3: LayerParameter has no field "multibox_loss_param"',
        ),
        ('\nlayer {\n name: "a"\n', "line 2: the block that opens here is never closed"),
        ("layer { }\n}", "line 2: this } closes no block"),
        ("\nname: \u201cn\u201d", "line 2: \u201c is a typographic quote"),
        ('name: "n\u201d', "line 1: \u201d is a typographic quote"),
        ('\n\nname: "n', "line 3: a quote is never closed"),
        ("layer { type: ReLU }", 'ReLU must be in quotes: "ReLU"'),
        ("layer { phase: TRIAN }", 'Did you mean "TRAIN"?'),
        ('layer { phase: "TRAIN" }', "Write it without quotes"),
        ('name: "a"\nname: "b"', 'line 2: "name" is given twice'),
        ("layer {\n data_param { batch_size: many } }", "line 2: Couldn't parse integer: many"),
        ('layer {\n name: "a"\nlayer { }', "line 3: a } is missing, perhaps before this line"),
        ('\nlayer { name "a" }', 'line 2: Expected ":" at column 14, before: "a" }'),
        (
            'name: "a" "b"; layer: [{ top: ["x", "y"] phase: 1 }, < loss_weight: -1e-3 >],\n'
            'layer { tpye: "ReLU" }',
            'line 2: LayerParameter has no field "tpye"',
        ),
        # The first mistake is reported, though the schema shows only the second.
        ('input_dim: x\nnmae: "a"', "line 1: Couldn't parse integer: x"),
        ("base_lr: 1", "This looks like a solver"),
        ("", "is empty"),
        ("<!DOCTYPE html><html>", "is an HTML page"),
        (b"\n\x05LeNet\xa2\x06\x00\x01", "is a binary file"),
        ("layer {" * 99, "nest more than 32 deep"),
        ("layer {} layers {}", 'both "layer" and old-style "layers"'),
        ('input: "a" input_dim: 1', "four input_dim"),
    ],
)
def test_malformed_file(text, message):
    assert refusal(net, text).startswith("net.prototxt")
    assert message in refusal(net, text)


def test_a_net_given_as_the_solver():
    assert "This looks like a net" in refusal(parse_solver, b"layer {}", "s")


def test_layers_of_an_inline_net_know_their_lines():
    solver = parse_solver(b'base_lr: 1\nnet_param {\n\nlayer { name: "a" }}', "s")
    (layer,) = solver.inline_net("net_param").layers(pb.NetState())
    assert layer.place == 's, line 4, layer "a"'


def test_old_formats_read_as_the_current_one():
    current = """
    layer { name: "input" type: "Input" top: "x" input_param { shape { dim: [1, 2, 5, 5] } } }
    layer { name: "c" type: "Convolution" bottom: "x" top: "c"
      param { lr_mult: 1 decay_mult: 0 } param { lr_mult: 2 }
      convolution_param { num_output: 3 pad: 1 kernel_size: 2 } }"""
    head = 'input: "x" input_dim: 1 input_dim: 2 input_dim: 5 input_dim: 5\n'
    rates = "blobs_lr: 1 blobs_lr: 2 weight_decay: 0"
    v1 = f"""layers {{ name: "c" type: CONVOLUTION bottom: "x" top: "c" {rates}
      convolution_param {{ num_output: 3 pad: 1 kernel_size: 2 }} }}"""
    v0 = f"""layers {{ layer {{ name: "p" type: "padding" pad: 1 }} bottom: "x" top: "p" }}
    layers {{ layer {{ name: "c" type: "conv" num_output: 3 kernelsize: 2 {rates} }}
      bottom: "p" top: "c" }}"""
    assert net(head + v1).proto == net(head + v0).proto == net(current).proto
    assert make_net(head + v0).params["c"][0].shape == (3, 2, 2, 2)


def test_old_data_options_move_to_the_transform():
    (layer,) = net("layers { type: DATA data_param { scale: 0.5 crop_size: 3 } }").proto.layer
    assert (layer.type, layer.transform_param.scale, layer.transform_param.crop_size) == (
        "Data",
        0.5,
        3,
    )


@pytest.mark.parametrize(
    ("spelled", "plain"),
    [
        ("power_param { scale: - 2 }", "power_param { scale: -2 }"),
        ("power_param { scale: - # why\n inf }", "power_param { scale: -inf }"),
        ("power_param { scale: 1e-05 shift: 0.01 }", "power_param { scale: 0.00001 shift: 1e-2 }"),
        ("propagate_down: [00, 0x1]", "propagate_down: [false, true]"),
        ("phase: 01", "phase: TEST"),
        ("# a bell: \x07\n", ""),
        ('name: "a\x01 - 00 #"', r'name: "a\001\040\055\040\060\060\040\043"'),
        (r'name: "caf\351"', 'name: "caf\u00e9"'),
        (r'name: "caf\303\251"', 'name: "caf\u00e9"'),
        (r'name: "\ud83d\ude00"', 'name: "\U0001f600"'),
        (r'name: "\\351"', r'name: "\134" "351"'),
    ],
)
def test_spellings_that_caffe_takes(spelled, plain):
    assert net(f"layer {{ {spelled} }}").proto == net(f"layer {{ {plain} }}").proto


def test_a_sign_on_a_line_of_its_own_does_not_move_later_errors():
    assert "line 3: " in refusal(net, "layer { loss_weight: -\n1\nnmae: 1 }")


@pytest.mark.parametrize(
    ("fields", "shape"),
    [
        ("input_dim: [1, 1, 1, 2, 7]", [1, 1, 1, 2]),
        ("input_dim: [1, 1, 1, 2, 1, 1, 1, 3]", [1, 1, 1, 2]),
        ("input_shape { dim: 2 } input_shape { dim: 3 }", [2]),
        ("input_dim: [1, 1, 1, 3] input_shape { dim: 2 }", [2]),
    ],
)
def test_an_old_input_takes_the_first_shape(fields, shape, capsys):
    (layer,) = net(f'input: "x" {fields}').proto.layer
    assert [list(each.dim) for each in layer.input_param.shape] == [shape]
    assert "The extra ones have no effect" in capsys.readouterr().err


@pytest.mark.parametrize(
    "fields", ['input: "x"', 'input: "unread"', "input_dim: [1, 1, 1, 3]", "input_shape { dim: 3 }"]
)
def test_half_an_old_input_is_passed_over(fields, capsys):
    layers = 'layer { type: "Input" top: "x" } layer { type: "ReLU" bottom: "x" top: "y" }'
    assert net(fields + layers).proto == net(layers).proto
    assert "no effect" in capsys.readouterr().err


def test_an_old_input_that_a_layer_needs_may_get_its_shape_later():
    text = 'input: "x" layer { type: "ReLU" bottom: "x" top: "y" }'
    assert make_net(text, inputShapes={"x": [2]}).input_shapes == {"x": (2,)}


def test_a_v0_option_of_another_type_is_pointed_out(capsys):
    text = """input: "x" input_dim: [1, 1, 2, 2]
    layers { bottom: "x" top: "y"
      layer { name: "p" type: "pool" kernelsize: 2 pool: AVE num_output: 2 } }"""
    assert make_net(text)({"x": [[[[1, 2], [3, 4]]]]})["y"].item() == 2.5
    assert 'a "pool" layer does not read num_output' in capsys.readouterr().err


def test_messages_pickle_and_leave_the_default_pool_alone():
    top = pb.CoSDataParameter.TopBlob(name="a")
    assert pickle.loads(pickle.dumps(top)) == top
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindFileByName("caffe.proto")
