"""Each of PyTorch's operators in a step, against PyTorch's own values and gradients."""

import math

import pytest

torch = pytest.importorskip("torch")

from scan_support import check, noise  # noqa: E402
from torch.nn import functional as F  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch_place")


def assigned(x, y):
    x = x.clone()
    x[:, 1:3] = y[:, :2]
    x[:, 4] += 1
    x[y > 0] = 2
    first = x[:, :2]
    x.mul_(y)
    return torch.cat([x, first], 1)


def selected(x, y):
    z, is_first = x.clone(), y[:, 0] > 0
    z[y > 0] = 1 / y[y > 0] - x[y > 0]
    z[x < 0] *= 3
    z[is_first] = y[is_first].tanh() * torch.arange(6)
    z[~is_first] += torch.arange(6)
    return z


def filled(x, y):
    rows = torch.zeros(x.shape[0], 8)
    rows[:, 1:7] = x
    total = x.new_ones(x.size(0), 6)
    scale = torch.ones(6)
    scale[1::2] = 3
    scale[:2] *= 2
    total += y * scale
    return torch.cat([rows, total, torch.zeros_like(x), torch.full((x.shape[0], 2), 3.0)], -1)


def without_gradients(x, y):
    with torch.no_grad():
        scale, view = x.exp(), y[:, :1]
    return x * scale + view * y + x.data * y.detach()


# Whole and half numbers, which have ties, and lie on the bends of these.
BENT = {
    "relu": lambda x, y: x.relu()
    + F.relu6(3 * y)
    + F.leaky_relu(x, 0.2)
    + F.prelu(y, y.new_ones(1) / 4),
    "clamp": lambda x, y: x.clamp(-1, 1) + y.clamp(min=0) + x.clamp_max(0.5) + y.clamp_min(-1),
    "clamp_tensor": lambda x, y: x.clamp(min=y) + 2 * x.clamp(max=y) + x.clip(y, y + 1),
    "maximum": lambda x, y: torch.maximum(x, y) + 3 * torch.min(x, y),
    "hard": lambda x, y: F.hardtanh(x) + F.hardsigmoid(3 * y) + F.hardswish(3 * x),
    "shrink": lambda x, y: F.hardshrink(x) + F.softshrink(y) + F.threshold(x, 1, 7),
    "elu": lambda x, y: F.elu(x, 2) + F.selu(y) + F.celu(x, 0.5),
    "abs": lambda x, y: x.abs() + x.sign() * y + F.softsign(y),
    "rounding": lambda x, y: x.round() * y + y.floor() + x.ceil() + x.trunc() + y.frac(),
    "remainder": lambda x, y: x % 1.5 + y.fmod(1.5) + x.div(1.5, rounding_mode="floor"),
    "comparisons": lambda x, y: (x < y) * x
    + (x <= y) * y
    + (x > 0)
    + (x >= 1) * 2
    + (x == y) * (y != 0),
    "logic": lambda x, y: x * ((x > 0) & ~(y > 0) | ((x < 1) ^ y.bool())) + torch.logical_and(x, y),
    "bool_sum": lambda x, y: x * ((x > 0) + (y > 0)) + (x > 0).sum(1, keepdim=True),
    "casts": lambda x, y: x.long() * y + (x > 0).float() + y.int().float(),
    "where": lambda x, y: torch.where(x > y, x * x, y) + x.masked_fill(y[:, :1] > 0, -3),
    "where_nan": lambda x, y: torch.where(x > 0, (x.detach()).log(), y)
    + torch.where(y > 0, 1.0, 0.0),
    "nan_to_num": lambda x, y: (x.detach() / y.detach()).nan_to_num(5, 6, 7) * x,
    "isfinite": lambda x, y: (x / y).isfinite() * x + (x / y).isnan() * y + (x / y).isinf(),
    "amax": lambda x, y: x.amax(1, keepdim=True) + y.amin(-1, keepdim=True) * x,
    "max": lambda x, y: x.max(1).values[:, None] + y.min(1, keepdim=True)[0] * x,
    "argmax": lambda x, y: F.one_hot(x.argmax(1), 6) * y + y.argmin(1, keepdim=True),
    "scatter": lambda x, y: y * torch.zeros_like(x).scatter_(1, x.argmax(1, keepdim=True), 1.0),
    "any": lambda x, y: x * (x > 1).any(1, keepdim=True) + (y > -2).all(1, keepdim=True),
    "norm": lambda x, y: (0 * x).norm(dim=1, keepdim=True) + y.norm(1, 1, True) + F.normalize(x),
    "lerp": lambda x, y: torch.lerp(x, y, 0.25) + x.lerp(y, 0.75) + x.lerp(y * y, y / 2),
    "logaddexp": lambda x, y: torch.logaddexp(x, y),
}

SMOOTH = {
    "arithmetic": lambda x, y: (2 - x) * y / 3 - 1 / (y * y + 1) + torch.add(-x, y, alpha=2),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=2) + torch.addcdiv(y, x, y.exp()),
    "powers": lambda x, y: x**2 + y**3 + x.exp() ** -0.5 + y.exp() ** 1.7 + 2**x + x.exp() ** y,
    "roots": lambda x, y: x.exp().sqrt() + y.exp().rsqrt() + y.exp().reciprocal() + x.square(),
    "logarithms": lambda x, y: x.exp2().log()
    + y.expm1().log1p()
    + x.exp().log2()
    + y.exp().log10(),
    "gates": lambda x, y: x.sigmoid().logit()
    + y.tanh().atanh()
    + F.logsigmoid(x)
    + F.tanhshrink(y),
    "smooth_relus": lambda x, y: F.silu(x) + F.mish(y) + F.softplus(x, 2, 1) + F.gelu(y),
    "gelu_tanh": lambda x, y: F.gelu(x, approximate="tanh") + y.erf(),
    "waves": lambda x, y: x.sin() + y.cos() + (x / 9).tan() + (5 * y).atan() + x.sinh() + y.cosh(),
    "error": lambda x, y: F.mse_loss(x, y, reduction="none"),
    "xlogy": lambda x, y: torch.xlogy(x, y.exp()),
    "sums": lambda x, y: x.sum(1, keepdim=True) * y + y.mean(-1).unsqueeze(1),
    "variance": lambda x, y: x.var(1, keepdim=True) + y.std(1, unbiased=False, keepdim=True) * x,
    "var_mean": lambda x, y: math.prod(torch.var_mean(x, 1, keepdim=True)) * y,
    "softmax": lambda x, y: x.softmax(1) + y.log_softmax(-1) + x.logsumexp(1, keepdim=True),
    "norms": lambda x, y: F.layer_norm(x, [6]) + F.rms_norm(y, [6]) + F.group_norm(x, 2),
    "cosine": lambda x, y: F.cosine_similarity(x, y).unsqueeze(1) * x,
    "heads": lambda x, y: (x.view(-1, 2, 3).softmax(-1) * y.view(-1, 2, 3).sum(2, True)).flatten(1),
    "glu": lambda x, y: F.glu(torch.cat([x, y], 1)),
    "split": lambda x, y: torch.cat([*x.split([1, 5], 1)[::-1], y.chunk(3, 1)[1], x[:, -2:]], 1),
    "stack": lambda x, y: torch.stack([x, y]).mean(0) + torch.stack([y, x], 1).unbind(1)[0],
    "roll": lambda x, y: x.roll(2, 1) + F.pad(y[:, :3], (1, 2), value=0.5) + y[:, :2].repeat(1, 3),
    "expand": lambda x, y: x[:, :1].expand_as(y) + y[:, 3, None].expand(-1, 6),
    "transposed": lambda x, y: (x.t() * y.T).permute(1, 0).contiguous(),
    "assigned": assigned,
    "selected": selected,
    "filled": filled,
    "without_gradients": without_gradients,
}

# A cell has none of these.
GENERAL = {
    "outer": lambda x, y: (x[:, :, None] * y.repeat(1, 2)[:, None]).tanh().sum(1),
    "bmm": lambda x, y: (x.view(-1, 2, 3) @ y.view(-1, 3, 2)).flatten(1),
    "einsum": lambda x, y: torch.einsum("bi,bj->bij", x, y).flatten(1),
    "bilinear": lambda x, y: F.bilinear(x, y, torch.arange(72.0).to(x).view(2, 6, 6).sin()),
    "stretched": lambda x, y: x.repeat(1, 5)[:, :, None].expand(-1, -1, 2).flatten(1),
    "cumsum": lambda x, y: x.softmax(1).cumsum(1) * y,
    "shuffle": lambda x, y: torch.cat([x, y] * 6, 1).flip(1)[:, ::2],
    "indices": lambda x, y: x[:, [3, 0, 0]] * y.index_select(1, torch.tensor([5, 1, 2])),
    "attention": lambda x, y: F.scaled_dot_product_attention(
        x.view(-1, 1, 2, 3), y.view(-1, 1, 2, 3), x.view(-1, 1, 2, 3)
    ).flatten(1),
}


def check_in_state(function, x, y, path):
    """The function lies on the way from one state to the next, so that it stays in the loop."""

    def step(state, rows):
        result = function(rows[0] + 0 * state[0], rows[1] + 0 * state[0])
        return (state[0] + result.sum(1, keepdim=True), result), result

    width = function(x[0], y[0]).shape[1]
    check(step, (noise(x.shape[1], 1), noise(x.shape[1], width)), (x, y), path=path)


@pytest.mark.parametrize("name", BENT)
def test_bends_and_ties(name):
    x, y = (torch.randint(-4, 5, (2, 3, 7, 6)) / 2).requires_grad_()
    check_in_state(BENT[name], x, y, "cell")


@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_functions(name):
    check_in_state(SMOOTH[name], noise(3, 7, 6), noise(3, 7, 6), "cell")


@pytest.mark.parametrize("name", GENERAL)
def test_what_runs_step_by_step(name):
    check_in_state(GENERAL[name], noise(3, 7, 6), noise(3, 7, 6), None)


def test_every_operator_has_a_second_derivative():
    from scan_support import assert_close, gradients, loop

    import lodflow.torch as lft

    x, y = noise(2, 2, 3, 6).double()
    for name, function in (BENT | SMOOTH | GENERAL).items():
        if name in ("attention", "hard", "norm"):
            continue  # PyTorch itself has none, or has NaN.

        def step(state, rows, function=function):
            return state, function(*rows).sin()

        def second(run, step=step):
            first = gradients(run(step, None, (x, y)), [x, y], create_graph=True)
            return first, gradients(first, [x, y], retain_graph=True)

        assert_close(second(lft.scan), second(loop), 1e-5)
