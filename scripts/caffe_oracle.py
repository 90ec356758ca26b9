"""Asks real Caffe what nets compute. It runs under Caffe's own Python, which is 3.6.

Each line of the input is a request, as JSON, and each line of the output is its answer: a dict of
arrays, or {"error": ...} if Caffe refused. tests/parity/layers.py has the other side.

A request with a "script" asks what a NetSpec script builds. tests/parity/netspecs.py sends those.
"""

import json
import os
import sys
import tempfile
import traceback
import types

os.environ.update(GLOG_minloglevel="2", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import caffe
import numpy as np
from google.protobuf import descriptor_pool, message_factory


def use_schema(descriptor):
    """Has pycaffe's NetSpec use another caffe.proto, as it does in a fork that was built on it."""
    pool = descriptor_pool.DescriptorPool()
    factory = message_factory.MessageFactory(pool)
    messages = pool.AddSerializedFile(descriptor).message_types_by_name
    classes = {name: factory.GetPrototype(message) for name, message in messages.items()}
    caffe.net_spec.caffe_pb2 = types.SimpleNamespace(**classes)
    caffe.net_spec._param_names = caffe.net_spec.param_name_dict()


def answer_script(request):
    """Returns the text of the script's variable `net`, or the type of the error that it raises."""
    if request["schema"]:
        use_schema(bytes.fromhex(request["schema"]))
    # pycaffe's walk is recursive, and one script is too deep for the default limit.
    sys.setrecursionlimit(10000)
    variables = {}
    try:
        exec(request["script"], variables)
    except Exception as error:
        return {"raises": type(error).__name__, "message": str(error)}
    return {"prototxt": str(variables["net"])}


def answer(request):
    if "script" in request:
        return answer_script(request)
    with open("net.prototxt", "w") as file:
        file.write(request["prototxt"])
    net = caffe.Net("net.prototxt", getattr(caffe, request["phase"]))
    random, found = np.random.RandomState(0), {}

    def note(kind, named, part):
        for name, blob in named:
            found[kind + ":" + name] = getattr(blob, part).copy()

    params = [
        (f"{index}:{layer}", blob)
        for layer, blobs in net.params.items()
        for index, blob in enumerate(blobs)
    ]
    inputs = [(name, net.blobs[name]) for name in request["inputs"]]
    if request["weights"]:
        for _, blob in params:
            blob.data[...] = random.uniform(*request["weights"], size=blob.data.shape)
    note("param", params, "data")
    for _ in range(request["passes"]):
        for name, blob in inputs:
            blob.data[...] = np.reshape(request["inputs"][name], blob.data.shape)
        net.forward()
    # Some layers' backward passes overwrite their tops, so the tops are read first.
    outputs = [(name, net.blobs[name]) for name in net.outputs]
    note("out", outputs, "data")
    note("after", params, "data")
    if request["backward"]:
        for _, blob in outputs:
            blob.diff[...] = random.uniform(-1, 1, size=blob.data.shape)
        note("dout", outputs, "diff")
        net.backward()
        note("din", inputs, "diff")
        note("dparam", params, "diff")
    return {key: [list(array.shape), array.ravel().tolist()] for key, array in found.items()}


def answer_in_a_child(request):
    """Caffe aborts the process on a net that it does not like."""
    with tempfile.TemporaryDirectory() as folder:
        child = os.fork()
        if not child:
            try:
                os.chdir(folder)
                sys.path.append(folder)
                os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 2)
                for name, content in request.get("files", {}).items():
                    with open(name, "wb") as file:
                        file.write(bytes.fromhex(content))
                text = json.dumps(answer(request))
                with open("answer", "w") as file:
                    file.write(text)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        answered = os.path.exists(os.path.join(folder, "answer"))
        with open(os.path.join(folder, "answer" if answered else "log")) as file:
            return file.read() if answered else json.dumps({"error": file.read()[:400]})


if __name__ == "__main__":
    for line in sys.stdin:
        print(answer_in_a_child(json.loads(line)), flush=True)
