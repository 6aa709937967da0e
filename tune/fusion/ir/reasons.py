"""Why operators stay apart, where a user can do something about it."""

from __future__ import annotations

from enum import Enum


class Cause(Enum):
    """The value of each is the advice that `explain` gives."""

    IS_OUTPUT = "If you do not need that output, stop returning it."
    SHARED_OUTPUT = "If you can, return it once, and not transposed or sliced."
    OTHER_READER = "If that reader can take the later result instead, they fuse."
    READ_UNTURNED = "If that reader can take them turned instead, they fuse."
    GATE_IS_READ = "If only the gate's product is used later, they fuse."
    NO_MAP = "Reshape before you transpose or slice, or leave the axes unmerged."
    VARIABLE_WEIGHTS = "If the weights never change, make them a parameter."
    COMPUTED_WEIGHTS = "Compute them once, and save them as a parameter of their own."
    WIDE_WEIGHTS = "Quantise them to 8 bits, with a scale for each output channel."
    LATE_NORM = "Put the norm right after its layer, and before the activation."
    CONV_PADDING = "If zeros will do at the border, give the padding to the convolution."
    POOL_PADDING = "If its border may be left out, give the padding to the pool."
    INTERPOLATES = "If it will do, resize by a whole factor to the nearest neighbour."
    UNWRITABLE_INPUT = "If that input is large, join it to the rest beforehand."
    WIDE_HEADS = "Split the heads into more and narrower ones, if the model allows."
    UNUSED_PATTERN = "Compare the pattern with the operators that --dump-ir shows."
    LEAVES_PATTERN = "Leave that value out of the pattern, or make it the pattern's result."
    OLD_STATE = "Read the buffer before you compute its new values, and not after."
    NORM_AXES = "Take the mean and the variance over the same axes."
    CLOSE_CALL = "A search measures both ways, if the kernels take long enough to matter."
    OTHER = "No change to the model or to an option is likely to help here."

    def __call__(self, text: str) -> str:
        reason = Reason(text)
        reason.cause = self
        return reason


class Reason(str):
    """A refusal's sentence, with its kind."""

    cause: Cause


def cause_in(reason: str) -> Cause:
    return reason.cause if isinstance(reason, Reason) else Cause.OTHER
