"""Recurrences with a matrix for each head: the step that a user writes, and the fastest chunked torch form.

Inputs are drawn as (time, batch, heads, ...). Each chunked form names the order of those axes that it takes.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

BATCH_FIRST, HEADS_FIRST = (1, 0, 2), (1, 2, 0)


class Recurrence(NamedTuple):
    draw: Callable
    step: Callable
    chunked: Callable
    order: tuple[int, int, int]
    # The axes of each carry beside (batch, heads). None is the matrix alone.
    ranks: tuple[int, ...] | None = None


def _vectors(shape, count):
    return [torch.randn(shape) for _ in range(count)]


def _unit(shape):
    return functional.normalize(torch.randn(shape), dim=-1)


def _in_chunks(chunk, *tensors):
    return [own.unflatten(2, (-1, chunk)) for own in tensors]


def mlstm_inputs(shape):
    return *_vectors(shape, 3), torch.randn(shape[:3]), torch.randn(shape[:3]) + 3


def mlstm_step(carry, x):
    (C, n, m), (q, k, v, i, f) = carry, x
    log_f = functional.logsigmoid(f) + m
    m = torch.maximum(log_f, i)
    f, i = torch.exp(log_f - m)[..., None], torch.exp(i - m)[..., None]
    C = f[..., None] * C + (i * k)[..., None] * v[..., None, :]
    n = f * n + i * k
    q = q * q.shape[-1] ** -0.5
    scale = torch.maximum((q * n).sum(-1).abs(), torch.exp(-m)) + 1e-6
    return (C, n, m), torch.einsum("bhk,bhkv->bhv", q, C) / scale[..., None]


def mlstm_chunked(q, k, v, i, f, chunk):
    from transformers.models.xlstm.modeling_xlstm import mlstm_chunkwise_native_autograd

    return mlstm_chunkwise_native_autograd(q, k, v, i, f, chunk_size=chunk)


def mamba2_inputs(shape):
    shared = (*shape[:2], 1, shape[3])
    return torch.randn(shape), functional.softplus(torch.randn(shape[:3]) - 3), *_vectors(shared, 2)


def _rates(heads):
    return -torch.arange(1.0, heads + 1)


def mamba2_step(S, inputs):
    x, dt, B, C = inputs
    decay = torch.exp(dt * _rates(dt.shape[-1]))
    S = decay[..., None, None] * S + (dt[..., None] * x)[..., None] * B[..., None, :]
    return S, (S * C[..., None, :]).sum(-1)


def mamba2_chunked(x, dt, B, C, chunk):
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    return mamba2_chunk_scan(x, dt, _rates(dt.shape[-1]), B, C, chunk)


def gated_deltanet_inputs(shape):
    log_decay = functional.logsigmoid(torch.randn(shape[:3]) + 3)
    return _unit(shape), _unit(shape), torch.randn(shape), log_decay, torch.rand(shape[:3])


def gated_deltanet_step(S, x):
    q, k, v, log_decay, beta = x
    S = S * log_decay.exp()[..., None, None]
    correction = (v - (S * k[..., None]).sum(-2)) * beta[..., None]
    S = S + k[..., None] * correction[..., None, :]
    return S, (S * (q * q.shape[-1] ** -0.5)[..., None]).sum(-2)


def gated_deltanet_chunked(q, k, v, log_decay, beta, chunk):
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    return torch_chunk_gated_delta_rule(q, k, v, log_decay, beta, chunk)[0]


def rwkv7_inputs(shape):
    removed, log_decay = _unit(shape), -0.606 * torch.sigmoid(torch.randn(shape) - 2)
    return *_vectors(shape, 3), log_decay, -removed, removed * torch.rand(shape)


def rwkv7_step(S, x):
    r, k, v, log_decay, a, b = x
    S = (
        S * log_decay.exp()[..., None, :]
        + (S @ a[..., None]) * b[..., None, :]
        + v[..., None] * k[..., None, :]
    )
    return S, (S @ r[..., None]).squeeze(-1)


def rwkv7_chunked(r, k, v, log_decay, a, b, chunk):
    """Within a chunk, decay is folded into the vectors, and a triangular solve gives what the state reads."""
    r, k, v, log_decay, a, b = _in_chunks(chunk, r, k, v, log_decay, a, b)
    total = log_decay.cumsum(-2)
    decay = total.exp()
    r, a, k, b = r * decay, a * (total - log_decay).exp(), k / decay, b / decay
    identity = torch.eye(chunk).expand(*a.shape[:-1], chunk)
    inverse = torch.linalg.solve_triangular(-(a @ b.mT), identity, upper=False, unitriangular=True)
    from_state, from_values = inverse @ a, (inverse @ (a @ k.mT).tril(-1)) @ v
    parts = (
        r,
        k,
        v,
        b,
        from_state,
        from_values,
        (r @ b.mT).tril(),
        (r @ k.mT).tril() @ v,
        decay[..., -1:, :].mT,
    )
    S, outputs = v.new_zeros(*v.shape[:2], k.shape[-1], v.shape[-1]), []
    for r, k, v, b, w, u, rb, within, kept in zip(*(own.unbind(2) for own in parts), strict=True):
        read = w @ S + u
        outputs.append(r @ S + rb @ read + within)
        S = kept * (S + b.mT @ read + k.mT @ v)
    return torch.cat(outputs, 2)


def gla_inputs(shape):
    return *_vectors(shape, 3), functional.logsigmoid(torch.randn(shape)) / 16


def gla_step(S, x):
    q, k, v, log_decay = x
    S = log_decay.exp()[..., None] * S + k[..., None] * v[..., None, :]
    return S, torch.einsum("bhk,bhkv->bhv", q, S)


def gla_chunked(q, k, v, log_decay, chunk):
    """Decay is folded into queries and keys: the fastest form, though it overflows under strong decay."""
    q, k, v, log_decay = _in_chunks(chunk, q, k, v, log_decay)
    decay = log_decay.cumsum(-2).exp()
    q, k = q * decay, k / decay
    parts = q, k, v, (q @ k.mT).tril() @ v, decay[..., -1:, :].mT
    S, outputs = v.new_zeros(*v.shape[:2], k.shape[-1], v.shape[-1]), []
    for q, k, v, within, kept in zip(*(own.unbind(2) for own in parts), strict=True):
        outputs.append(q @ S + within)
        S = kept * (S + k.mT @ v)
    return torch.cat(outputs, 2)


RECURRENCES = {
    "mlstm": Recurrence(mlstm_inputs, mlstm_step, mlstm_chunked, HEADS_FIRST, (2, 1, 0)),
    "mamba2": Recurrence(mamba2_inputs, mamba2_step, mamba2_chunked, BATCH_FIRST),
    "gated_deltanet": Recurrence(
        gated_deltanet_inputs, gated_deltanet_step, gated_deltanet_chunked, BATCH_FIRST
    ),
    "rwkv7": Recurrence(rwkv7_inputs, rwkv7_step, rwkv7_chunked, HEADS_FIRST),
    "gla": Recurrence(gla_inputs, gla_step, gla_chunked, HEADS_FIRST),
}
