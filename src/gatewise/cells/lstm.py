"""Long short-term memory and its relatives. Gates are in torch's order: input, forget, candidate, output."""

import math

from gatewise.graph.cell import cell
from gatewise.graph.functions import exp, log_sigmoid, maximum, sigmoid, tanh, where
from gatewise.graph.parameters import Parameters
from gatewise.graph.symbol import Symbol


@cell(state=("h", "c"), keep="f", write="i")
def lstm(p: Parameters, x: Symbol, h: Symbol, c: Symbol) -> tuple[Symbol, ...]:
    """Gers, Schmidhuber and Cummins (2000), Learning to forget; in torch's form."""
    i, f, g, o = p.linear("ih", x, parts=4) + p.linear("hh", h, parts=4)
    i, f, g, o = p.show(i=sigmoid(i), f=sigmoid(f), g=tanh(g), o=sigmoid(o))
    c = f * c + i * g
    return o * tanh(c), c


@cell(state=("h", "c"))
def lstm1997(p: Parameters, x: Symbol, h: Symbol, c: Symbol) -> tuple[Symbol, ...]:
    """Hochreiter and Schmidhuber (1997), Long short-term memory. Nothing is forgotten."""
    i, g, o = p.linear("ih", x, parts=3) + p.linear("hh", h, parts=3)
    i, g, o = p.show(i=sigmoid(i), g=tanh(g), o=sigmoid(o))
    c = c + i * g
    return o * tanh(c), c


@cell(state=("h", "c"), keep="f", write="i")
def peephole(p: Parameters, x: Symbol, h: Symbol, c: Symbol) -> tuple[Symbol, ...]:
    """Gers and Schmidhuber (2000), Recurrent nets that time and count. The gates also see the memory."""
    i, f, g, o = p.linear("ih", x, parts=4) + p.linear("hh", h, parts=4)
    i, f = sigmoid(i + p.parameter("weight_ci") * c), sigmoid(f + p.parameter("weight_cf") * c)
    i, f, g = p.show(i=i, f=f, g=tanh(g))
    c = f * c + i * g
    o = p.show(o=sigmoid(o + p.parameter("weight_co") * c))
    return o * tanh(c), c


@cell(state=("h", "c"), write="i")
def cifg(p: Parameters, x: Symbol, h: Symbol, c: Symbol) -> tuple[Symbol, ...]:
    """Greff et al. (2017), LSTM: a search space odyssey. What is written replaces what is forgotten.

    With `proj_size` this is the keyboard model of Hard et al. (2018).
    """
    i, g, o = p.linear("ih", x, parts=3) + p.linear("hh", h, parts=3)
    i, f, g, o = p.show(i=sigmoid(i), f=1 - sigmoid(i), g=tanh(g), o=sigmoid(o))
    c = f * c + i * g
    return o * tanh(c), c


@cell(state=("h", "c"), keep="f", write="i")
def layernorm_lstm(p: Parameters, x: Symbol, h: Symbol, c: Symbol) -> tuple[Symbol, ...]:
    """Ba, Kiros and Hinton (2016), Layer normalization."""
    from_input = p.layer_norm("ih", p.linear("ih", x, parts=4, bias=False))
    i, f, g, o = from_input + p.layer_norm("hh", p.linear("hh", h, parts=4, bias=False))
    i, f, g, o = p.show(i=sigmoid(i), f=sigmoid(f), g=tanh(g), o=sigmoid(o))
    c = f * c + i * g
    return o * tanh(p.layer_norm("c", c)), c


@cell(state=("h", "c", "n", "m"), keep="forget")
def slstm(
    p: Parameters, x: Symbol, h: Symbol, c: Symbol, n: Symbol, m: Symbol, *, heads: int = 1
) -> tuple[Symbol, ...]:
    """Beck et al. (2024), xLSTM. An exponential input gate, with a normaliser n and a stabiliser m.

    A unit's gates see the past of its own head only.
    """
    i, f, g, o = p.linear("ih", x, parts=4) + p.linear("hh", h, parts=4, heads=heads)
    p.show(forget=sigmoid(f))
    # An empty memory must not set the scale, or a small first input gate would give 0 / 0.
    past = where(n == 0, -math.inf, log_sigmoid(f) + m)
    m = maximum(past, i)
    i, f, g, o = p.show(i=exp(i - m), f=exp(past - m), g=tanh(g), o=sigmoid(o))
    c, n = f * c + i * g, f * n + i
    return o * c / n, c, n, m
