"""A user's own definitions, which the pickles in `nn/stored` name."""

import torch

import gatewise


class Subclass(torch.nn.GRU):
    pass


@gatewise.cell
def leaky(p, x, h, *, rate=0.5):
    return h + rate * (gatewise.ops.tanh(p.linear("ih", x) + p.linear("hh", h)) - h)
