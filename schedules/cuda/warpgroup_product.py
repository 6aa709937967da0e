"""How four warps multiply swizzled tiles: by wgmma on Hopper, and by mma.sync on any other GPU.

Both leave the same sums in the same lanes. Code for sm_90 holds both, and the compiler keeps one:
wgmma in the cubin, and mma.sync in the PTX that newer GPUs run.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fusetune.core.device import WGMMA_CAPABILITY, WGMMA_MACRO, Gpu
from fusetune.schedules.cuda import hopper, threads
from fusetune.schedules.cuda.device_functions import call, shared_address, value
from fusetune.schedules.cuda.instructions import PTX_TYPES
from fusetune.schedules.cuda.swizzle import ELEMENT_BYTES, SwizzledTile
from fusetune.schedules.cuda.threads import WARP, Place
from fusetune.schedules.cuda.warp_product import Locate, TensorProduct
from fusetune.tir.statements import Buffer, Index, branches, let, unrolled

WARPGROUP = 4 * WARP
SLAB, STEP = 64, 16
"""The rows and the depth of one wgmma."""

_WGMMA_RATE = 440
"""The multiply-adds of one tensor core in a nominal cycle. It has 512, less its power limit."""
_SWIZZLED_128, _EIGHT_LINES = "1ull << 62", "64ull << 32"


@dataclass(frozen=True)
class SharedOperand:
    """The tile at `start`, from `first` on its outer axis, which is a multiple of 64."""

    tile: SwizzledTile
    start: Place
    first: Index = 0

    def at(self, outer: Index, depth: Index) -> Place:
        return self.start[0], self.start[1] + self.tile.locate(self.first + outer, depth)

    def described(self, outer: Index, depth: Index) -> tuple[Place, Index]:
        """Return a place that all of a product's wgmma share, and this one's distance from it."""
        base = self.start[0], self.start[1] + self.tile.corner(self.first, 0)
        return base, self.tile.corner(outer, depth) * ELEMENT_BYTES // 16

    def descriptor(self, name: str) -> str:
        """Spell that in C. The distance to the next panel counts only across the depth."""
        panels = 1 if self.tile.along_depth else self.tile.panel_size * ELEMENT_BYTES // 16
        low = f"({shared_address(name)} >> 4 & 0x3FFF | {panels}u << 16) + {name}_distance"
        return f'"l"({_SWIZZLED_128} | {_EIGHT_LINES} | {low})'


@dataclass(frozen=True)
class WarpgroupProduct(TensorProduct):
    """Each of the four warps has 16 rows of every slab, and all the columns.

    A `lane` here is a thread's number in the warpgroup. The left operand is in shared memory, or in
    registers, as pairs in the order of a slab's sums.
    """

    capability: int = WGMMA_CAPABILITY

    @property
    def _has_wgmma(self) -> bool:
        return self.capability == WGMMA_CAPABILITY

    def costs(self, gpu: Gpu) -> tuple[int, float, float]:
        """wgmma keeps no operand in registers, and reads the right one once for four warps."""
        if not self._has_wgmma:
            return super().costs(gpu)
        return 0, self.rows * self.columns / _WGMMA_RATE, self.rows * (2 + self.columns / 32)

    def shared_tile(self, side: int, outer: int, depth: int) -> SwizzledTile:
        return SwizzledTile(outer, depth, self.dtype, self.along_depth[side])

    def row(self, lane: Index, i: Index) -> Index:
        return _in_slabs(lane, super().row(lane % WARP, i))

    def publish_tiles(self) -> None:
        """Call this between writing tiles, by stores or cp.async, and multiplying them."""
        if self._has_wgmma:
            hopper.fence_for_tensor_cores()

    def start(
        self,
        depth: int,
        lane: Index,
        sums: Buffer,
        left: SharedOperand | Buffer,
        right: SharedOperand,
        *,
        adds: bool = True,
    ) -> None:
        """Start adding a product to `sums`, or putting it there. Until `finish`, neither they nor
        the operands may be touched, except by another `start`.
        """
        for by_wgmma in self._instructions():
            if by_wgmma:
                self._start_wgmma(depth, sums, left, right, adds)
                continue
            if not adds:
                with unrolled(self.sums) as i:
                    threads.store(sums, i, 0.0)
            is_shared = isinstance(left, SharedOperand)
            own: Locate | Buffer = _own_rows(left, lane) if is_shared else left
            self.multiply(depth, lane % WARP, sums, own, right.at)

    def finish_earlier(self) -> None:
        """Wait for all the products but the last that was started."""
        if self._has_wgmma:
            _synchronise("wait_group", " 1")

    def finish(self, sums: Buffer) -> None:
        if self._has_wgmma:
            _synchronise("wait_group", " 0")
            self.pin(sums)

    def pin(self, registers: Buffer) -> None:
        """Keep the compiler from moving a use of these registers into or out of a product."""
        if not self._has_wgmma:
            return
        kind, letter = ("float", "f") if str(registers.ty.dtype) == "float32" else ("unsigned", "r")
        body = [f'asm volatile("" : "+{letter}"(*held) :: "memory");']
        with unrolled(int(registers.ty.shape[0])) as i:
            call(f"pin_{kind}", f"{kind}* held", _with_wgmma(body), (registers, i))

    def _instructions(self) -> Iterator[bool]:
        if not self._has_wgmma:
            return iter([False])
        return branches(value("bool", "has_wgmma", "", [*_with_wgmma(["return 1;"]), "return 0;"]))

    def _start_wgmma(
        self,
        depth: int,
        sums: Buffer,
        left: SharedOperand | Buffer,
        right: SharedOperand,
        adds: bool,
    ) -> None:
        _synchronise("fence")
        with unrolled(depth // STEP) as k, unrolled(self.rows // 16) as slab:
            is_shared = isinstance(left, SharedOperand)
            own = left.described(slab * SLAB, k * STEP) if is_shared else ((left, 4 * k),)
            call(
                *self._wgmma(left if is_shared else None, right),
                (sums, self.index(2 * slab, 0)),
                *own,
                *right.described(0, k * STEP),
                1 if adds else k,
            )
        _synchronise("commit_group")

    def _wgmma(
        self, left: SharedOperand | None, right: SharedOperand
    ) -> tuple[str, str, list[str]]:
        """Return the name, parameters and body of one instruction's function."""
        count, kind = self.columns // 2, PTX_TYPES[self.dtype]
        if left is None:
            parameters, inputs = "const unsigned* left", [f'"r"(left[{i}])' for i in range(4)]
        else:
            parameters, inputs = "const void* left, int left_distance", [left.descriptor("left")]
        tiles = [each.tile for each in (left, right) if each]
        numbers = [f"%{i}" for i in range(count + len(inputs) + 2)]
        sums, own, (theirs, adds) = numbers[:count], numbers[count:-2], numbers[-2:]
        operands = [f"{{{', '.join(sums)}}}", own[0] if left else f"{{{', '.join(own)}}}", theirs]
        operands += ["p", "1", "1", *(str(int(not tile.along_depth)) for tile in tiles)]
        body = [
            f'asm volatile("{{.reg .pred p; setp.ne.b32 p, {adds}, 0; "',
            f'  "wgmma.mma_async.sync.aligned.m64n{self.columns}k16.f32.{kind}.{kind} "',
            f'  "{", ".join(operands)};}}"',
            "  : " + ", ".join(f'"+f"(sums[{i}])' for i in range(count)),
            f'  : {", ".join(inputs)}, {right.descriptor("right")}, "r"(adds));',
        ]
        forms = "_".join("along" if tile.along_depth else f"across{tile.depth}" for tile in tiles)
        return (
            f"wgmma_{kind}_{self.columns}_{forms}",
            f"float* sums, {parameters}, const void* right, int right_distance, int adds",
            _with_wgmma(body),
        )


def warpgroup_of(thread: Index) -> Index:
    """The shuffle tells the compiler that a warp agrees on this, so it uses uniform registers."""
    body = [f"return __shfl_sync(~0u, thread / {WARPGROUP}, 0);"]
    return let(value("int32", "warpgroup_of", "unsigned thread", body, thread))


def _in_slabs(lane: Index, row: Index) -> Index:
    """Return where among the warpgroup's rows one of the warp's own is."""
    return row // 16 * SLAB + lane // WARP * 16 + row % 16


def _own_rows(left: SharedOperand, lane: Index) -> Locate:
    return lambda row, k: left.at(_in_slabs(lane, row), k)


def _with_wgmma(body: list[str]) -> list[str]:
    return [f"#if defined({WGMMA_MACRO})", *body, "#endif"]


def _synchronise(operation: str, operand: str = "") -> None:
    body = [f'asm volatile("wgmma.{operation}.sync.aligned{operand};" ::: "memory");']
    call(f"wgmma_{operation}{operand.strip()}", "", _with_wgmma(body))
