"""The options of `tune`, `build` and `explain`, each declared once.

A field is a keyword in Python, an option of `torch.compile`, and by its `Flag` an option of the
command line. `request.py` checks the values.
"""

import os
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from fusetune.core.limits import MOST_TRIPS
from fusetune.core.precision import FULL, PRECISIONS
from fusetune.core.quantization import SCHEMES
from fusetune.frontends import builtin
from fusetune.frontends.file_kinds import FORMS
from fusetune.frontends.inputs import DimOption
from fusetune.fusion.ir.pattern import Pattern
from fusetune.fusion.options import FUSIONS

PathLike = str | os.PathLike[str]


class Flag:
    """An option on the command line, with `settings` as argparse takes them.

    Its name is the field's, unless `names` gives others. A default of `()` makes it repeatable, and
    a truth value a switch. `explain` leaves out those that are about the finished `module`.
    """

    def __init__(self, help: str, *names: str, module: bool = False, **settings: Any) -> None:
        self.help, self.names, self.is_about_module, self.settings = help, names, module, settings


@dataclass(frozen=True)
class BuildOptions:
    model: Annotated[Any, Flag(f"{', '.join(builtin.NAMES)}, {FORMS}", "model", metavar="MODEL")]
    example_inputs: Annotated[
        Any,
        Flag("example inputs, for the shapes and for verification", "--inputs", metavar="IN.npz"),
    ] = None
    _: KW_ONLY
    input: Annotated[
        str | Iterable[str],
        Flag(
            "an input's shape, as x=1,3,224,224 or ids=batch,128:int64",
            metavar="NAME=SHAPE[:DTYPE]",
        ),
    ] = ()
    dim: Annotated[
        DimOption,
        Flag(
            "a named axis's size, a list as batch=1,8, or a range as batch=1..32",
            metavar="NAME=SIZES",
        ),
    ] = ()
    weights: Annotated[
        PathLike | None,
        Flag("for Relay text: a .params, .npz or .safetensors file", metavar="FILE"),
    ] = None
    random_weights: Annotated[bool, Flag("for Relay text: draw the missing weights")] = False
    context: Annotated[
        int | None,
        Flag("build a language model as a decoder that keeps N tokens", metavar="N", type=int),
    ] = None
    batch: Annotated[
        int, Flag("with --context: step up to B conversations at once", metavar="B", type=int)
    ] = 1
    target: Annotated[
        str | None,
        Flag(
            "cpu, cpu:ISA, cuda, cuda:1, cuda:sm_90, a recorded GPU's name, or a TVM tag or "
            "target JSON (default: the GPU, if there is one and --threads is not given)"
        ),
    ] = None
    threads: Annotated[
        int | None, Flag("CPU threads (default: every physical core)", metavar="N", type=int)
    ] = None
    precision: Annotated[
        str,
        Flag(
            f"the arithmetic (default: {FULL.name}); auto is the fastest mix within --tolerance",
            choices=[*PRECISIONS],
        ),
    ] = FULL.name
    calibration: Annotated[
        Any,
        Flag("samples of the inputs, for --precision int8 or auto", metavar="FILE.npz"),
    ] = None
    quantize: Annotated[str | None, Flag("store the weights in fewer bits", choices=SCHEMES)] = None
    quantize_bias: Annotated[bool, Flag("in int8, store the biases so too")] = False
    no_fuse: Annotated[
        str | Iterable[str], Flag(f"turn off a fusion: all, {', '.join(FUSIONS)}", metavar="NAME")
    ] = ()
    patterns: Annotated[
        Pattern | str | Iterable[Pattern | str],
        Flag("a fusetune.Pattern to fuse too", "--pattern", metavar="FILE.py:NAME"),
    ] = ()
    dump_ir: Annotated[
        PathLike | None, Flag("write the IR after each pass into this folder", metavar="DIR")
    ] = None
    log: Annotated[
        PathLike | None,
        Flag("the record log (default: one in the user's cache folder)", metavar="LOG"),
    ] = None
    records: Annotated[
        PathLike | Iterable[PathLike],
        Flag("another log, or a folder of them, never written to", metavar="LOG"),
    ] = ()
    shipped_records: Annotated[
        bool, Flag("do not learn from the records that come with fusetune", "--no-shipped-records")
    ] = True
    output: Annotated[
        PathLike | None,
        Flag(
            "the module (default: the model's name, with .so)",
            *("-o", "--output"),
            module=True,
            metavar="FILE.so",
        ),
    ] = None
    max_trips: Annotated[
        int,
        Flag(
            "the most trips of a loop that the inputs' values end; a call that needs more fails",
            module=True,
            metavar="N",
            type=int,
        ),
    ] = MOST_TRIPS
    seed: Annotated[
        int,
        Flag(
            "seed of the search and of the model's random inputs",
            module=True,
            metavar="N",
            type=int,
        ),
    ] = 0
    tolerance: Annotated[
        float | None,
        Flag(
            "the module's largest relative error (default: "
            f"{', '.join(f'{p.model_tolerance:g} in {p.name}' for p in PRECISIONS.values())})",
            module=True,
            metavar="E",
            type=float,
        ),
    ] = None
    verify_timeout: Annotated[
        float | None,
        Flag(
            "seconds after which a module that is being verified is taken to hang (default: 120, "
            "and more for a large one)",
            module=True,
            metavar="SECONDS",
            type=float,
        ),
    ] = None
    progress: bool = False
    """The command line always shows it."""


@dataclass(frozen=True, kw_only=True)
class TuneOptions(BuildOptions):
    budget: Annotated[
        str | float | None,
        Flag("wall-clock limit of the search, as 90s (default: 2m)", metavar="TIME"),
    ] = None
    trials: Annotated[
        int | None,
        Flag("limit on new trials; alone, it lifts the default time limit", metavar="N", type=int),
    ] = None
    rpc: Annotated[
        str | None, Flag("measure on the free devices of an RPC tracker", metavar="HOST:PORT/KEY")
    ] = None
