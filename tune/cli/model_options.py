"""The options that `tune`, `build` and `explain` share."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import Any

from fusetune.core.quantization import SCHEMES
from fusetune.frontends import builtin
from fusetune.frontends.file_kinds import FORMS
from fusetune.fusion.options import FUSIONS
from fusetune.pipeline.request import KEYWORDS, Request, make_request
from fusetune.search.budget import Budget


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help=f"{', '.join(builtin.NAMES)}, {FORMS}",
    )
    add(
        "--input",
        metavar="NAME=SHAPE[:DTYPE]",
        action="append",
        default=[],
        help="an input's shape, as x=1,3,224,224 or ids=batch,128:int64; repeatable",
    )
    add(
        "--dim",
        metavar="NAME=SIZES",
        action="append",
        default=[],
        help="a named axis's size, or several for one module, as batch=1,8; repeatable",
    )
    add("--inputs", metavar="IN.npz", help="example inputs, for the shapes and for verification")
    add("--weights", metavar="FILE", help="for Relay text: a .params, .npz or .safetensors file")
    add("--random-weights", action="store_true", help="for Relay text: draw the missing weights")
    add(
        "--target",
        help="cpu, cpu:ISA, cuda, cuda:1, cuda:sm_90, a recorded GPU's name, or a TVM tag or "
        "target JSON (default: the GPU, if there is one and --threads is not given)",
    )
    add("--threads", metavar="N", type=int, help="CPU threads (default: every physical core)")
    add(
        "--precision",
        choices=["fp32", "fp16"],
        default="fp32",
        help="fp16 uses a GPU's tensor cores (default: fp32)",
    )
    add("--quantize", choices=SCHEMES, help="store linear and convolution weights as int8")
    add("--quantize-bias", action="store_true", help="and their biases too")
    add("--log", metavar="LOG", help="the record log (default: one in the user's cache folder)")
    add(
        "--records",
        metavar="LOG",
        action="append",
        default=[],
        help="another log, or a folder of them, never written to; repeatable",
    )
    add(
        "--no-shipped-records",
        dest="shipped_records",
        action="store_false",
        help="do not learn from the records that come with fusetune",
    )
    add(
        "--no-fuse",
        metavar="NAME",
        action="append",
        default=[],
        help=f"turn off a fusion: all, {', '.join(FUSIONS)}; repeatable",
    )
    add(
        "--pattern",
        dest="patterns",
        metavar="FILE.py:NAME",
        action="append",
        default=[],
        help="a fusetune.Pattern to fuse too; repeatable",
    )
    add("--dump-ir", metavar="DIR", help="write the IR after each pass into this folder")
    parser.set_defaults(seed=0, tolerance=None, rpc=None)


def read(options: Namespace, budget: Budget | None = None, output: str | None = None) -> Request:
    given: dict[str, Any] = vars(options) | {"output": output}
    return make_request(
        options.model, options.inputs, budget, **{name: given[name] for name in KEYWORDS}
    )
