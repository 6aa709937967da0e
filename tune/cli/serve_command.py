"""`fusetune serve`."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, Namespace

from fusetune.system.address import Address

_LOOPBACK = "127.0.0.1"
_TRACKER_PORT, _SERVER_PORTS = 9190, range(9091, 9190)


def configure(parser: ArgumentParser) -> None:
    add, role = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    role("--tracker", action="store_true", help="start the tracker, and offer no device")
    default = f"{_LOOPBACK}:{_TRACKER_PORT}/default"
    role(
        "--rpc",
        metavar="HOST:PORT/KEY",
        default=default,
        help=f"the tracker, and this device's key (default: {default})",
    )
    add("--host", default=_LOOPBACK, help=f"the address to listen on (default: {_LOOPBACK})")
    add(
        "--port",
        type=int,
        help=f"default: {_TRACKER_PORT} for the tracker, and else any free one",
    )
    parser.set_defaults(execute=_execute)


def _execute(options: Namespace) -> str:
    address = Address.parse(options.rpc)
    from fusetune.measure import serve

    def announce(port: int) -> None:
        role = "the tracker" if options.tracker else f"a device for {address}"
        text = f"{role} listens on {options.host}:{port}; Ctrl-C stops it"
        print(
            json.dumps({"host": options.host, "port": port}) if options.json else text,
            file=options.stdout,
            flush=True,
        )

    if options.host not in (_LOOPBACK, "localhost", "::1"):
        print("warning: RPC has no authentication, and runs whatever it is sent", file=sys.stderr)
    port = options.port or (_TRACKER_PORT if options.tracker else None)
    ports = _SERVER_PORTS if port is None else range(port, port + 1)
    if not options.tracker:
        serve.run_server(address, options.host, ports, announce)
    serve.run_tracker(options.host, ports, announce)
    return "the tracker was stopped"
