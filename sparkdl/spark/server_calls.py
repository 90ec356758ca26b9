"""Runs a function on the host of a Spark Connect server, without a task slot.

Connect gives a client nothing from a task until that has ended, and training may hold every slot.
But the server runs the `analyze` method of a Python table function on its own host, whenever it is
asked for the function's schema. The result travels back in that schema's metadata.
"""

import json
import pickle
from collections.abc import Callable
from typing import Any

from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkdl.spark.failures import explained


class _Call:
    @staticmethod
    def analyze(call: Any) -> Any:
        # Spark 3.5 has no such class.
        from pyspark.sql.udtf import AnalyzeResult

        function, arguments = pickle.loads(call.value)
        result = {"json": json.dumps(function(*arguments))}
        return AnalyzeResult(T.StructType().add("result", T.StringType(), metadata=result))

    def eval(self, call: bytes) -> None:
        raise AssertionError("only the schema is ever asked for")


def call_on_server(session: SparkSession, function: Callable[..., Any], *arguments: object) -> Any:
    """The function returns JSON values. It must bear being run twice, as Connect may retry."""
    from pyspark.sql.connect.dataframe import DataFrame
    from pyspark.sql.connect.udtf import UserDefinedTableFunction

    call = F.lit(pickle.dumps((function, arguments)))
    # Calling a table function would take the active session, which need not be this one.
    table_function: Any = UserDefinedTableFunction(_Call, returnType=None)
    plan = table_function._build_common_inline_user_defined_table_function(call)
    server: Any = session
    with explained("run Python on the Connect server"):
        return json.loads(DataFrame(plan, server).schema[0].metadata["json"])
