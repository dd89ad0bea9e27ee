"""Runs at the start of every Python of a recorded job, and loads unstall only when that Python imports torch.

The job may start any Python, so this file keeps to syntax that any Python 3 accepts.
"""

import os
import sys
from importlib import import_module, machinery, util

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_FOLDER))


class _TorchWatcher:
    def find_spec(self, name: str, path: object = None, target: object = None) -> "machinery.ModuleSpec | None":
        if name != "torch":
            return None
        # A new list, since the import system is walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        _load_package()
        recorder = import_module("unstall.capture.install").install_from_environment()
        return recorder.imports.find_spec(name, path, target) if recorder else None


def _load_package() -> None:
    """By location: the job's environment need not have unstall, and must not see the rest of unstall's."""
    if "unstall" not in sys.modules:
        spec = machinery.PathFinder.find_spec("unstall", [os.path.dirname(_PACKAGE)])
        sys.modules["unstall"] = package = util.module_from_spec(spec)  # type: ignore[arg-type]
        spec.loader.exec_module(package)  # type: ignore[union-attr]


def _halt(_number: int, _frame: object) -> None:
    """`--steps` or `--for` has stopped the trainers, and this Python must not go on to what comes after them."""
    try:
        _load_package()
        import_module("unstall.capture.stopping.halt").halt_driver()
    finally:
        os._exit(0)


def _run_the_sitecustomize_that_this_one_hides() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    spec = machinery.PathFinder.find_spec("sitecustomize", sys.path)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = hidden = util.module_from_spec(spec)
        spec.loader.exec_module(hidden)


if __name__ == "sitecustomize":
    if sys.version_info >= (3, 10) and os.environ.get("UNSTALL_RUN"):
        sys.meta_path.insert(0, _TorchWatcher())
        if os.environ.get("UNSTALL_STOP_SIGNAL", "").isdecimal():
            import_module("signal").signal(int(os.environ["UNSTALL_STOP_SIGNAL"]), _halt)
    _run_the_sitecustomize_that_this_one_hides()
