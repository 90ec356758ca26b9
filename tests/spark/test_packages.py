"""In local mode there is no survey, so these are the checks that each Spark task makes."""

import socket

import pytest
from pyspark.errors import PythonException

from tests.spark import lacking
from tests.support import refusal


def test_a_slot_names_all_that_it_lacks_and_is_not_tried_again(spark, capsys):
    assert f"on {socket.gethostname()} {lacking.LACKS}" in refusal(lacking.fit, spark)
    assert "Restarting" not in capsys.readouterr().err


def test_a_task_of_transform_names_all_that_it_lacks(spark):
    with pytest.raises(PythonException, match=lacking.LACKS):
        lacking.transform(spark)
