"""One task of Winograd's convolution: its patches, and their products with one panel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

from fusetune.core.device import Cpu
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu import register_tile as rt
from fusetune.schedules.cpu.winograd_patches import Patch, Plan, Write, transform
from fusetune.tir.statements import Buffer, Expr, Index, ceil_div, known_or, let, serial


class Block(ABC):
    """`patches` and `products` each have a plane for each point. A `slot` is a patch's number."""

    products_dtype = "float32"

    def __init__(self, plan: Plan, weights: Buffer, device: Cpu) -> None:
        self.plan, self.weights, self.device, self.lanes = plan, weights, device, device.lanes
        self.patches = loops.workspace(plan.points * plan.input_plane)
        self.products = loops.workspace(plan.points * plan.product_plane, self.products_dtype)

    @abstractmethod
    def read(self, patch: Patch, slot: Index) -> None:
        """Transform it into `patches`."""

    @abstractmethod
    def write(self, patch: Patch, slot: Index, panel: Index, size: int, write: Write) -> None:
        """Write its results, for the first `size` filters of a panel."""

    def new_tile(self, rows: int, vectors: int) -> rt.RegisterTile:
        return rt.RegisterTile(rows, vectors, self.lanes)

    def as_product(self, sums: Expr, point: Index, slot: Index, panel: Index, start: Index) -> Expr:
        """Return what `products` keeps of a vector of a tile, whose filters are from `start` on."""
        return sums

    def multiply(self, tiles: tuple[Index, Index], panel: Index, size: int) -> None:
        """Multiply the patches by one panel, of which `size` filters exist:

        for point, tile of patches:
            for channel: sums += patches[point, tile, channel] × weights[panel, point, channel]
            store the sums to products[point, tile]
        """
        plan, lanes = self.plan, self.lanes
        channel = let(panel // plan.bundle_panels * plan.depth)
        lookahead = plan.blocks.lookahead(plan.width)
        with serial(plan.points) as point, serial(*tiles) as tile:
            slot = let((tile - tiles[0]) * plan.height)
            start = let(plan.patch_word(point, slot, channel))
            for count in loops.tile_sizes(tile, plan.patches, plan.height):
                sums = self.new_tile(known_or(count, plan.height), ceil_div(size, lanes))
                rows = rt.rows_up_to(count, plan.height)
                sums.accumulate(
                    self.patches,
                    [start + row * (plan.channels // plan.step) for row in rows],
                    ((plan.depth // plan.step, 1),),
                    self.weights,
                    let(plan.filter_word(panel, point, 0)),
                    plan.width,
                    unroll=plan.unroll,
                    ahead=lookahead(tile - tiles[0]),
                )
                for row, vector in sums.cells():
                    own = sums.get(row, vector), point, slot + row, panel, vector * lanes
                    at = point * plan.product_plane + (slot + row) * plan.width + vector * lanes
                    loops.store(self.products, at, self.as_product(*own), lanes)

    def results(self, slot: Index, size: int) -> Iterator[tuple[Index, Index, Index, Expr]]:
        """for vector of the panel: transform it back, giving each (y, x, first filter, value)"""
        plan = self.plan
        for start, lanes in loops.tiles(size, self.lanes):

            def column(x: Index, start: Index = start, lanes: int = lanes) -> list[Expr]:
                points = (y * plan.side + x for y in range(plan.side))
                places = (each * plan.product_plane + slot * plan.width + start for each in points)
                return [let(loops.load(self.products, each, lanes)) for each in places]

            for y, x, value in transform(plan.matrices[2], column, lanes, self.products_dtype):
                yield y, x, start, value
