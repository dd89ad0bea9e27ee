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
        try:
            _load_package()
            recorder = import_module("unstall.capture.install").install_from_environment()
            return recorder.imports.find_spec(name, path, target) if recorder else None
        except Exception as error:  # noqa: BLE001 (the guard may be what failed to load)
            _say_not_recorded(error)
            return None


def _load_package() -> None:
    """By location: the job's environment need not have unstall, and must not see the rest of unstall's."""
    if "unstall" in sys.modules:
        return
    spec = machinery.PathFinder.find_spec("unstall", [os.path.dirname(_PACKAGE)])
    if spec is None or spec.loader is None:
        raise ImportError("unstall is no longer in " + _PACKAGE)
    sys.modules["unstall"] = package = util.module_from_spec(spec)
    try:
        spec.loader.exec_module(package)
    except BaseException:
        del sys.modules["unstall"]  # or the job's own `import unstall` would get half of it
        raise


def _say_not_recorded(error: Exception) -> None:
    message = "unstall: this process is not recorded; it goes on (" + type(error).__name__ + ": " + str(error) + ")\n"
    try:  # noqa: SIM105 (contextlib would slow the start of every Python)
        os.write(2, message.encode(errors="backslashreplace"))
    except OSError:
        pass


def _is_our_folder(entry: str) -> bool:
    try:
        return os.path.abspath(entry) == _FOLDER
    except OSError:  # a relative entry, and the working folder is gone
        return False


def _halt(_number: int, frame: object) -> None:
    """`--steps` or `--for` has stopped the ranks, and this Python must not go on to what comes after them."""
    try:
        _load_package()
        import_module("unstall.capture.stopping.halt").halt_driver(frame)
    except Exception:  # noqa: BLE001
        os._exit(0)


def _run_the_sitecustomize_that_this_one_hides() -> None:
    """By an ordinary import, so that it is found, and its errors are reported, as they would be without us."""
    sys.path[:] = [entry for entry in sys.path if not _is_our_folder(entry)]
    ours = sys.modules.pop("sitecustomize")
    try:
        import_module("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)  # the import that is running this file expects an entry


if __name__ == "sitecustomize":
    if sys.version_info >= (3, 10) and os.environ.get("UNSTALL_RUN"):
        sys.meta_path.insert(0, _TorchWatcher())
        if os.environ.get("UNSTALL_STOP_SIGNAL", "").isdecimal():
            import_module("signal").signal(int(os.environ["UNSTALL_STOP_SIGNAL"]), _halt)
    _run_the_sitecustomize_that_this_one_hides()
