"""The NetSpec scripts that are compared with real pycaffe. They must run under Python 3.6 too."""

from tests.parity.netspecs import Script
from tests.support import FIXTURES

_PRELUDE = (
    "import caffe, pathlib, numpy as np; from caffe import layers as L, params as P; "
    "from caffe.proto import caffe_pb2; from caffe.coord_map import crop; "
    "n = caffe.NetSpec(); n.x = x = L.Input()\n"
)
_FORKS = ("caffe_on_spark", "fork_layers", "ssd")


def _snippet(code, error=None):
    """`code` is line 2 of a script, and adds to the NetSpec `n`, which has the top `x`."""
    return Script(f"{_PRELUDE}{code}\nnet = n.to_proto()", error=error)


_NETS = {
    path.stem: Script(path.read_text(), needs_fork=path.stem in _FORKS)
    for path in sorted((FIXTURES / "netspecs").glob("*.py"))
}

_FEATURES = {
    "two names for a top": "n.a = L.ReLU(x); n.b = L.TanH(x); n.c = n.a",
    "a name that is used again": "n.a = L.ReLU(x); n.b = L.TanH(x); n.a = L.Exp(n.a)",
    "only the second top is named": "n.b = L.Slice(x, ntop=3)[1]",
    "named after its reader": "a = L.ReLU(x); n.b = L.TanH(a); n.a = a",
    "no top": "n.quiet = L.Silence(x, ntop=0)",
    "two in place": "n.y = L.Concat(*L.Foo(x, L.Exp(x), ntop=2, in_place=True), L.Foo(x))",
    "in place on a given top": "n.y = L.ReLU(L.Input(in_place=True, top='given'))",
    "name, top and bottom": "n.y = L.ReLU(x, name='a', top='b', bottom=['c', 'd'])",
    "another type": "n.y = L.ReLU(x, type='Leaky', negative_slope=0.1)",
    "tops named as methods": "n.update = L.ReLU(x); n.keys = L.Exp(n.update); n.y = L.Log(n.keys)",
    "the dict of tops": "n.tops['y'] = L.ReLU(n.tops['x']); del n.tops['x']",
    "keywords changed later": "f = {}; n.y = L.Scale(x, filler=f); f['value'] = 2",
    "params changed later": "n.y = L.Softmax(x); n.y.fn.params['axis'] = n.y.n + n.y.fn.ntop",
    "written twice": "n.y = L.ReLU(L.ReLU(x)); n.to_proto(); n.y.to_proto()",
    "one value for a list": "n.y = L.Convolution(x, pad=1, param={'lr_mult': 2}, loss_weight=1)",
    "keyword and block": "n.y = L.Convolution(x, pad=1, convolution_param={'pad': 2, 'group': 3})",
    "empty dicts": "n.y = L.Scale(x, filler={}, loss_param={}, param=[{}, {'name': 'b'}])",
    "messages": "n.y = L.Bias(x, param=[caffe_pb2.ParamSpec(name='a')])",
    "blobs": "n.y = L.Bias(x, blobs=caffe.io.array_to_blobproto(np.ones((1, 2))))",
    "rules": "n.y = L.ReLU(x, exclude=[{'stage': ['a', 'b']}, {'min_level': -1}], phase=1)",
    "the enum Phase": "n.y = L.ReLU(x, include={'phase': caffe_pb2.Phase.Value('TEST')})",
    "a nested enum": "n.y = L.Pooling(x, pool=P.Pooling.PoolMethod.Value('AVE'))",
    "irregular blocks": "n.y = L.ArgMax(L.HDF5Data(source='a'), top_k=2)",
    "a Python layer": "n.y = L.Python(x, module='m', layer='L', param_str=str({'a': '\"\\n'}))",
    "data options": "n.y = L.Data(scale=0.5, mirror=True, transform_param={'scale': 2})",
    "numpy integers": "n.y = L.Convolution(x, group=np.uint8(2), pad=list(np.arange(2)))",
    "numpy floats": "n.y = L.Power(x, power=np.float32(0.1), scale=np.float64(1 / 3), shift=2)",
    "numpy arrays of one": "n.y = L.LRN(x, local_size=np.array(3), alpha=np.array([0.5]))",
    "numpy ntop": "n.a, n.b = L.Slice(x, ntop=np.int64(2))",
    "booleans": "n.y = L.Foo(x, propagate_down=[0, 2, 1.0, np.bool_(False)], loss_weight=True)",
    "extreme floats": "n.y = L.Power(x, power=1e50, scale=1e-30, shift=-123456789.0)",
    "bytes": "n.y = L.Data(source=b'db')",
    "param_name_dict": (
        "for kind in sorted(set(caffe.net_spec.param_name_dict()) & {'Loss', 'MVN', 'TanH'}):\n"
        "    n[caffe.net_spec.param_name_dict()[kind]] = getattr(L, kind)(x)"
    ),
    "a crop after a crop": (
        "n.a = crop(L.Pooling(x, kernel_size=1, pad=3), x); "
        "n.b = crop(L.Pooling(n.a, kernel_size=1, pad=2), x)"
    ),
    "a crop of three axes": (
        "n.y = crop(L.Convolution(x, kernel_size=[3, 5, 1], pad=[4, 2, 1], axis=2), "
        "L.Im2col(x, convolution_param={'kernel_size': 1, 'axis': 2}))"
    ),
}

#: Each has the code, and words of the error.
_MISTAKES = {
    "unknown keyword": (
        "n.y = L.Convolution(x, kernal_size=3)",
        'layer "y" (L.Convolution at script.py, line 2): there is no keyword "kernal_size". '
        'Did you mean "kernel_size"?',
    ),
    "unknown keyword, unnamed": ("n.y = L.Exp(L.ReLU(x, zzz=3))", 'layer "ReLU1"'),
    "unknown keyword, by name": ("n.y = L.ReLU(x, zzz=3, name='mine')", 'layer "mine"'),
    "far keyword": ("n.y = L.ReLU(x, zzz=3)", "Its own are: negative_slope, engine."),
    "inplace": ("n.y = L.ReLU(x, inplace=True)", 'Did you mean "in_place"?'),
    "unknown block": ("n.y = L.ReLU(x, rely_param={})", 'Did you mean "relu_param"?'),
    "borrowed block": ("n.y = L.LSTM(x, num_output=3)", "recurrent_param=dict(num_output=...)"),
    "loss option": ("n.y = L.SoftmaxWithLoss(x, ignore_label=3)", "loss_param=dict(ignore_label"),
    "transform option": ("n.y = L.Data(mean_value=3)", "transform_param=dict(mean_value=...)"),
    "mistyped type": ("n.y = L.Convolutoin(x, pad=3)", 'Did you mean "Convolution"?'),
    "option of a custom type": ("n.y = L.Qq(x, zzz=3)", "python_param=dict(...)"),
    "unknown inner field": (
        "n.y = L.Bias(x, param=[{}, {'lr_mul': 1}])",
        'param[1].lr_mul is not a field of ParamSpec. Did you mean "lr_mult"?',
    ),
    "float for integer": ("n.y = L.Tile(x, tiles=6 / 2)", "not 3.0 (float). Divide with //"),
    "numpy float for integer": ("n.y = L.Tile(x, tiles=np.float32(3))", "takes a whole number"),
    "string for number": ("n.y = L.Power(x, power='2')", "without quotes"),
    "string for boolean": ("n.y = L.Scale(x, bias_term='false')", "takes True or False"),
    "path for string": ("n.y = L.Data(source=pathlib.Path('db'))", "Wrap it in str()"),
    "top for string": ("n.y = L.ReLU(bottom=x)", "Pass tops before the keywords"),
    "bad bytes": ("n.y = L.Data(source=b'\\xff')", "UTF-8"),
    "None": ("n.y = L.Tile(x, tiles=None)", "leave it out"),
    "negative size": ("n.y = L.Pooling(x, pad=-1)", "pad cannot be -1. Give a number within 0"),
    "negative item": ("n.y = L.Convolution(x, pad=[1, -1])", "pad[1] cannot be -1"),
    "tuple": ("n.y = L.Input(shape={'dim': (1, 2)})", "shape.dim takes a list"),
    "array": ("n.y = L.Convolution(x, pad=np.array([1, 2]))", "Wrap it in list()"),
    "list for one value": ("n.y = L.Pooling(x, pad=[1, 2])", "pad holds one value"),
    "string for message": ("n.y = L.Scale(x, filler='xavier')", "as in dict(type=...)"),
    "numbers for messages": ("n.y = L.Input(shape=[1, 2])", "as in dict(dim=...)"),
    "string for constant": ("n.y = L.Pooling(x, pool='MAX')", "P.Pooling.MAX, P.Pooling.AVE"),
    "string for phase": ("n.y = L.ReLU(x, include={'phase': 'TEST'})", "caffe.TRAIN, caffe.TEST"),
    "number for no constant": ("n.y = L.Pooling(x, pool=7)", "not 7 (int)"),
    "unknown constant": ("P.Pooling.AVG", 'P.Pooling has no constant AVG. Did you mean "AVE"?'),
    "unknown message": ("P.Poling.MAX", 'Did you mean "Pooling"?'),
    "string for bottom": ("L.ReLU('data')", 'write bottom="data"'),
    "list for bottom": ("L.Concat([x, x])", "L.Concat at script.py, line 2: bottom 1 is"),
    "number for bottom": ("L.Convolution(x, 3)", "bottom 2 is 3 (int), not a top"),
    "layer for bottom": ("L.ReLU(L.Silence(x, ntop=0))", "That layer has ntop=0"),
    "float for ntop": ("L.Slice(x, ntop=2.0)", "ntop takes a whole number"),
    "in place with no bottom": ("n.y = L.ReLU(L.Input(in_place=True))", "Remove in_place"),
    "unknown top": ("n.conv1 = x; n.conv2", 'no top "conv2". Did you mean "conv1"?'),
    "unknown item": ("n['zzz']", "The choices are: x."),
    "two tops for one name": ("n.y = L.Slice(x, ntop=2)", "Give each top separately"),
    "the net's name": ("n.name = 'LeNet'", "set on the result of to_proto()"),
    "number for name": ("n[1] = L.ReLU(x)", "not a string"),
    "list for to_proto": ("caffe.to_proto([x])", "argument 1 of to_proto"),
    "crop of another scale": ("crop(L.Pooling(x, kernel_size=1, stride=2), x)", "[2.0] times"),
    "crop of too little": ("crop(L.Pooling(x, kernel_size=3), x)", "negative, [-1.0]"),
    "crop between pixels": ("crop(L.Pooling(x, kernel_size=2, pad=1), x)", "[0.5], which is"),
    "crop of a stranger": ("crop(L.InnerProduct(x), x)", "do not come from one blob"),
    "crop of two axes": (
        "crop(L.Convolution(L.Convolution(x, kernel_size=1), kernel_size=1, axis=2), x)",
        "Give them the same axis",
    ),
}

NETSPEC_CASES = {
    **_NETS,
    **{name: _snippet(code) for name, code in _FEATURES.items()},
    **{name: _snippet(code, error) for name, (code, error) in _MISTAKES.items()},
}
