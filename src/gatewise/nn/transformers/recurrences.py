"""transformers' recurrences as scans. Each takes the arguments, and gives the types, of the library's
function.

Axes: B rows, T steps, D channels, H heads, G groups of heads, N keys, P values.
"""

from collections.abc import Callable
from functools import wraps
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gatewise.nn.scan import scan

Scan = Callable[..., tuple[Any, Any]]


def can_fuse(sequence: Tensor, keywords: dict[str, Any]) -> bool:
    """The library keeps other devices, packed sequences, and what TorchScript traces."""
    is_packed = keywords.get("seq_idx") is not None or keywords.get("cu_seqlens") is not None
    return sequence.is_cpu and sequence.numel() > 0 and not (is_packed or torch.jit.is_tracing())


def _as_forward(fused: Callable[..., Any]) -> Callable[..., Any]:
    """`fused`, which may return NotImplemented, as the `forward` of the library's wrapper of its function."""

    @wraps(fused)
    def forward(wrapper: torch.nn.Module, *args: Any, **keywords: Any) -> Any:
        tensors = [own for own in args if isinstance(own, Tensor)]
        result = (
            fused(scan, *args, **keywords) if tensors and can_fuse(tensors[0], keywords) else NotImplemented
        )
        # Called on any wrapper that the library knows, this would come back here.
        return type(wrapper).forward(None, *args, **keywords) if result is NotImplemented else result

    return forward


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _time_first(x: Tensor) -> Tensor:
    """(B, D, T) as (T, B, D)."""
    return _widened(x).permute(2, 0, 1)


def _grouped(x: Tensor, groups: int) -> Tensor:
    """(B, T, H, ...) as (T, B, G, H / G, ...).

    The library computes these in float32 whatever the model's type.
    """
    return x.float().transpose(0, 1).unflatten(2, (groups, -1))


@_as_forward
def causal_convolution(
    scan: Scan,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Any:
    """A depthwise convolution of (B, D, T), whose carry is the inputs that it still needs."""
    if activation not in (None, "silu", "swish"):
        return NotImplemented
    xs = _time_first(hidden_states.to(weight.dtype))
    taps, shift = weight.to(xs.dtype).T.contiguous(), None if bias is None else bias.to(xs.dtype)

    def step(window: list[Tensor], x: Tensor) -> tuple[list[Tensor], Tensor]:
        recent = [*window, x]
        y = taps[-1] * x if shift is None else taps[-1] * x + shift
        for tap in range(len(taps) - 1):
            y = y + taps[tap] * recent[tap * dilation]
        return recent[1:], functional.silu(y) if activation else y

    window = [xs.new_zeros(xs.shape[1:])] * ((len(taps) - 1) * dilation)
    return scan(step, window, xs)[1].permute(1, 2, 0).to(hidden_states.dtype)


@_as_forward
def mamba_scan(
    scan: Scan,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
    **kwargs: Any,
) -> Any:
    """Mamba's selective scan of (B, D, T). The state is (B, D, N)."""
    xs = [None if own is None else _time_first(own) for own in (hidden_states, dt, B, C, z)]
    rates = A.T.contiguous()

    def step(state: Tensor, x: list[Any]) -> tuple[Tensor, Tensor]:
        u, dt, b, c, gate = x
        dt = dt if delta_bias is None else dt + delta_bias
        dt = functional.softplus(dt) if delta_softplus else dt
        state = torch.exp(dt[:, None] * rates) * state + b[..., None] * (dt * u)[:, None]
        y = (state * c[..., None]).sum(1)
        y = y if D is None else y + D * u
        return state, y if gate is None else y * functional.silu(gate)

    state, ys = scan(step, _widened(hidden_states.new_zeros(len(hidden_states), *rates.shape)), xs)
    return (ys.permute(1, 2, 0), state.mT.contiguous()) if return_last_state else ys.permute(1, 2, 0)


_mamba_scan = unwrap(mamba_scan)


@_as_forward
def mamba_layer_scan(
    scan: Scan,
    module: Any,
    hidden_states: Tensor,
    time_step: Tensor,
    B: Tensor,
    C: Tensor,
    gate: Tensor,
    cache: Any,
    **kwargs: Any,
) -> Any:
    """Without a cache, the library's way to its scan only makes copies: an eighth of a training step."""
    if cache is not None:
        return NotImplemented
    rates, bias = -module.A_log.float().exp(), module.dt_proj.bias
    bias = None if bias is None else bias.float()
    return _mamba_scan(scan, hidden_states, time_step, rates, B.mT, C.mT, module.D.float(), gate, bias, True)


@_as_forward
def mamba2_scan(
    scan: Scan,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
    **kwargs: Any,
) -> Any:
    """Mamba-2's scan of (B, T, H, P), with B and C of (B, T, G, N). The state is (B, H, P, N)."""
    (rows, _, heads, size), (groups, keys) = hidden_states.shape, B.shape[2:]
    dt = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    dt = (functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit).float()
    skip = None if D is None else D.float().reshape(groups, -1, 1)

    def step(S: Tensor, x: list[Tensor]) -> tuple[Tensor, Tensor]:
        u, dt, decay, b, c = x
        S = decay[..., None, None] * S + b[..., None] * (dt[..., None] * u)[..., None, :]
        y = (S * c[..., None]).sum(-2)
        return S, y if skip is None else y + skip * u

    xs = [_grouped(own, groups) for own in (hidden_states, dt, torch.exp(dt * A.float()), B, C)]
    S = xs[0].new_zeros(rows, heads, keys, size) if initial_states is None else initial_states.float().mT
    S, ys = scan(step, S.unflatten(1, (groups, -1)), xs)
    output = ys.flatten(2, 3).transpose(0, 1).contiguous()
    return (output, S.flatten(1, 2).mT.contiguous()) if return_final_states else output


@_as_forward
def gated_delta_rule(
    scan: Scan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule on queries and keys of (B, T, G, N) and values of (B, T, H, P)."""
    (rows, _, heads, size), (groups, keys) = value.shape, key.shape[2:]

    def step(S: Tensor, x: list[Tensor]) -> tuple[Tensor, Tensor]:
        q, k, v, log_decay, share = x
        if use_qk_l2norm_in_kernel:
            q, k = (own * torch.rsqrt((own * own).sum(-1, keepdim=True) + 1e-6) for own in (q, k))
        S = log_decay.exp()[..., None, None] * S
        S = S + k[..., None] * (share[..., None] * (v - (S * k[..., None]).sum(-2)))[..., None, :]
        return S, (S * q[..., None]).sum(-2) * keys**-0.5

    xs = [_grouped(own, groups) for own in (query, key, value, g, beta)]
    S = xs[0].new_zeros(rows, heads, keys, size) if initial_state is None else initial_state.float()
    S, ys = scan(step, S.unflatten(1, (groups, -1)), xs)
    output = ys.flatten(2, 3).transpose(0, 1).contiguous().to(query.dtype)
    return output, S.flatten(1, 2) if output_final_state else None


def weighted_key_value(
    scan: Scan,
    time_decay: Tensor,
    time_first: Tensor,
    key: Tensor,
    value: Tensor,
    state: Any = None,
    return_state: bool = False,
) -> tuple[Tensor, list[Tensor] | None]:
    """RWKV-4's mean of (B, T, D) values under decaying weights exp(key), held relative to the largest."""
    keys, values = _widened(key).transpose(0, 1), _widened(value).transpose(0, 1)
    rate, bonus = time_decay.exp().to(keys.dtype), time_first.to(keys.dtype)

    def joined(carry: list[Tensor], past: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        largest = torch.maximum(past, k)
        old, new = torch.exp(past - largest), torch.exp(k - largest)
        return [old * carry[0] + new * v, old * carry[1] + new, largest]

    def step(carry: list[Tensor], x: tuple[Tensor, Tensor]) -> tuple[list[Tensor], Tensor]:
        total, weight, _ = joined(carry, carry[2], x[0] + bonus, x[1])
        return joined(carry, carry[2] - rate, *x), total / weight

    if state is None:
        init = [keys.new_full(keys.shape[1:], start) for start in (0.0, 0.0, -1e38)]
    else:
        # The caller overwrites these, and backward may need them.
        init = [own.to(keys.dtype, copy=True) for own in state]
    last, ys = scan(step, init, (keys, values))
    return ys.transpose(0, 1).to(key.dtype), last if return_state or state is not None else None
