"""From CUDA C to a fat binary, by NVIDIA's compiler libraries from pip. No toolkit is needed."""

from __future__ import annotations

import marshal
import re
from dataclasses import dataclass
from functools import lru_cache

from fusetune.backends.cuda.toolchain import toolchain
from fusetune.core.device import WGMMA_MACRO
from fusetune.core.errors import FusetuneError
from fusetune.system.cache import cached_code
from fusetune.system.driver import spelled

# TVM's preamble takes these types from libcu++, whose headers cost NVRTC seconds.
_STANDARD_LIBRARY = re.compile(r"#ifdef __CUDACC_RTC__\n.*?\n#endif\n", re.DOTALL)
_INTEGERS = "".join(
    f"typedef signed {name} int{bits}_t;\ntypedef unsigned {name} uint{bits}_t;\n"
    for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long"))
)


@dataclass(frozen=True)
class Compiled:
    """Some kernels, and the most that ptxas reports for any of them."""

    source: str
    ptx: str
    fatbin: bytes
    spill_bytes: int
    stack_bytes: int
    cubin: bytes
    is_serialized: bool
    """Whether ptxas waits after each wgmma, since it could not prove that the code leaves it be."""

    @property
    def image(self) -> bytes:
        """The driver reads only the fat binary. The source after it is for whoever debugs."""
        return self.fatbin + self.source.encode() + b"\0"


def check_nvrtc(isa: str) -> None:
    """Fail unless NVRTC is installed and knows the architecture."""
    if isa not in (known := toolchain().architectures()):
        raise FusetuneError(
            f"NVRTC {spelled(toolchain().release)} compiles for {', '.join(known)}, but not for "
            f"{isa}; pip install --upgrade nvidia-cuda-nvrtc, or nvidia-cuda-nvrtc-cu12 for CUDA 12"
        )


@lru_cache(maxsize=512)
def compile_cuda(generated: str, isa: str, /) -> Compiled:
    """Compile TVM's source, with no fast-math, to a cubin for `isa` and PTX for newer GPUs.

    A source that can use wgmma is compiled twice: with it for the cubin, and without for the PTX.
    """
    source, number = _STANDARD_LIBRARY.sub(_INTEGERS, generated, count=1), isa.removeprefix("sm_")
    if WGMMA_MACRO in source:
        log, cubin = _run_nvrtc(source, f"sm_{number}a", "CUBIN")
        _, ptx = _run_nvrtc(source, f"compute_{number}", "PTX")
    else:
        log, cubin, ptx = _run_nvrtc(source, isa, "CUBIN", "PTX")

    def most(pattern: bytes) -> int:
        return max(map(int, re.findall(pattern, log)))

    return Compiled(
        source=source,
        ptx=ptx.rstrip(b"\0").decode(),
        fatbin=toolchain().fatbin(cubin, number + "a" * (WGMMA_MACRO in source), ptx, number),
        spill_bytes=most(rb"(\d+) bytes spill stores"),
        stack_bytes=most(rb"(\d+) bytes stack frame"),
        cubin=cubin,
        is_serialized=b"serialized" in log,
    )


def _run_nvrtc(*arguments: str) -> list[bytes]:
    """Like `Toolchain.compile`, with the results kept on disk."""
    tools = toolchain()
    key = tools.release, tuple(tools.options)
    stored = cached_code(lambda: marshal.dumps(tools.compile(*arguments)), key, arguments)
    return list(marshal.loads(stored))
