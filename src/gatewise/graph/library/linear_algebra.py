"""Solves and factorisations of small matrices, written out as element-wise operations on their rows."""

from gatewise.graph import build
from gatewise.graph.functions import concat, positions, sqrt, where
from gatewise.graph.node import leaf
from gatewise.graph.ops import Op
from gatewise.graph.symbol import Symbol
from gatewise.graph.views import ShapeError, broadcast_shape, move_axis

MAX_SIZE = 32


def transposed(a: Symbol) -> Symbol:
    return a.moved(lambda node: move_axis(node, -1, -2))


def _product(a: Symbol, b: Symbol) -> Symbol:
    return Symbol(build.matmul(a.node, b.node))


def _size(a: Symbol) -> int:
    if a.shape[-1] > MAX_SIZE:
        raise ShapeError(f"matrices are solved up to size {MAX_SIZE}, not {a.shape[-1]}")
    return a.shape[-1]


def identity(size: int) -> Symbol:
    return 1.0 * (positions((size, size), 0) == positions((size, size), 1))


def _eliminated(a: Symbol, b: Symbol) -> tuple[Symbol, list[Symbol]]:
    """Gauss-Jordan elimination with partial pivoting: the solution, and factors of the determinant."""
    size, lead = _size(a), broadcast_shape([a.shape[:-2], b.shape[:-2]])
    matrix = concat([part.broadcast_to((*lead, *part.shape[-2:])) for part in (a, b)])
    rows, factors = [matrix[..., at : at + 1, :] for at in range(size)], []
    for at in range(size):
        # Exchanging rows pair by pair keeps everything element-wise.
        flips: Symbol | int = 1
        for other in range(at + 1, size):
            is_larger = abs(rows[other][..., at : at + 1]) > abs(rows[at][..., at : at + 1])
            rows[at], rows[other] = (
                where(is_larger, rows[other], rows[at]),
                where(is_larger, rows[at], rows[other]),
            )
            flips = flips * where(is_larger, -1, 1)
        pivot = rows[at][..., at : at + 1]
        factors.append((pivot * flips)[..., 0, 0])
        unit = rows[at] / pivot
        rows = [unit if own == at else row - row[..., at : at + 1] * unit for own, row in enumerate(rows)]
    return concat([row[..., size:] for row in rows], -2), factors


def inverse(a: Symbol) -> Symbol:
    """Its gradient is two products, not the way back through the elimination."""
    result = _eliminated(a.detach(), identity(a.shape[-1]))[0].detach()
    gradient = Symbol(leaf(Op.ARGUMENT, "gradient", result.shape)).reshape(result.shape)
    turned = transposed(result)
    share = -_product(_product(turned, gradient), turned)
    return Symbol(build.with_gradient(result.node, gradient.node.base, [a.node], [share.node]))


def solve(a: Symbol, b: Symbol) -> Symbol:
    return _product(inverse(a), b)


def determinant_factors(a: Symbol) -> list[Symbol]:
    return _eliminated(a, a[..., :1])[1]


def cholesky(a: Symbol) -> Symbol:
    """The lower factor, from the lower triangle. As in torch, the gradient is that for a symmetric matrix."""
    size, columns = _size(a), []
    lower = where(positions(a.shape, -1) <= positions(a.shape, -2), a, transposed(a))
    symmetric = 0.5 * (a + transposed(a))
    rest = lower.detach() + (symmetric - symmetric.detach())
    for at in range(size):
        column = rest[..., at : at + 1] / sqrt(rest[..., at : at + 1, at : at + 1])
        columns.append(where(positions(column.shape, -2) < at, 0, column))
        rest = rest - columns[-1] * transposed(columns[-1])
    return concat(columns)
