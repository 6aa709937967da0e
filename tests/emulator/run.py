"""Runs a command on a machine that seems to have two GPUs, whose kernels run on the CPU.

    python tests/emulator/run.py python scripts/tune.py mlp --target cuda --log emulated.jsonl

The generated CUDA C is compiled by g++, and launched by TVM's own CUDA runtime through a stand-in
driver. This proves results, and says nothing about speed: keep its records out of real logs.

The driver reads these variables at any time. EMULATOR_TRACE names a file that gets a line for each
launch, graph, copy, allocation, free, load and wait, and with EMULATOR_TRACES_GRIDS=1 for the grid
of each kernel that runs. EMULATOR_REVERSES=1 runs blocks and threads in the opposite order,
which changes the result of a race. EMULATOR_REFUSES_GRAPHS=1 refuses every graph.
With EMULATOR_COUNTS=1, the code that is loaded from then on adds a line to the trace for each
launch, which counted.py reads.
EMULATOR_DRIVER is the driver's version, as in 13000 for CUDA 13.0. CUDA_FORCE_PTX_JIT=1 has the
modules that are loaded from then on run their PTX, and not their cubin.
"""

import argparse
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from translate import compiler_flags

HERE = Path(__file__).resolve().parent
SHARED_KIB = {"sm_75": 64, "sm_80": 164, "sm_86": 100, "sm_89": 100, "sm_90": 228}
SHARED_KIB |= {"sm_100": 228, "sm_120": 100}
LATEST = 13990
FIRST_RELEASES = {"cuGraphAddDependencies_v2": 12030, "cuStreamGetCaptureInfo_v3": 12030}
FIRST_RELEASES |= {"cuCtxRecordEvent": 12050, "cuEventElapsedTime_v2": 12080}
"""Those of its functions that the first driver for CUDA 12 lacks, by cudaTypedefs.h."""


def from_pip(name):
    """Return the folders of that name in NVIDIA's packages."""
    return [str(each) for path in sys.path for each in Path(path).glob(f"nvidia/cu13/{name}")]


def prepare(sanitize, release):
    """Return a folder that holds the driver, and that keeps compiled kernels for later runs."""
    files = sorted(path for path in HERE.iterdir() if path.suffix in (".h", ".cpp"))
    contents = [path.read_bytes() for path in (*files, HERE / "translate.py", HERE / "assembly.py")]
    hidden = "".join(f"{name};" for name, first in FIRST_RELEASES.items() if release < first)
    contents += [bytes([sanitize]), hidden.encode()]
    digest = hashlib.sha256(b"".join(contents)).hexdigest()[:16]
    folder = Path(tempfile.gettempdir(), f"fusetune-emulator-{os.getuid()}-{digest}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        sys.exit(f"error: {folder} belongs to another user; point TMPDIR elsewhere")
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "libcuda.so.1").exists():
            for path in files:
                shutil.copy(path, folder)
            header = [*compiler_flags(sanitize), "-c", "-xc++-header", "cuda_c.h"]
            subprocess.run(["g++", *header], cwd=folder, check=True)
            # Fortified and shadow-stack builds refuse to jump between fibers.
            flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-pthread"]
            flags += ["-march=native", "-fno-semantic-interposition", "-fno-exceptions"]
            flags += ["-fcf-protection=none", "-Wl,-soname,libcuda.so.1", "-o", "driver.so"]
            flags += [f"-I{each}" for each in from_pip("include")]
            (folder / "hidden").write_text(f"{{ local: {hidden} }};")
            flags += ["-Wl,--version-script=hidden"] * bool(hidden)
            # As one unit, the standard headers are parsed once.
            unit = "".join(f'#include "{each.name}"\n' for each in files if each.suffix == ".cpp")
            subprocess.run(
                ["g++", "-xc++", "-", *flags, "-ldl"], cwd=folder, input=unit, text=True, check=True
            )
            (folder / "driver.so").replace(folder / "libcuda.so.1")
    return folder


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--arch", choices=SHARED_KIB, default="sm_80", help="the GPU's (default: sm_80)")
    add("--driver", type=int, default=LATEST, help="its CUDA release, as 12080 for 12.8")
    add("--sanitize", action="store_true", help="check each access, with the address sanitiser")
    add("--idle", action="store_true", help="queue and run nothing, to time the host's own work")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    options = parser.parse_args()
    if not options.command:
        parser.error("a command is needed")
    folder, preloaded = prepare(options.sanitize, options.driver), ["libcuda.so.1"]
    searched = [str(folder), os.environ.get("LD_LIBRARY_PATH")]
    if options.sanitize:
        sanitiser = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True)
        preloaded.insert(0, sanitiser.strip())
        # The sanitiser's dlopen ignores its caller's own search path, by which NVRTC finds a part.
        searched += from_pip("lib")
    environment = os.environ | {
        "LD_LIBRARY_PATH": ":".join(filter(None, searched)),
        "LD_PRELOAD": " ".join(preloaded),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:alloc_dealloc_mismatch=0",
        "EMULATOR_ARCHITECTURE": options.arch.removeprefix("sm_"),
        "EMULATOR_SHARED_KIB": str(SHARED_KIB[options.arch]),
        "EMULATOR_DRIVER": str(options.driver),
        "EMULATOR_IDLE": str(int(options.idle)),
        "EMULATOR_SANITIZE": str(int(options.sanitize)),
        "EMULATOR_FOLDER": str(folder),
        "EMULATOR_PYTHON": sys.executable,
        "EMULATOR_TRANSLATOR": str(HERE / "translate.py"),
    }
    try:
        os.execvpe(options.command[0], options.command, environment)
    except OSError as error:
        sys.exit(f"error: cannot run {options.command[0]}: {error.strerror}")


if __name__ == "__main__":
    main()
