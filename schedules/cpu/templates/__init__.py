"""Every template for CPUs."""

from fusetune.schedules.cpu.templates.attention import Attention
from fusetune.schedules.cpu.templates.bf16_gemm import Bf16Conv, Bf16Matmul
from fusetune.schedules.cpu.templates.cached_attention import Bf16Prompt, Prompt, ShortPrompt, Token
from fusetune.schedules.cpu.templates.conv import DirectConv
from fusetune.schedules.cpu.templates.depthwise import Depthwise
from fusetune.schedules.cpu.templates.elementwise import Elementwise
from fusetune.schedules.cpu.templates.generic import Generic
from fusetune.schedules.cpu.templates.group_norm import GroupNorm
from fusetune.schedules.cpu.templates.grouped import GroupedElementwise, GroupedMatmul, GroupedRows
from fusetune.schedules.cpu.templates.integer_depthwise import IntegerDepthwise
from fusetune.schedules.cpu.templates.integer_gemm import IntegerConv, IntegerMatmul
from fusetune.schedules.cpu.templates.integer_winograd import IntegerWinograd
from fusetune.schedules.cpu.templates.matmul import Matmul
from fusetune.schedules.cpu.templates.order import Order
from fusetune.schedules.cpu.templates.packed_band import Bf16PackedBand, PackedBand
from fusetune.schedules.cpu.templates.packed_gemm import Bf16PackedGemm, PackedGemm
from fusetune.schedules.cpu.templates.packed_gemv import PackedGemv
from fusetune.schedules.cpu.templates.paired_attention import Bf16Attention
from fusetune.schedules.cpu.templates.pool import Pool
from fusetune.schedules.cpu.templates.program import Program
from fusetune.schedules.cpu.templates.recurrence import Recurrence
from fusetune.schedules.cpu.templates.rows import Rows
from fusetune.schedules.cpu.templates.short_attention import ShortAttention
from fusetune.schedules.cpu.templates.short_gemm import ShortConv, ShortMatmul
from fusetune.schedules.cpu.templates.short_winograd import ShortWinograd
from fusetune.schedules.cpu.templates.winograd import Winograd

TEMPLATES = (
    Matmul,
    DirectConv,
    Winograd,
    Depthwise,
    Bf16Matmul,
    Bf16Conv,
    ShortMatmul,
    ShortConv,
    ShortWinograd,
    IntegerMatmul,
    IntegerConv,
    IntegerWinograd,
    IntegerDepthwise,
    PackedGemm,
    PackedGemv,
    PackedBand,
    Bf16PackedGemm,
    Bf16PackedBand,
    Pool,
    Rows,
    GroupNorm,
    Attention,
    Bf16Attention,
    ShortAttention,
    Prompt,
    Bf16Prompt,
    ShortPrompt,
    Token,
    Recurrence,
    Elementwise,
    Generic,
    Order,
    Program,
    GroupedMatmul,
    GroupedRows,
    GroupedElementwise,
)
