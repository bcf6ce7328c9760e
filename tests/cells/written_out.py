"""Each built-in cell once more, in plain torch from its paper, and a loop that runs one row at a time.

A step takes the weights, one input vector and the states. It returns the output, the states and the gates.
"""

from types import SimpleNamespace

import torch
from torch import exp, sigmoid, tanh
from torch.nn.functional import conv2d, group_norm, layer_norm, linear, normalize, rms_norm, silu, softplus


def both(w, x, h):
    return linear(x, w.weight_ih, w.bias_ih) + linear(h, w.weight_hh, w.bias_hh)


def projected(w, h):
    return w.weight_hr @ h if hasattr(w, "weight_hr") else h


def rnn(w, x, h):
    h = tanh(both(w, x, h))
    return h, [h], {}


def rnn_relu(w, x, h):
    h = both(w, x, h).relu()
    return h, [h], {}


def indrnn(w, x, h):
    h = (linear(x, w.weight_ih, w.bias_ih) + w.weight_hh * h).relu()
    return h, [h], {}


def lstm(w, x, h, c):
    i, f, g, o = both(w, x, h).chunk(4)
    i, f, g, o = sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)
    c = f * c + i * g
    h = projected(w, o * tanh(c))
    return h, [h, c], {"i": i, "f": f, "g": g, "o": o}


def lstm1997(w, x, h, c):
    i, g, o = both(w, x, h).chunk(3)
    c = c + sigmoid(i) * tanh(g)
    h = sigmoid(o) * tanh(c)
    return h, [h, c], {"i": sigmoid(i), "g": tanh(g), "o": sigmoid(o)}


def peephole(w, x, h, c):
    i, f, g, o = both(w, x, h).chunk(4)
    i, f = sigmoid(i + w.weight_ci * c), sigmoid(f + w.weight_cf * c)
    c = f * c + i * tanh(g)
    o = sigmoid(o + w.weight_co * c)
    return o * tanh(c), [o * tanh(c), c], {"i": i, "f": f, "g": tanh(g), "o": o}


def cifg(w, x, h, c):
    i, g, o = both(w, x, h).chunk(3)
    c = torch.lerp(c, tanh(g), sigmoid(i))
    h = projected(w, sigmoid(o) * tanh(c))
    return h, [h, c], {"i": sigmoid(i), "f": sigmoid(-i), "g": tanh(g), "o": sigmoid(o)}


def layernorm_lstm(w, x, h, c):
    def norm(value, gain, shift):
        return layer_norm(value, value.shape, gain, shift)

    mixed = norm(w.weight_ih @ x, w.gain_ih, w.shift_ih) + norm(w.weight_hh @ h, w.gain_hh, w.shift_hh)
    i, f, g, o = mixed.chunk(4)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    h = sigmoid(o) * tanh(norm(c, w.gain_c, w.shift_c))
    return h, [h, c], {"i": sigmoid(i), "f": sigmoid(f), "g": tanh(g), "o": sigmoid(o)}


def slstm(w, x, h, c, n, m):
    size = w.weight_hh.shape[1]
    whole = torch.cat([torch.block_diag(*gate.split(size)) for gate in w.weight_hh.chunk(4)])
    i, f, g, o = (linear(x, w.weight_ih, w.bias_ih) + linear(h, whole, w.bias_hh)).chunk(4)
    forget, log_past = sigmoid(f), sigmoid(f).log() + m
    m = torch.maximum(log_past, i) if n.any() else i
    i, f = exp(i - m), exp(log_past - m) * n.any()
    c, n = f * c + i * tanh(g), f * n + i
    h = sigmoid(o) * c / n
    return h, [h, c, n, m], {"forget": forget, "i": i, "f": f, "g": tanh(g), "o": sigmoid(o)}


def by_head(state, *values):
    return [value.view(len(state), -1) for value in values]


def read(state, query):
    return torch.einsum("hkv,hk->hv", state, query)


def outer(a, b):
    return torch.einsum("hk,hv->hkv", a, b)


def mlstm(w, x, C, n, m):
    q, k, v, o = by_head(C, *linear(x, w.weight_ih, w.bias_ih).chunk(4))
    i, forget = linear(x, w.weight_i, w.bias_i), sigmoid(linear(x, w.weight_f, w.bias_f))
    q, new_m = q / q.shape[1] ** 0.5, torch.maximum(forget.log() + m, i)
    i, f, o = exp(i - new_m), forget * exp(m - new_m), sigmoid(o).flatten()
    C, n = f.view(-1, 1, 1) * C + i.view(-1, 1, 1) * outer(k, v), f.view(-1, 1) * n + i.view(-1, 1) * k
    h = read(C, q).T / (torch.maximum(torch.linalg.vecdot(n, q).abs(), exp(-new_m)) + 1e-6)
    h = layer_norm(h.T, h.shape[:1], eps=1e-6).flatten() * w.gain if hasattr(w, "gain") else h.T.flatten()
    return o * h, [C, n, new_m], {"forget": forget, "i": i, "f": f, "o": o}


def convlstm(w, x, h, c, grid=(1, 1)):
    both = torch.cat([x, h]).view(-1, *grid)
    i, f, g, o = conv2d(both, torch.cat([w.weight_ih, w.weight_hh], 1), w.bias, padding="same").view(4, -1)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    h = sigmoid(o) * tanh(c)
    return h, [h, c], {"i": sigmoid(i), "f": sigmoid(f), "g": tanh(g), "o": sigmoid(o)}


def gru(w, x, h):
    xr, xz, xn = linear(x, w.weight_ih, w.bias_ih).chunk(3)
    hr, hz, hn = linear(h, w.weight_hh, w.bias_hh).chunk(3)
    r, z = sigmoid(xr + hr), sigmoid(xz + hz)
    n = tanh(xn + r * hn)
    h = (1 - z) * n + z * h
    return h, [h], {"r": r, "z": z, "n": n}


def gru_cho(w, x, h):
    r, z, _ = sigmoid(both(w, x, h)).chunk(3)
    n = tanh(both(w, x, r * h).chunk(3)[2])
    h = (1 - z) * h + z * n
    return h, [h], {"r": r, "z": z, "n": n}


def mingru(w, x, h):
    z, n = linear(x, w.weight_ih, w.bias_ih).chunk(2)
    h = (1 - sigmoid(z)) * h + sigmoid(z) * n
    return h, [h], {"z": sigmoid(z), "n": n}


def mamba(w, x, h):
    u = linear(x, w.weight_ih, w.bias_ih)
    low, b, c = (w.weight_x @ u).split([w.weight_dt.shape[1], h.shape[1], h.shape[1]])
    dt = softplus(w.weight_dt @ low + w.bias_dt)
    h = exp(-torch.einsum("d,dn->dn", dt, w.A_log.exp())) * h + torch.outer(dt * u, b)
    return h @ c + w.D * u, [h], {"dt": dt, "B": b, "C": c}


def lru(w, x, real, imaginary):
    eigenvalues = exp(-w.nu_log.exp() + 1j * w.theta_log.exp())
    *into, skip = linear(x, w.weight_ih, w.bias_ih).chunk(3)
    gamma = (1 - eigenvalues.abs() ** 2 + 1e-12).sqrt()
    h = eigenvalues * torch.complex(real, imaginary) + gamma * torch.complex(*into)
    y = (torch.complex(*w.weight_out.chunk(2, 1)).conj() @ h).real + skip
    y, gate = linear(y, w.weight_glu, w.bias_glu).chunk(2)
    return y * sigmoid(gate), [h.real, h.imag], {"gate": sigmoid(gate)}


def mamba2(w, x, S):
    gate, u = silu(linear(x, w.weight_ih, w.bias_ih)).chunk(2)
    b, c = silu(linear(x, w.weight_bc, w.bias_bc)).chunk(2)
    dt, (u,) = softplus(linear(x, w.weight_dt, w.bias_dt)), by_head(S, u)
    decay = exp(-dt * w.A_log.exp())
    S = decay.view(-1, 1, 1) * S + outer(torch.outer(dt, b), u)
    y = (c @ S + w.D.view(-1, 1) * u).flatten() * gate
    return rms_norm(y, y.shape, w.gain, 1e-5), [S], {"dt": dt, "decay": decay, "B": b, "C": c}


def gated_deltanet(w, x, S):
    q, k, v, gate = by_head(S, *silu(linear(x, w.weight_ih, w.bias_ih)).chunk(4))
    q, k = (own * (own.square().sum(1, keepdim=True) + 1e-6).rsqrt() for own in (q, k))
    decay = exp(-softplus(linear(x, w.weight_dt, w.bias_dt)) * w.A_log.exp())
    beta, size = sigmoid(linear(x, w.weight_beta, w.bias_beta)), k.shape[1]
    transition = decay.view(-1, 1, 1) * (torch.eye(size) - beta.view(-1, 1, 1) * outer(k, k))
    S = transition @ S + beta.view(-1, 1, 1) * outer(k, v)
    y = rms_norm(read(S, q) / size**0.5, [size], w.gain, 1e-6) * gate
    return y.flatten(), [S], {"decay": decay, "beta": beta}


def rwkv7(w, x, S):
    (r, k, v), low = linear(x, w.weight_ih, w.bias_ih).chunk(3), (w.weight_low @ x).chunk(3)
    decay = exp(-(torch.e**-0.5) * sigmoid(linear(tanh(low[0]), w.weight_w, w.bias_w)))
    a, g = sigmoid(linear(low[1], w.weight_a, w.bias_a)), w.weight_g @ sigmoid(low[2])
    r, removed, k, v, kept, rate = by_head(S, r, k * w.k_k, k * torch.lerp(a**0, a, w.k_a), v, decay, a)
    S = (kept.diag_embed() - outer(rate * normalize(removed), normalize(removed))) @ S + outer(k, v)
    y = group_norm(read(S, r).view(1, -1), len(S), w.gain, w.shift, 64e-5)[0]
    return (y + read(outer(k * w.r_k, v), r).flatten()) * g, [S], {"w": decay, "a": a, "g": g}


def ltc(w, x, h, elapsed):
    x, capacitance, leak = x * w.input_w + w.input_b, softplus(w.cm) * 6 / elapsed, softplus(w.gleak)
    mu, sigma, reversal, weight = (
        torch.cat([getattr(w, f"sensory_{name}"), getattr(w, name)]) for name in ("mu", "sigma", "erev", "w")
    )
    for _ in range(6):
        opened = softplus(weight) * sigmoid(sigma * (torch.cat([x, h]).unsqueeze(1) - mu))
        h = capacitance * h + leak * w.vleak + (opened * reversal).sum(0)
        h = h / (capacitance + leak + opened.sum(0) + 1e-8)
    return h * w.output_w + w.output_b, [h], {}


def cfc(w, x, h, elapsed):
    backbone = 1.7159 * tanh(0.666 * (linear(x, w.weight_ih, w.bias_ih) + w.weight_hh @ h))
    early, late, rate, offset = linear(backbone, w.weight_heads, w.bias_heads).chunk(4)
    t = sigmoid(rate * elapsed + offset)
    h = tanh(early) * (1 - t) + tanh(late) * t
    return h, [h], {"early": tanh(early), "late": tanh(late), "t": t}


STEPS = {
    step.__name__: step
    for family in (
        (rnn, rnn_relu, indrnn),
        (lstm, lstm1997, peephole, cifg, layernorm_lstm, slstm, mlstm, convlstm),
        (gru, gru_cho, mingru),
        (lru, mamba, mamba2, gated_deltanet, rwkv7),
        (ltc, cfc),
    )
    for step in family
}


def weights_of(layer, suffix="_l0"):
    found = {name.removesuffix(suffix): p for name, p in layer.named_parameters() if name.endswith(suffix)}
    return SimpleNamespace(**found)


def run_row(step, w, x, states, inputs=(), reverse=False):
    """One row's outputs and final states, and its gates and states by step."""
    steps = {}
    for t in reversed(range(len(x))) if reverse else range(len(x)):
        steps[t] = _, states, _ = step(w, x[t], *states, *(value[t] for value in inputs))
    outputs, history, gates = zip(*(steps[t] for t in range(len(x))), strict=True)
    shown = [torch.stack([found[name] for found in gates]) for name in gates[0]]
    return torch.stack(outputs), states, shown + [torch.stack(parts) for parts in zip(*history, strict=True)]


def run(step, layer, x, hx, lengths, *inputs):
    """The output, the final states and the trace of a time-major batch, on the weights of `layer`."""

    def padded(rows):
        return torch.stack(
            [torch.cat([row, row.new_zeros(len(x) - len(row), *row.shape[1:])]) for row in rows], 1
        )

    finals, trace = [], []
    for depth in range(layer.num_layers):
        sides = []
        for reverse in (False, True)[: 1 + layer.bidirectional]:
            w, rows = weights_of(layer, f"_l{depth}{'_reverse' * reverse}"), []
            for row, length in enumerate(lengths):
                states = [state[len(finals), row] for state in (hx if isinstance(hx, tuple) else [hx])]
                rows.append(run_row(step, w, x[:length, row], states, [v[:, row] for v in inputs], reverse))
            outputs, states, shown = zip(*rows, strict=True)
            sides.append(padded(outputs).flatten(2))
            finals.append([torch.stack(parts) for parts in zip(*states, strict=True)])
            trace.append([padded(parts) for parts in zip(*shown, strict=True)])
        x = torch.cat(sides, -1)
    return x, [torch.stack(parts) for parts in zip(*finals, strict=True)], trace
