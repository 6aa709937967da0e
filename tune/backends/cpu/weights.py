"""How a CPU's module stores its packed weights."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from fusetune.codegen.weights import Weights
from fusetune.core import c_text
from fusetune.core.arrays import ALIGNMENT, Array

_FUNCTION, _DATA = "fusetune_weight", "weights.bin"
# The linker puts .lrodata last, so that gigabytes of it leave the code within reach of the rest.
_SOURCE = """#include <tvm/ffi/c_api.h>

__asm__(".pushsection .lrodata, \\"a\\"\\n.balign {alignment}\\n"
        "fusetune_weights:\\n.incbin \\"{data}\\"\\n.popsection");
extern char fusetune_weights[] __attribute__((visibility("hidden")));

static DLTensor tensors[] = {{
{tensors}
}};

int __tvm_ffi_{function}(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {{
  *result = (TVMFFIAny){{.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensors[args[0].v_int64]}};
  return 0;
}}
"""


class MappedWeights(Weights):
    """Read-only data of the library, which kernels read where the loader has mapped it.

    The machine's constants would be in memory three times while they load, and once for each
    machine and process after that.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self._tensors = folder, list[str]()
        self._offsets: list[int] = []

    def _store(self, array: Array) -> Any:
        with (self.folder / _DATA).open("ab") as file:
            self._offsets.append(offset := file.tell())
            file.writelines([np.ravel(array).data, bytes(-array.nbytes % ALIGNMENT)])
        strides = [stride // array.itemsize for stride in array.strides]
        self._tensors.append(
            f"  {{fusetune_weights + {offset}, {{kDLCPU, 0}}, {array.ndim}, "
            f"{c_text.dtype(array.dtype.name)}, {c_text.integers(array.shape)}, "
            f"{c_text.integers(strides)}}},"
        )
        number, ty = len(self._tensors) - 1, relax.TensorType(list(array.shape), array.dtype.name)
        return tvm.ir.Call(relax.ExternFunc(_FUNCTION), [relax.prim_value(number)], ty_args=[ty])

    def _stored(self, number: int, size: int) -> Array:
        return np.fromfile(self.folder / _DATA, np.uint8, size, offset=self._offsets[number])

    def write_source(self) -> None:
        """Write the C file that launcher.c includes."""
        path, tensors = self.folder / "weights.c", "\n".join(self._tensors)
        path.write_text(
            _SOURCE.format(alignment=ALIGNMENT, data=_DATA, tensors=tensors, function=_FUNCTION)
        )
