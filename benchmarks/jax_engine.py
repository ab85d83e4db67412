"""The workloads as a JAX user would write them: channels last, `scan`, one jit, donated state."""

import jax
import jax.numpy as jnp
import optax
from workloads import LEARNING_RATES, MOMENTA, neighbours


def _shapes(kind, *sizes):
    """The parameters of one layer, under PyTorch's names and in its layouts."""

    def within(name, *layer):
        return {f"{name}.{key}": shape for key, shape in _shapes(*layer).items()}

    match kind, sizes:
        case "linear", (a, b):
            return {"weight": (b, a), "bias": (b,)}
        case "conv", (a, b, size, _):
            return {"weight": (b, a, size, size), "bias": (b,)}
        case "filter", (a, b, size, _, _, groups):
            return {"weight": (b, a // groups, size, size)}
        case "transposed", (a, b, size, _, _):
            return {"weight": (a, b, size, size)}
        case "skipgram", _:
            return {"words.weight": sizes, "contexts.weight": sizes}
        case "residual", (body, shortcut):
            return {
                key: shape
                for name, layers in (("body", body), ("shortcut", shortcut))
                for i, layer in enumerate(layers)
                for key, shape in within(f"{name}.{i}", *layer).items()
            }
        case "layernorm" | "batchnorm", (width,):
            return {"weight": (width,), "bias": (width,)}
        case "embedding", _:
            return {"weight": sizes}
        case "positions", _:
            return {"table.weight": sizes}
        case "lstm" | "gru", (width, hidden):
            rows = hidden * (4 if kind == "lstm" else 3)
            parts = {"ih": _shapes("linear", width, rows), "hh": _shapes("linear", hidden, rows)}
            return {
                f"cell.{key}_{part}_l0": shape
                for part in parts
                for key, shape in parts[part].items()
            }
        case "block", (width, _, hidden):
            norms = within("norm1", "layernorm", width) | within("norm2", "layernorm", width)
            attention = within("qkv", "linear", width, 3 * width) | within(
                "out", "linear", width, width
            )
            return (
                norms
                | attention
                | within("up", "linear", width, hidden)
                | within("down", "linear", hidden, width)
            )
    return {}


def _linear(p, x, name=""):
    return x @ p[name + "weight"] + p[name + "bias"]


def _convolve(x, weight, stride, padding, **options):
    layouts = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, weight, (stride,) * 2, [(padding,) * 2] * 2, dimension_numbers=layouts, **options
    )


def _sequence(p, x, trains, layers, name=""):
    for i, layer in enumerate(layers):
        start = f"{name}{i}."
        own = {key.removeprefix(start): p[key] for key in p if key.startswith(start)}
        x = _apply(own, x, trains, *layer)
    return x


def _norm(p, x, name="", axes=-1):
    centred = x - x.mean(axes, keepdims=True)
    scale = jax.lax.rsqrt((centred * centred).mean(axes, keepdims=True) + 1e-5)
    return centred * scale * p[name + "weight"] + p[name + "bias"]


def _block(p, x, heads):
    qkv = _linear(p, _norm(p, x, "norm1."), "qkv.").reshape(*x.shape[:2], 3, heads, -1)
    q, k, v = qkv.transpose(2, 0, 3, 1, 4)
    scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), q @ k.mT / q.shape[-1] ** 0.5, -jnp.inf)
    x = x + _linear(p, (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape), "out.")
    return x + _linear(p, jax.nn.gelu(_linear(p, _norm(p, x, "norm2."), "up.")), "down.")


def _recurrent(p, x, kind, hidden):
    def step(state, projected):
        h, c = state
        from_hidden = h @ p["cell.weight_hh_l0"] + p["cell.bias_hh_l0"]
        if kind == "lstm":
            i, f, g, o = jnp.split(projected + from_hidden, 4, -1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
        else:
            (xr, xz, xn), (hr, hz, hn) = jnp.split(projected, 3, -1), jnp.split(from_hidden, 3, -1)
            n = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
            h = n + jax.nn.sigmoid(xz + hz) * (h - n)
        return (h, c), h

    zeros = jnp.zeros((len(x), hidden), x.dtype)
    projected = x.swapaxes(0, 1) @ p["cell.weight_ih_l0"] + p["cell.bias_ih_l0"]
    return jax.lax.scan(step, (zeros, zeros), projected)[1].swapaxes(0, 1)


def _apply(p, x, trains, kind, *sizes):
    match kind:
        case "linear":
            return _linear(p, x)
        case "conv":
            return _convolve(x, p["weight"], sizes[3], sizes[2] // 2) + p["bias"]
        case "filter":
            return _convolve(x, p["weight"], *sizes[3:5], feature_group_count=sizes[5])
        case "transposed":
            size, stride, padding = sizes[2:]
            weight = p["weight"][::-1, ::-1].swapaxes(2, 3)
            return _convolve(x, weight, 1, size - 1 - padding, lhs_dilation=(stride,) * 2)
        case "batchnorm":  # spared the running statistics, which start as 0 and 1
            return _norm(p, x, axes=(0, 1, 2)) if trains else x * p["weight"] + p["bias"]
        case "residual":
            body = _sequence(p, x, trains, sizes[0], "body.")
            return body + _sequence(p, x, trains, sizes[1], "shortcut.")
        case "overlapping_pool":
            padding = [(0, 0), (1, 1), (1, 1), (0, 0)]
            return jax.lax.reduce_window(
                x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding
            )
        case "average":
            return x.mean((1, 2), keepdims=True)
        case "skipgram":
            return (p["words.weight"][x[:, :1]] * p["contexts.weight"][x[:, 1:]]).sum(-1)
        case "neighbours":
            return x[neighbours(*sizes)].mean(1)
        case "leaky_relu":
            return jax.nn.leaky_relu(x, 0.2)
        case "pool":  # not reduce_window, whose gradient is slow on a CPU
            n, h, w, c = x.shape
            return x[:, : h // 2 * 2, : w // 2 * 2].reshape(n, h // 2, 2, w // 2, 2, c).max((2, 4))
        case "flatten":
            return x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        case "embedding":
            return p["weight"][x]
        case "positions":
            return x + p["table.weight"]
        case "layernorm":
            return _norm(p, x)
        case "lstm" | "gru":
            return _recurrent(p, x, kind, sizes[1])
        case "block":
            return _block(p, x, sizes[1])
    return getattr(jax.nn, kind)(x)


def _own_layout(kind, weight):
    if weight.ndim == 4:
        return weight.transpose(2, 3, 1, 0)
    return weight if kind in ("embedding", "positions", "skipgram") else weight.T


def build(workload):
    jax.config.update("jax_enable_x64", workload.dtype == "float64")
    layers = workload.layers
    shapes = [_shapes(*layer) for layer in layers]
    weights = workload.weights(
        {f"{i}.{key}": own[key] for i, own in enumerate(shapes) for key in own}
    )
    params = {
        key: jax.device_put(_own_layout(layers[int(key.split(".")[0])][0], weight).copy())
        for key, weight in weights.items()
    }

    def model(params, x):
        x = x.transpose(0, 2, 3, 1) if x.ndim == 4 else x
        return _sequence(params, x, workload.trains, layers)

    def objective(params, x, t):
        if workload.loss != "burgers":
            return optax.softmax_cross_entropy_with_integer_labels(model(params, x), t).mean()
        first = jax.grad(lambda x: model(params, x).sum())
        u_xx = jax.grad(lambda x: first(x)[:, 0].sum())(x)[:, 0]
        u_x, u_t = first(x).T
        return ((u_t + model(params, x)[:, 0] * u_x - 0.01 * u_xx) ** 2).mean()

    if not workload.trains:
        infer = jax.jit(lambda params, x: model(params, x).mean())
        return lambda x, t: infer(params, x), jax.device_put

    lr = LEARNING_RATES[workload.optimizer]
    if workload.optimizer == "adam":
        optimizer = optax.adam(lr)
    else:
        optimizer = optax.sgd(lr, MOMENTA[workload.optimizer] or None)
    state, structure = jax.tree.flatten((params, optimizer.init(params)))

    def update(state, x, t):
        params, moments = structure.unflatten(state)
        loss, grads = jax.value_and_grad(objective)(params, x, t)
        updates, moments = optimizer.update(grads, moments)
        return jax.tree.leaves((optax.apply_updates(params, updates), moments)), loss

    update = jax.jit(update, donate_argnums=0)

    def step(x, t):
        nonlocal state
        state, loss = update(state, x, t)
        return loss

    return step, jax.device_put
