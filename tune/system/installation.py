"""Which TVM fusetune needs, and where its files are, found without importing it."""

from importlib.metadata import requires
from importlib.util import find_spec
from pathlib import Path

from fusetune.core.errors import FusetuneError


def package_folder(name: str) -> Path:
    """Return the folder of `tvm` or `tvm_ffi`."""
    spec = find_spec(name)
    if spec is None or spec.origin is None:
        raise FusetuneError(f"{name} is not installed; `fusetune doctor` says what to install")
    return Path(spec.origin).parent


def pinned_tvm() -> dict[str, str]:
    """Return the version of each of TVM's distributions that this release was made for."""
    pins = (each.partition("==") for each in requires("fusetune") or ())
    return {name: version for name, _, version in pins if name.startswith("apache-tvm")}
