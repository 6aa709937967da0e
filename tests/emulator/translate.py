"""Compiles the CUDA C in a module's image for the CPU: `translate.py IMAGE` writes IMAGE.so.

The driver runs this. It exits with 2 if a GPU of the emulated architecture would refuse the image,
and with 3 if the image is too new for the emulated driver.
"""

import hashlib
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

PTX, CUBIN = 1, 2
SUFFIX_FLAGS = {"a": 1 << 20, "f": 1 << 21}
FLAGS = [
    *("-std=c++17", "-O2", "-march=native", "-shared", "-fPIC", "-w", "-fno-strict-aliasing"),
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-fno-exceptions"),
    "-Wno-psabi",
]
SANITIZING = ["-O1", "-g1", "-fsanitize=address"]
COUNTING = ["-O1", "-fno-tree-sra", "-DEMULATOR_COUNTS", "-fsanitize=kernel-address"]
COUNTING += [f"--param=asan-{each}=0" for each in ("stack", "globals")]

STOOD_IN = re.compile(r"#include <(cuda_fp16|cuda_bf16|math_constants)\.h>")
CUDA_H = """
#ifndef CUDA_VERSION
#define CUDA_VERSION 13000
struct alignas(128) CUtensorMap { unsigned long long opaque[16]; };
#endif"""
KERNEL = re.compile(r"__global__\b([^;{]*)\{")
DYNAMIC_SHARED = re.compile(r"extern __shared__ (?:__align__\(\d+\) )?([^;]+) (\w+)\[\];")
STATIC_SHARED = re.compile(r"__shared__ (?:alignas\(\d+\) )?([^;]+) (\w+)\[(\d+)\];")


def read_image(image):
    """Return the fat binary's entries, as in (CUBIN, 90, "a"), and the source after it."""
    position, size = struct.unpack_from("<6xHQ", image)
    end, entries = position + size, []
    while position < end:
        kind, header, size, built, flags = struct.unpack_from("<H2xIQ12xI8xQ", image, position)
        entries.append((kind, built, "".join(s for s, bit in SUFFIX_FLAGS.items() if flags & bit)))
        position += header + size
    return entries, image[end:].decode()


def runs_on(kind, built, suffix, device):
    if kind == CUBIN and os.environ.get("CUDA_FORCE_PTX_JIT") == "1":
        return False
    if suffix == "a":
        return built == device
    return built <= device and (built // 10 == device // 10 or (kind == PTX and not suffix))


def preprocess(source, built, suffix):
    macros = [f"__CUDA_ARCH__={built}0", "__CUDACC_VER_MAJOR__=13", "__CUDACC_VER_MINOR__=0"]
    if suffix == "a":
        macros += [f"__CUDA_ARCH_FEAT_SM{built}_ALL", f"__CUDA_ARCH_SPECIFIC__={built}0"]
    command = ["g++", "-std=c++17", "-E", "-P", "-w", *(f"-D{each}" for each in macros), "-xc++"]
    source = STOOD_IN.sub("", source).replace("#include <cuda.h>", CUDA_H)
    return subprocess.check_output([*command, "-"], input=source, text=True)


def to_cpp(source, built, suffix):
    # Most loads find their library already made, and should not pay for this import.
    from assembly import split, translate_assembly

    def entry_point(heading):
        calls, position = {}, 0
        while call := re.compile(r"(\w+)\s*\(").search(heading, position):
            calls[call[1]], position = split(heading, ",", call.end())
        name, bound = list(calls)[-1], calls.get("__launch_bounds__", [1024])[0]
        cluster = [*calls.get("__cluster_dims__", "0"), "1", "1"][:3]
        return (
            f'extern "C" const emulator::Kernel emulated_{name} = '
            f"emulator::Entry<{name}>::describe({bound}, {{{', '.join(cluster)}}});\n"
        )

    source = translate_assembly(preprocess(source, built, suffix), f"{built}{suffix}")
    source = DYNAMIC_SHARED.sub(r"\1* \2 = (\1*)emulator::dynamic_shared;", source)
    source = STATIC_SHARED.sub(
        r"static char \2_site; \1* \2 = (\1*)emulator::static_shared(&\2_site, \3 * sizeof(\1));",
        source,
    )
    # TVM aligns every local array to a cache line, which g++ pays for in each loop.
    source = re.sub(r"(?<!struct )alignas\(64\)(?! CUtensorMap)", "alignas(16)", source)
    return source + "".join(map(entry_point, KERNEL.findall(source)))


def compiler_flags(sanitize):
    return FLAGS + SANITIZING * sanitize


def main(path):
    entries, source = read_image(image := Path(path).read_bytes())
    device = int(os.environ["EMULATOR_ARCHITECTURE"])
    usable = [entry for entry in entries if runs_on(*entry, device)]
    if not usable:
        sys.exit(2)
    # The driver takes a cubin before any PTX, and of those the most specific.
    kind, built, suffix = max(usable)
    # CUDA 13.x writes PTX 9.x, and 12.x about 8.x. For a cubin, only the major counts.
    version = re.search(rb"\.version (\d+)\.(\d+)", image)
    major, minor = map(int, version.groups()) if version else (0, 0)
    if 1000 * (major + 4) + 10 * minor * (kind == PTX) > int(os.environ["EMULATOR_DRIVER"]):
        sys.exit(3)
    folder = Path(os.environ["EMULATOR_FOLDER"])
    counts = os.environ.get("EMULATOR_COUNTS") == "1"
    digest = hashlib.sha256(source.encode()).hexdigest()
    library = folder / f"{digest}-{built}{suffix}{'-counted' * counts}.so"
    if not library.exists():
        flags = compiler_flags(os.environ["EMULATOR_SANITIZE"] == "1") + COUNTING * counts
        flags += ["-include", folder / "cuda_c.h", "-xc++", "-", "-o", f"{path}.tmp"]
        subprocess.run(["g++", *flags], input=to_cpp(source, built, suffix), text=True, check=True)
        Path(f"{path}.tmp").replace(library)
    Path(f"{path}.so").symlink_to(library)


if __name__ == "__main__":
    main(sys.argv[1])
