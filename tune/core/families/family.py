"""What every family of kernels says about itself."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from math import prod
from typing import Any, ClassVar, Self

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.operand import Operand
from fusetune.core.precision import FULL, Precision
from fusetune.core.programs.nests import Nests, Tensor
from fusetune.core.programs.stages import Stages
from fusetune.core.view import Shape, View

Operands = Sequence[Operand]


@dataclass(frozen=True)
class Operator:
    """One call of the model as plain data, such as `conv2d` with its `strides`.

    Floats among the `attributes` are text, since records keep them as JSON, which has no infinity.
    """

    name: str
    attributes: Mapping[str, Any]
    operands: tuple[Shape, ...]
    result: Shape


@dataclass(frozen=True)
class Anchor:
    """A call in the terms of its family, which may add axes to what the call reads and gives."""

    family: Family
    shape: Shape
    """The call's result, with any unit axes that the family adds."""
    order: tuple[int, ...] | None = None
    """The layout in which the call's result is best stored. None follows the first operand."""
    read: Callable[[int, View], View] = lambda position, view: view
    """Turns the map of the call's operand at a position into the one that the family takes."""
    plain_strides: bool = False
    """Whether each axis of an operand must have a single stride."""


@dataclass(frozen=True)
class Family:
    """A kind of computation that templates are written for. An instance holds its attributes.

    Records keep `name` and the fields, so those never change. A new field needs the default None,
    which records leave out. Everything else here has a default that is safe: a new family takes
    epilogues and maps, and no part in the other fusions until it asks to.
    """

    name: ClassVar[str]
    operators: ClassVar[tuple[str, ...]] = ()
    """The operators that `recognize` is asked about."""

    is_product: ClassVar[bool] = False
    """Whether it sums products, whose operands a lower precision rounds."""
    converts_operands: ClassVar[bool] = False
    """Whether it does that rounding itself, so that they are best stored as they are."""
    is_integer: ClassVar[bool] = False
    """Whether it multiplies integers, and gives an int32 for its epilogue to scale."""
    has_weights: ClassVar[bool] = False
    """Whether its second operand is a layer's weights, beside which an epilogue costs little."""
    takes_images: ClassVar[bool] = False
    """Whether it reads and writes [image, channel, spatial...] best with the channels last."""
    is_row_major: ClassVar[bool] = False
    """Whether it stores its result row-major, however its operands lie."""
    scores_features: ClassVar[bool] = False
    """Whether it only sums its first two operands' products along their last axis, in any order."""
    caches: ClassVar[tuple[int, ...]] = ()
    """The positions of operands that outlive a call. Like weights, they come from main memory."""
    reads_across: ClassVar[bool] = True
    """Whether a result may depend on other elements of the operands than those at its place."""
    needs_body: ClassVar[bool] = False
    """Whether its templates schedule TVM's definition of the operator, and write no loops."""

    @classmethod
    def recognize(cls, operator: Operator) -> Anchor | None:
        """Return `operator` in this family's terms, or None if it is not one of the family."""
        return None

    def stated(self, operands: tuple[Shape, ...], result: Shape) -> Anchor:
        """Return the anchor of a call that names these very attributes, and no operator."""
        return Anchor(self, result)

    @property
    def result_count(self) -> int | None:
        """How many results it has, if they come as a tuple. It then takes no epilogue."""
        return None

    def is_plain_average(self) -> bool:
        """Tell whether each result is a mean of inputs, in which no padding counts."""
        return False

    def takes_bytes(self) -> bool:
        """Tell whether it also computes on int8 and uint8, with a result of the same type."""
        return False

    def gains_from_dot_products(self) -> bool:
        """Tell whether a module that has it should use a processor's sums of integer products."""
        return self.is_integer

    def roughest_precision(self) -> Precision:
        """Return what its templates may compute in, even where a workload asks for float32."""
        return FULL

    def flops(self, operands: Operands, result: Shape) -> int | None:
        """Count the operations of the textbook algorithm. With None, only an epilogue's count."""
        return None

    def terms(self, operands: Operands, result: Shape) -> int:
        """Count, roughly, the terms of its longest sum. Verification looks for drift in those."""
        return (self.flops(operands, result) or 0) // max(prod(result), 1)

    def read_bytes(self, operands: Operands, output: Operand) -> int:
        """Count each element that it reads, once."""
        return sum(each.touched_bytes for each in operands)

    def reference(self) -> Callable[..., Array] | None:
        """Return a NumPy function from the recognised call's operands to its result.

        Candidates are verified against it. With None they are verified against TVM's own loops
        for the call, which is enough unless those are slow.
        """
        return None

    def some_terms(self, x: Array, weights: Shape, rng: np.random.Generator, count: int) -> Array:
        """Return what a layer multiplies by its weights, as [group, term, result], for up to
        `count` of the results' rows or pixels.
        """
        raise NotImplementedError

    def as_stages(
        self, nests: Nests, operands: Sequence[Tensor], result: Shape
    ) -> Tensor | list[Tensor] | None:
        """Define its anchor as stages of a program, which can then fuse with others."""
        return None

    def template_gain(self, operands: Operands, result: Shape) -> float:
        """Say how many times as fast as a program's schedules its own templates are."""
        return 1

    def gpu_gain(self, operands: Operands, extras: Operands, output: Operand) -> float:
        """Say the same of a GPU's."""
        return self.template_gain(operands, output.shape)

    def program(self) -> Stages:
        """Return all that it computes, if it is a program."""
        return ()

    def valid_integers(self, operands: Operands, operand: Operand) -> tuple[int, int]:
        """Return the [low, high) that a trial draws from, where `operand` holds integers."""
        small_weights, divisors = (-3, 4), (1, 8)
        return small_weights if operand.constant else divisors

    def trial_values(
        self, operands: Operands, position: int, rng: np.random.Generator
    ) -> Array | None:
        """Return a trial's flat buffer for an input that cannot hold just any values."""
        return None

    def sizes(self, operands: Operands, result: Shape) -> list[int]:
        """Return the sizes by which a schedule transfers. The first one matters least."""
        return [size for operand in operands[:2] for size in operand.shape]

    def outline(self) -> Hashable:
        """Return what two of the family must share, for one's knobs to mean much to the other."""
        return None

    def deciding_lengths(self, result: Shape) -> Shape:
        """Return the lengths by which a call over ranges picks among its schedules."""
        return result

    def describe(self, shapes: str) -> str:
        """Say for a table what it computes, given its operands' shapes as text."""
        return f"{self.name} {shapes}"

    def prologue_passes(self) -> int:
        """How often it would compute steps that are moved onto its first operand. 0 takes none."""
        return 0

    def channel_axes(self, operands: Operands, result: Shape) -> tuple[int, int] | None:
        """Return the axis of output channels in its weights and in its result, if it has one."""
        return None

    def norm_over(self, axis: int) -> tuple[str, float] | None:
        """Return its operator and epsilon, if it is a norm over that axis alone."""
        return None

    def after_norm(self, op: str, epsilon: float) -> Self | None:
        """Return its attributes where it normalises its first operand's rows, if it can."""
        return None

    def in_pairs(self) -> Self | None:
        """Return its attributes where the epilogue takes the last axis in pairs, if it can."""
        return None

    def can_overwrite(self, position: int, output: int) -> bool:
        """Tell whether an input may be the very buffer of an output, whatever their maps.

        Both are counted among all of its arguments.
        """
        return False

    @property
    def table(self) -> int | None:
        """The position of the input that must be the very buffer of its output, if one must."""
        return None

    def writes_little_into(self, operands: Operands) -> int | None:
        """Return the position of an operand that its result equals in all but a few elements."""
        return None

    def without_copy(self, operands: Operands) -> Self | None:
        """If it copies an input and scatters into the copy, return it with that as its `table`."""
        return None

    def pairs(self, operands: Operands) -> int:
        """Count the pairs along its result's last axis. With 0, the epilogue takes none."""
        return 0

    def can_group(self, operands: Operands) -> bool:
        """Tell whether it can share a launch with others of its family, whatever their shapes."""
        return False

    def can_batch(self, operands: Operands) -> bool:
        """Tell whether equal kernels can become one, with one more axis in front."""
        return False

    def batched(self) -> Self:
        """Return its attributes in such a batch."""
        return self

    def in_batch(self, view: View) -> View:
        """Return the axes of one of its tensors that follow the batch's axis."""
        return view

    def to_json(self) -> tuple[str, dict[str, Any]]:
        """Return the `family` and the `params` of its records."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return self.name, {key: value for key, value in values.items() if value is not None}

    @classmethod
    def from_json(cls, params: Mapping[str, Any]) -> Self:
        return cls(**{key: _frozen(value) for key, value in params.items()})


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
