"""Calls a launched function: `python -m sparkdl.launcher.function_runner FOLDER`.

The user's modules are imported from FOLDER.
"""

import os
import pickle
import sys

import cloudpickle

from sparkdl.launcher.context import context, result_path


def main(module_folder: str) -> None:
    # The function may parse its command line, which has nothing of its own.
    del sys.argv[1:]
    sys.path.insert(0, os.path.abspath(module_folder))
    path = result_path(context()._folder)
    with open(context()._function_path, "rb") as file:
        function, arguments = pickle.load(file)
    result = function(*arguments)
    with open(path, "wb") as file:
        try:
            cloudpickle.dump(result, file)
        except (pickle.PicklingError, TypeError) as error:
            sys.exit(f"The function's return value cannot be pickled: {error}. Return plain data.")


if __name__ == "__main__":
    main(sys.argv[1])
