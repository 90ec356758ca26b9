"""Runs a NetSpec script in real pycaffe, to record its answer, and in sparkdl."""

import json
from dataclasses import dataclass

import numpy as np

import sparkdl.caffe  # noqa: F401
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from tests.parity import layers, recordings


@dataclass(frozen=True)
class Script:
    """Python code that leaves a NetParameter in its variable `net`."""

    code: str
    #: Whether it needs fields that Caffe 1.0 lacks. pycaffe then runs on sparkdl's caffe.proto.
    needs_fork: bool = False
    #: For a script with a mistake, words of sparkdl's error.
    error: str | None = None

    def run(self):
        variables = {}
        exec(compile(self.code, "script.py", "exec"), variables)
        return variables["net"]


def record(caffe, scripts):
    """Returns pycaffe's answer to each script, in the form that `recordings.save` takes."""
    answers = {}
    with layers.Oracle(caffe) as oracle:
        for name, script in scripts.items():
            schema = pb.DESCRIPTOR.serialized_pb.hex() if script.needs_fork else None
            request = {"script": script.code, "schema": schema}
            print(json.dumps(request), file=oracle.stdin, flush=True)
            answer = json.loads(oracle.stdout.readline())
            key = "raises" if script.error else "prototxt"
            if key not in answer:
                raise layers.Refused(f"pycaffe's answer to {name} has no {key!r}: {answer}")
            answers[name] = {key: np.frombuffer(answer[key].encode(), np.uint8)}
    return answers


def recorded(name, key):
    """Returns pycaffe's "prototxt" for a script, or the name of the type that it "raises"."""
    return recordings.load("netspecs", name)[key].tobytes().decode()
