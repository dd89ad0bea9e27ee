"""Runs at the start of every Python in the sandbox. Run as a script, it enters the sandbox and starts the command.

The job may start any Python, so this file keeps to syntax that any Python 3 accepts.
"""

import os
import sys
from importlib import import_module, machinery, util
from types import ModuleType

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _load(name: str) -> ModuleType:
    """Under another name, since importing `unstall` itself may start a recording."""
    if "_unstall" not in sys.modules:
        spec = machinery.ModuleSpec("_unstall", None, is_package=True)
        spec.submodule_search_locations = [os.path.dirname(os.path.dirname(_FOLDER))]
        sys.modules["_unstall"] = util.module_from_spec(spec)
    return import_module("_unstall.sandbox." + name)


def _protect() -> None:
    try:
        _load("install").install()
    except Exception as error:  # noqa: BLE001
        # Python would print the error and run the script unprotected.
        print("unstall cannot protect your files from this process:", repr(error), file=sys.stderr, flush=True)
        os._exit(1)


def _run_the_sitecustomize_that_this_one_hides() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    spec = machinery.PathFinder.find_spec("sitecustomize", sys.path)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = hidden = util.module_from_spec(spec)
        spec.loader.exec_module(hidden)


if __name__ == "__main__":
    _load("enter").enter(sys.argv[1:])
elif __name__ == "sitecustomize":
    if sys.version_info >= (3, 10) and os.environ.get("UNSTALL_SANDBOX"):
        _protect()
    _run_the_sitecustomize_that_this_one_hides()
