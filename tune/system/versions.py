"""The versions that records and modules note down."""

from functools import cache
from importlib.metadata import version


@cache
def versions() -> dict[str, str]:
    return {"fusetune": version("fusetune"), "tvm": version("apache-tvm")}
