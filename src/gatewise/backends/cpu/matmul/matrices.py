"""Where a product's weights lie once they are packed. Sizes count floats."""

from dataclasses import replace
from typing import NamedTuple

from gatewise.backends.cpu.target import KernelConfig, Storage, round_up
from gatewise.graph.node import Node, Product

# The largest 8-bit weight.
WEIGHT_LEVELS = 127


class Matrix(NamedTuple):
    """A parameter as some products read it. Each group is its scales, if it has any, and then its panels."""

    weight: Node
    # With `rows` of 1.
    product: Product
    config: KernelConfig

    @classmethod
    def of(
        cls, weight: Node, product: Product, config: KernelConfig, storage: Storage | None = None
    ) -> "Matrix":
        return cls(weight, product._replace(rows=1), replace(config, storage=storage or config.storage))

    @property
    def pitch(self) -> int:
        return self.config.pitch(self.product.width)

    @property
    def slots(self) -> int:
        return self.config.slots(self.product.depth)

    @property
    def columns(self) -> int:
        return round_up(self.product.width, self.pitch)

    @property
    def scales_size(self) -> int:
        return self.columns * self.config.storage.is_scaled

    @property
    def group_size(self) -> int:
        return self.scales_size + -(-self.columns * self.slots // (1 + self.config.storage.is_scaled))

    @property
    def size(self) -> int:
        return self.product.groups * self.group_size

    def routine(self, name: str) -> str:
        """The symbol of a matrix routine for this storage."""
        return f"{name}.{self.config.storage}"

    @property
    def packer(self) -> str:
        return "pack_transposed" if self.product.transposed else "pack"
