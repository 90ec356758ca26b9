"""NetSpec scripts give the nets, and raise the errors, that they do in real pycaffe."""

import re

import numpy as np
import pytest
from google.protobuf import text_format

from sparkdl import SparkdlError
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from tests.parity.netspec_cases import NETSPEC_CASES
from tests.parity.netspecs import recorded

MISTAKES = [name for name, script in NETSPEC_CASES.items() if script.error]
NETS = [name for name in NETSPEC_CASES if name not in MISTAKES]


def respell_floats(text):
    """Returns the lines with one spelling for each float32, since protobuf's versions differ."""

    def respell(match):
        return f"{match[1]}: {float(np.float32(match[2]))!r}"

    messages = pb.DESCRIPTOR.message_types_by_name.values()
    fields = [field for message in messages for field in message.fields]
    names = "|".join({field.name for field in fields if field.type == field.TYPE_FLOAT})
    return re.sub(rf"^( *(?:{names})): ([-+.e\d]+)$", respell, text, flags=re.M).splitlines()


@pytest.mark.parametrize("name", NETS)
def test_a_script_gives_pycaffes_net(name):
    net = NETSPEC_CASES[name].run()
    expected = recorded(name, "prototxt")
    assert len(net.layer) > 1
    assert respell_floats(str(net)) == respell_floats(expected)
    assert net == text_format.Parse(expected, pb.NetParameter())


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_explained_in_an_error_of_pycaffes_type(name):
    script = NETSPEC_CASES[name]
    with pytest.raises(SparkdlError) as caught:
        script.run()
    assert script.error in str(caught.value)
    assert recorded(name, "raises") in [kind.__name__ for kind in type(caught.value).__mro__]
