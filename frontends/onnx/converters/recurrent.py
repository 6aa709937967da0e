"""ONNX's RNN, GRU and LSTM, unrolled. The inputs of all steps are projected by one product."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fusetune.core.region import unrolled
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.converters import Converter, convert
from fusetune.frontends.algebra.products import matmul
from fusetune.frontends.algebra.shapes import chunks, select, stack
from fusetune.frontends.algebra.tensor import Tensor
from fusetune.frontends.onnx.converters import arithmetic

Activation = Callable[[Tensor], Tensor]
State = list[Tensor]
Step = Callable[[Tensor, State], State]

ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"], ()),
    **dict.fromkeys(["LeakyRelu", "ThresholdedRelu", "Elu"], ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}
"""Each with the parameters that it takes from the node's lists."""


@dataclass(frozen=True)
class _Direction:
    """The weights of one direction. `recurrent` is (hidden, gates × hidden)."""

    number: int
    recurrent: Tensor
    bias: Tensor
    activations: Sequence[Activation]
    clip: Activation


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Activation]:
    given = {"alpha": list(alphas), "beta": list(betas)}
    for name in names:
        op = next((each for each in ACTIVATIONS if each.lower() == name.lower()), None)
        if op is None:
            raise ValueError(f"the activation {name!r} is not supported")
        parameters = {each: given[each].pop(0) for each in ACTIVATIONS[op] if given[each]}
        yield partial(arithmetic.CONVERTERS[op], **parameters)


def _unroll(
    cell: Callable[[_Direction], tuple[Tensor, Step]],
    defaults: Sequence[str],
    x: Tensor,
    weight: Tensor,
    recurrent: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Tensor]:
    """`cell` gives the bias of the input's projection, and the step from one state to the next."""
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    if hidden_size not in (None, hidden := recurrent.shape[-1]):
        raise ValueError(f"its hidden_size is not that of its weights, {hidden}")
    x = x.move(0, layout)
    steps, batch, _ = x.shape
    steps = unrolled(steps)
    zeros = x.like(0).broadcast([len(backwards), batch, hidden])
    bias = bias or x.like(0).broadcast([len(backwards), 2 * weight.shape[1]])
    functions = list(
        _activations(activations or [*defaults] * 2, activation_alpha, activation_beta)
    )
    clipped = partial(el.clip, low=-clip, high=clip) if clip else lambda value: value

    sequences, finals = [], []
    for number, is_backward in enumerate(backwards):
        own = functions[number * len(defaults) :][: len(defaults)]
        turned, biases = select(recurrent, 0, number).move(0, 1), select(bias, 0, number)
        shift, step = cell(_Direction(number, turned, biases, own, clipped))
        projected = matmul(x, select(weight, 0, number).move(0, 1)) + shift
        state = [select(each.move(0, layout) if each else zeros, 0, number) for each in initial]
        outputs = {}
        for time in range(steps)[:: -1 if is_backward else 1]:
            is_running = el.greater(lengths.reshape([-1, 1]), time) if lengths else Tensor(True)
            after = step(select(projected, 0, time), state)
            state = [el.where(is_running, *pair) for pair in zip(after, state, strict=True)]
            outputs[time] = el.where(is_running, after[0], 0)
        sequences.append(stack([outputs[time] for time in range(steps)], 0))
        finals.append(state)
    last = (stack(each, layout) for each in zip(*finals, strict=True))
    return [stack(sequences, 1).move(2, 0 if layout else 2), *last]


def _total_bias(d: _Direction) -> Tensor:
    first, second = chunks(d.bias, d.bias.size // 2, 0)
    return first + second


def _rnn_cell(d: _Direction) -> tuple[Tensor, Step]:
    return _total_bias(d), lambda x, h: [d.activations[0](d.clip(matmul(h[0], d.recurrent) + x))]


def _gru_cell(linear_first: bool, d: _Direction) -> tuple[Tensor, Step]:
    (f, g), size = d.activations, d.recurrent.shape[0]
    gating, candidate = chunks(d.recurrent, 2 * size, 1)
    outer, inner = chunks(d.bias, 3 * size, 0)
    gating_bias, candidate_bias = chunks(inner, 2 * size, 0)

    def step(x: Tensor, state: State) -> State:
        (h,), (to_gates, to_candidate) = state, chunks(x, 2 * size, 1)
        update, reset = chunks(f(d.clip(matmul(h, gating) + gating_bias + to_gates)), size, 1)
        recalled = matmul(h if linear_first else reset * h, candidate) + candidate_bias
        new = g(d.clip((recalled * reset if linear_first else recalled) + to_candidate))
        return [(-update + 1) * new + update * h]

    return outer, step


def _lstm_cell(peepholes: Tensor | None, coupled: bool, d: _Direction) -> tuple[Tensor, Step]:
    (f, g, last), size = d.activations, d.recurrent.shape[0]
    peeps = chunks(select(peepholes, 0, d.number), size, 0) if peepholes else None

    def step(x: Tensor, state: State) -> State:
        (h, c) = state
        sums = chunks(matmul(h, d.recurrent) + x, size, 1)

        def gate(number: int, cell: Tensor) -> Tensor:
            return f(d.clip(sums[number] + peeps[number] * cell if peeps else sums[number]))

        entry = gate(0, c)
        c = (-entry + 1 if coupled else gate(2, c)) * c + entry * g(d.clip(sums[3]))
        return [gate(1, c) * last(c), c]

    return _total_bias(d), step


def _recurrent(
    cell: Any, defaults: Sequence[str], states: int, given: Sequence[Any], shared: dict[str, Any]
) -> Any:
    operands = [*given, *[None] * (5 + states)]
    return convert(_unroll, [cell, defaults, *operands[:5], operands[5 : 5 + states]], shared)


def _rnn(*operands: Any, **shared: Any) -> Any:
    return _recurrent(_rnn_cell, ["Tanh"], 1, operands, shared)


def _gru(*operands: Any, linear_before_reset: int = 0, **shared: Any) -> Any:
    cell = partial(_gru_cell, bool(linear_before_reset))
    return _recurrent(cell, ["Sigmoid", "Tanh"], 1, operands, shared)


def _lstm(*operands: Any, input_forget: int = 0, **shared: Any) -> Any:
    cell = partial(_lstm_cell, next(iter(operands[7:]), None), bool(input_forget))
    return _recurrent(cell, ["Sigmoid", "Tanh", "Tanh"], 2, operands, shared)


CONVERTERS: dict[str, Converter] = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}
