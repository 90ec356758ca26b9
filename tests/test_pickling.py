import sys
from types import ModuleType

from sparkdl import pickling


def test_sparks_own_classes_go_by_name_wherever_spark_is_installed(monkeypatch):
    def pickle_of_class_in(name):
        module = ModuleType(name)
        module.__file__ = f"/opt/spark/python/lib/pyspark.zip/{name.replace('.', '/')}.py"
        exec("class Files: text = 'its body'", vars(module))
        monkeypatch.setitem(sys.modules, name, module)
        monkeypatch.setitem(sys.modules, "pyspark", sys.modules.get("pyspark", module))
        return pickling.dumps(module.Files, "the class")

    assert b"its body" not in pickle_of_class_in("pyspark.made_up")
    assert b"its body" in pickle_of_class_in("users_helpers")
