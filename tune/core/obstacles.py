"""Whether this machine can run the code that was built for a device."""

from fusetune.core import driver, host
from fusetune.core.device import Cpu, Device


def obstacle(built_for: Device, gpu: int, ptx_release: int) -> str | None:
    """Complete "the module ..." with why it cannot run on this machine, if it cannot.

    For a GPU's module, `gpu` is where it would run, and `ptx_release` is as in the manifest.
    """
    if isinstance(built_for, Cpu):
        if built_for.isa in (available := host.instruction_sets()):
            return None
        return (
            f"needs the {built_for.isa} instruction set, and this processor has "
            f"{', '.join(available) or 'none that fusetune knows'}; to run it here, build it here"
        )
    try:
        here = driver.local_gpu(gpu)
    except driver.NoGpuError as error:
        return f"needs an NVIDIA GPU of {built_for.isa} or newer, and {error}"
    if here.capability < built_for.capability:
        return f"needs a GPU of {built_for.isa} or newer, and this is {here}; build it again here"
    # A cubin runs throughout its major architecture. On a later one, the driver compiles the PTX.
    if here.capability // 10 > built_for.capability // 10 and ptx_release > driver.release():
        return (
            f"has PTX of CUDA {_spelled(ptx_release)} for {built_for.isa}, which is too new for "
            f"the driver (CUDA {_spelled(driver.release())}) to compile for {here}; update the "
            f"driver, or build it with --target cuda:{here.isa}"
        )
    return None


def _spelled(release: int) -> str:
    return f"{release // 1000}.{release % 1000 // 10}"
