"""Connects to Ray, or starts a local one that contacts nobody."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.util
import os
import secrets
import shutil
import socket
import sys
import tempfile
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from unstall.errors import UnstallError
from unstall.variables import with_variables

_NO_CONTACT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, it binds to loopback on Linux too, and skips a route lookup towards a public address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_NO_CONTACT_UNLESS_SET = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
_KNOCK_S = 10
_REAL_HOME = "UNSTALL_REAL_HOME"
_TOKEN = ".ray/auth_token"


def import_ray() -> Any:
    try:
        import ray
        import ray.data
    except ImportError as error:
        raise UnstallError(f"Ray Data is not installed ({error}): pip install 'unstall[ray]'") from error
    return ray


def connect() -> Callable[[], None]:
    """Uses the Ray that this process is in, else the one at RAY_ADDRESS, else a new one. Returns how to undo it."""
    ray = import_ray()
    if ray.is_initialized():
        return lambda: None
    address = os.environ.get("RAY_ADDRESS")
    if not address or address == "local":
        return _start_local(ray)
    try:
        _knock(address)
        with with_variables({"RAY_USAGE_STATS_ENABLED": "0"}), _no_route_lookup(ray):
            ray.init(address=address, logging_level="ERROR")
    except (OSError, ValueError) as error:
        raise UnstallError(f"Cannot reach the Ray cluster that RAY_ADDRESS names, {address}: {error}") from error
    return ray.shutdown  # type: ignore[no-any-return]


def restore_home() -> None:
    """Gives a worker of our local Ray the user's home back, as datasets have paths under it."""
    if _REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ[_REAL_HOME]


def _knock(address: str) -> None:
    """Ray itself keeps trying a dead address for minutes."""
    place = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
    if place.hostname and place.port:
        socket.create_connection((place.hostname, place.port), _KNOCK_S).close()


def _start_local(ray: Any) -> Callable[[], None]:
    variables = {
        **_NO_CONTACT,
        **{name: os.environ.get(name, value) for name, value in _NO_CONTACT_UNLESS_SET.items()},
        _REAL_HOME: os.path.expanduser("~"),
        "HOME": _stand_in_home(),
        # Workers must find the dataset's module, and packages that are installed under the real home.
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    with with_variables(variables), _no_route_lookup(ray):
        ray.init(address="local", include_dashboard=False, logging_level="ERROR")
    return ray.shutdown  # type: ignore[no-any-return]


@functools.cache
def _stand_in_home() -> str:
    """Ray's head asks three clouds' metadata addresses where it runs, whatever the opt-out says, unless its home
    holds this file. It looks some time after starting, so the file has to outlive it.
    """
    home = Path(tempfile.mkdtemp(prefix="unstall-ray-home-"))
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    # This process may have loaded Ray's token from the real home already, and the head must agree with it.
    token = Path(os.path.expanduser("~"), _TOKEN)
    (home / _TOKEN).parent.mkdir(0o700)
    (home / _TOKEN).touch(0o600)
    (home / _TOKEN).write_text(token.read_text() if token.exists() else secrets.token_hex())
    # Unlike atexit, this also runs in a multiprocessing child, and never in a fork of this process.
    multiprocessing.util.Finalize(None, _remove_home, (home,), exitpriority=0)
    return str(home)


def _remove_home(home: Path) -> None:
    import_ray().shutdown()
    shutil.rmtree(home, ignore_errors=True)


@contextlib.contextmanager
def _no_route_lookup(ray: Any) -> Iterator[None]:
    """As the variable in `_NO_CONTACT`, which Ray has read already in this process."""
    constants = ray._private.ray_constants
    before, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        constants.ENABLE_RAY_CLUSTER = before
