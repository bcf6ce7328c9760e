"""Cells whose inputs and states are channels over a grid, such as a picture's pixels."""

from math import prod

from gatewise.graph.cell import cell
from gatewise.graph.functions import sigmoid, tanh
from gatewise.graph.library.convolution import convolve
from gatewise.graph.parameters import Parameters
from gatewise.graph.symbol import Symbol


@cell(state=("h", "c"), keep="f", write="i")
def convlstm(
    p: Parameters, x: Symbol, h: Symbol, c: Symbol, *, grid: tuple[int, ...] = (1, 1), kernel_size: int = 3
) -> tuple[Symbol, ...]:
    """Shi et al.

    (2015), Convolutional LSTM network, without peepholes. Values are (channels, *grid), flat.
    """
    if not (
        isinstance(grid, tuple) and grid and all(isinstance(n, int) and n > 0 for n in (*grid, kernel_size))
    ):
        raise ValueError(f"grid takes a tuple of sizes and kernel_size one, not {grid} and {kernel_size}")
    if any(value.shape[0] % prod(grid) for value in (x, h)):
        raise ValueError(
            f"input_size and hidden_size must each be channels times the grid's {prod(grid)} points"
        )
    # Further taps would meet nothing but padding.
    channels, taps = p.hidden_size // prod(grid), [min(kernel_size, 2 * size - 1) for size in grid]
    bounds = -((channels * prod(taps)) ** -0.5), (channels * prod(taps)) ** -0.5

    def convolved(name: str, value: Symbol) -> Symbol:
        value = value.reshape(-1, *grid)
        return convolve(value, p.parameter(f"weight_{name}", (4 * channels, value.shape[0], *taps), bounds))

    gates = convolved("ih", x) + convolved("hh", h)
    if p.bias:
        gates = gates + p.parameter("bias", 4 * channels, bounds).reshape(-1, *[1] * len(grid))
    i, f, g, o = gates.reshape(-1).chunk(4)
    i, f, g, o = p.show(i=sigmoid(i), f=sigmoid(f), g=tanh(g), o=sigmoid(o))
    c = f * c + i * g
    return o * tanh(c), c
