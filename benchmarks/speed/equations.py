"""The cells as someone without gatewise would write them, once for torch and JAX.

Each takes `xp` (the functions), the parameters, and the input of all steps. It does what can be done for all
steps at once, and returns the initial state, the per-step values and the step function. A fourth result is
what remains to be done to the outputs of all steps.
"""


def _linear(p, name, x):
    product = x @ p[f"weight_{name}"].T
    return product + p[f"bias_{name}"] if f"bias_{name}" in p else product


def _norm(xp, p, name, x):
    return xp.layer_norm(x, p[f"gain_{name}"], p[f"shift_{name}"])


def _with_states(count):
    """For cells whose states are all (B, H) and whose input enters through weight_ih alone."""

    def wrap(update):
        def prepare(xp, p, x, size):
            def step(state, from_x):
                state = update(xp, p, from_x[0], *state)
                return state, state[0]

            from_x = _linear(p, "ih", x)
            from_x = _norm(xp, p, "ih", from_x) if "gain_ih" in p else from_x
            return (xp.zeros((x.shape[1], size)),) * count, (from_x,), step

        return prepare

    return wrap


@_with_states(1)
def rnn(xp, p, x, h):
    return (xp.tanh(x + _linear(p, "hh", h)),)


@_with_states(1)
def rnn_relu(xp, p, x, h):
    return (xp.relu(x + _linear(p, "hh", h)),)


@_with_states(1)
def indrnn(xp, p, x, h):
    return (xp.relu(x + p["weight_hh"] * h),)


@_with_states(2)
def lstm(xp, p, x, h, c):
    i, f, g, o = xp.split(x + _linear(p, "hh", h), 4)
    c = xp.sigmoid(f) * c + xp.sigmoid(i) * xp.tanh(g)
    return xp.sigmoid(o) * xp.tanh(c), c


@_with_states(2)
def lstm1997(xp, p, x, h, c):
    i, g, o = xp.split(x + _linear(p, "hh", h), 3)
    c = c + xp.sigmoid(i) * xp.tanh(g)
    return xp.sigmoid(o) * xp.tanh(c), c


@_with_states(2)
def peephole(xp, p, x, h, c):
    i, f, g, o = xp.split(x + _linear(p, "hh", h), 4)
    c = xp.sigmoid(f + p["weight_cf"] * c) * c + xp.sigmoid(i + p["weight_ci"] * c) * xp.tanh(g)
    return xp.sigmoid(o + p["weight_co"] * c) * xp.tanh(c), c


@_with_states(2)
def cifg(xp, p, x, h, c):
    i, g, o = xp.split(x + _linear(p, "hh", h), 3)
    c = c + xp.sigmoid(i) * (xp.tanh(g) - c)
    return xp.sigmoid(o) * xp.tanh(c), c


@_with_states(2)
def layernorm_lstm(xp, p, x, h, c):
    i, f, g, o = xp.split(x + _norm(xp, p, "hh", _linear(p, "hh", h)), 4)
    c = xp.sigmoid(f) * c + xp.sigmoid(i) * xp.tanh(g)
    return xp.sigmoid(o) * xp.tanh(_norm(xp, p, "c", c)), c


@_with_states(4)
def slstm(xp, p, x, h, c, n, m):
    i, f, g, o = xp.split(x + _linear(p, "hh", h), 4)
    past = xp.log_sigmoid(f) + m
    m = xp.maximum(past, i)
    i, f = xp.exp(i - m), xp.exp(past - m)
    c, n = f * c + i * xp.tanh(g), f * n + i
    return xp.sigmoid(o) * c / n, c, n, m


@_with_states(1)
def gru(xp, p, x, h):
    (xr, xz, xn), (hr, hz, hn) = xp.split(x, 3), xp.split(_linear(p, "hh", h), 3)
    n = xp.tanh(xn + xp.sigmoid(xr + hr) * hn)
    return (n + xp.sigmoid(xz + hz) * (h - n),)


def gru_cho(xp, p, x, size):
    gates, candidate = p["weight_hh"][: 2 * size].T, p["weight_hh"][2 * size :].T

    def step(state, from_x):
        (h,), (x_gates, x_candidate) = state, from_x
        r, z = xp.split(xp.sigmoid(x_gates + h @ gates), 2)
        h = h + z * (xp.tanh(x_candidate + (r * h) @ candidate) - h)
        return (h,), h

    from_x = _linear(p, "ih", x) + p["bias_hh"]
    return (xp.zeros((x.shape[1], size)),), (from_x[..., : 2 * size], from_x[..., 2 * size :]), step


@_with_states(1)
def mingru(xp, p, x, h):
    z, n = xp.split(x, 2)
    return (h + xp.sigmoid(z) * (n - h),)


def mamba(xp, p, x, size):
    rates, rank, states = -xp.exp(p["A_log"]), p["weight_dt"].shape[1], p["A_log"].shape[1]
    u = _linear(p, "ih", x)
    selected = _linear(p, "x", u)

    def step(state, item):
        u, dt, b, c = item
        h = xp.exp(dt[..., None] * rates) * state[0] + (dt * u)[..., None] * b[:, None]
        return (h,), (h * c[:, None]).sum(-1) + p["D"] * u

    dt = xp.softplus(_linear(p, "dt", selected[..., :rank]))
    return (xp.zeros((x.shape[1], size, states)),), (u, dt, *xp.split(selected[..., rank:], 2)), step


def lru(xp, p, x, size):
    radius, phase = xp.exp(-xp.exp(p["nu_log"])), xp.exp(p["theta_log"])
    a, b, gamma = radius * xp.cos(phase), radius * xp.sin(phase), (1 - radius**2) ** 0.5
    into_real, into_imaginary, skip = xp.split(_linear(p, "ih", x), 3)

    def step(state, item):
        real, imaginary = a * state[0] - b * state[1] + item[0], b * state[0] + a * state[1] + item[1]
        return (real, imaginary), xp.concatenate([real, imaginary], -1)

    def finish(states):
        y, gate = xp.split(_linear(p, "glu", _linear(p, "out", states) + skip), 2)
        return y * xp.sigmoid(gate)

    return (xp.zeros((x.shape[1], size)),) * 2, (gamma * into_real, gamma * into_imaginary), step, finish


def ltc(xp, p, x, size, unfolds=6):
    amounts = {name: xp.softplus(p[name]) for name in ("w", "sensory_w", "gleak", "cm")}

    def synapses(prefix, source):
        opened = amounts[f"{prefix}w"] * xp.sigmoid(
            p[f"{prefix}sigma"] * (source[..., None] - p[f"{prefix}mu"])
        )
        return (opened * p[f"{prefix}erev"]).sum(-2), opened.sum(-2)

    def step(state, item):
        (h,), (sensed, opened), capacitance = state, synapses("sensory_", item[0]), amounts["cm"] * unfolds
        for _ in range(unfolds):
            current, conductance = synapses("", h)
            driven = capacitance * h + amounts["gleak"] * p["vleak"] + current + sensed
            h = driven / (capacitance + amounts["gleak"] + conductance + opened + 1e-8)
        return (h,), h * p["output_w"] + p["output_b"]

    return (xp.zeros((x.shape[1], size)),), (x * p["input_w"] + p["input_b"],), step


@_with_states(1)
def cfc(xp, p, x, h):
    early, late, rate, offset = xp.split(
        _linear(p, "heads", 1.7159 * xp.tanh(0.666 * (x + _linear(p, "hh", h)))), 4
    )
    early = xp.tanh(early)
    return (early + xp.sigmoid(rate + offset) * (xp.tanh(late) - early),)
