"""Makes the flags of `tune`, `build` and `explain` from the fields of their options."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from dataclasses import MISSING, fields
from typing import Any

from fusetune.pipeline.options import BuildOptions
from fusetune.pipeline.request import Request, make_request


def configure(parser: ArgumentParser, kind: type[BuildOptions], *, writes_module: bool) -> None:
    parser.set_defaults(kind_of_options=kind)
    for field in fields(kind):
        for flag in getattr(field.type, "__metadata__", ()):
            if writes_module or not flag.is_about_module:
                names = flag.names or [f"--{field.name.replace('_', '-')}"]
                parser.add_argument(*names, **_settings(field.name, field.default, flag))


def _settings(name: str, default: object, flag: Any) -> dict[str, Any]:
    settings = {"help": flag.help, **flag.settings}
    if default is MISSING:
        return settings
    settings |= {"dest": name, "default": default}
    if isinstance(default, bool):
        return settings | {"action": "store_false" if default else "store_true"}
    if default == ():
        return settings | {"action": "append", "default": [], "help": f"{flag.help}; repeatable"}
    return settings


def read(arguments: Namespace, **replaced: Any) -> Request:
    kind, given = arguments.kind_of_options, vars(arguments) | replaced
    return make_request(kind(**{f.name: given[f.name] for f in fields(kind) if f.name in given}))
