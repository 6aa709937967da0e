"""`torch.compile(model, backend="fusetune")`.

    Dynamo's graph ─cuts→ segments ─recording→ steps ─plans→ parts ─lowering→ modules

A graph is cut where it does what no recording can show. Each segment is recorded once for each form
of its inputs, as ATen steps. Those are divided into the largest parts that translate, and each part
is built and verified like any model. All the rest runs in torch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch._dynamo import symbolic_convert
from torch._guards import CompileContext
from torch.utils.weak import WeakIdKeyDictionary

from fusetune.integrations.torch_compile.cuts import label
from fusetune.integrations.torch_compile.gradients import differentiates
from fusetune.integrations.torch_compile.graphs import CompiledGraph
from fusetune.integrations.torch_compile.session import Session

_sessions: Any = WeakIdKeyDictionary()
"""By the wrapper that each `torch.compile` puts around the back end."""


def compile_graph(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are `freeze` and the keywords of `fusetune.tune`. `budget`, `trials` or `rpc`
    starts a search, and so do the modes `max-autotune` and `max-autotune-no-cudagraphs`.
    """
    session, seen = Session(mode, options or {}), []
    if tracer := getattr(symbolic_convert.tls, "current_tx", None):
        session = _sessions.setdefault(tracer.output.compiler_fn, session)
        seen = tracer.output.side_effects.keepalive
    if node := differentiates(graph.graph):
        session.note(f"the graph with {label(node)}", "it computes gradients")
        session.warn()
        return graph.forward
    frame = getattr(CompileContext.current_compile_id(), "frame_id", None)
    return CompiledGraph(graph, examples, session, frame, seen)
