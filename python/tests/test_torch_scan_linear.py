"""Affine steps reach the parallel scan in whatever form their states have."""

import pytest

torch = pytest.importorskip("torch")

from scan_support import assert_close, check, each, gradients, loop, noise, tensors  # noqa: E402

import lodflow.torch as lft  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch_place")

LENGTHS = [70, 0, 3]
T, B = max(LENGTHS), len(LENGTHS)


def gates(*shape):
    """About a third of them are 0, and a third are 1."""
    return (torch.randn(T, B, *shape) + 0.5).clamp(0, 1).requires_grad_()


def complex_noise(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def real(tree):
    return each(lambda x: torch.view_as_real(x.resolve_conj()) if x.is_complex() else x, tree)


def check_ragged(step, state, inputs, weights=(), paths=("parallel scan",)):
    """Against a loop for each sequence, of which one is empty."""
    (report,) = lft.explain(step, state, inputs, lengths=LENGTHS)
    assert report.path in paths, str(report)
    lasts, outputs = lft.scan(step, state, inputs, lengths=LENGTHS)
    actual, expected = [], []
    for k, length in enumerate(LENGTHS):
        first = each(lambda x, k=k: x[k : k + 1], state)
        own = each(lambda x, k=k, n=length: x[:n, k : k + 1], (inputs, outputs))
        actual += [each(lambda x, k=k: x[k : k + 1], lasts), own[1] if length else None]
        expected += loop(step, first, own[0]) if length else [first, None]
    assert [x.dtype for x in tensors(actual)] == [x.dtype for x in tensors(expected)]
    assert_close(real(actual), real(expected))
    sources = [state, inputs, list(weights)]
    assert_close(*(real(gradients(real(x), sources)) for x in (actual, expected)), 1e-3)


@pytest.mark.parametrize(
    ("heads", "rows", "columns"), [(1, 2, 2), (1, 8, 40), (3, 4, 5), (2, 32, 9)]
)
@pytest.mark.parametrize("normalizes", [False, True])
def test_linear_attention(heads, rows, columns, normalizes):
    def step(state, inputs):
        q, k, v, gate = inputs
        memory = gate[..., None] * state[0] + k[..., None] * v[:, :, None]
        y = torch.einsum("bhk,bhkv->bhv", q, memory)
        if not normalizes:
            return (memory,), y
        norm = gate * state[1] + k
        return (memory, norm), y / (q * norm).sum(-1, keepdim=True).abs().clamp(min=1)

    state = noise(B, heads, rows, columns), noise(B, heads, rows)
    inputs = [noise(T, B, heads, size) for size in (rows, rows, columns)]
    check_ragged(step, state[: 1 + normalizes], (*inputs, gates(heads, rows)))


def test_a_running_mean_has_a_count_of_its_own():
    def step(state, inputs):
        total, count = (inputs[1] * x + y for x, y in zip(state, (inputs[0], 1), strict=True))
        return (total, count), total / count

    check_ragged(step, (noise(B, 40), noise(B, 1).abs()), (noise(T, B, 40), gates(1)))


def turned(real, imag, angle):
    return real * angle.cos() - imag * angle.sin(), real * angle.sin() + imag * angle.cos()


ROTATIONS = {
    "unbind": lambda h, angle: torch.stack(turned(*h.unbind(-1), angle), -1),
    "flip": lambda h, angle: (
        h * angle.cos()[..., None] + h.flip(-1) * torch.stack([-angle.sin(), angle.sin()], -1)
    ),
    "view_as_complex": lambda h, angle: torch.view_as_real(
        torch.view_as_complex(h) * torch.exp(1j * angle)
    ),
}


@pytest.mark.parametrize("width", [5, 40])
@pytest.mark.parametrize("name", ROTATIONS)
def test_pairs_on_the_last_axis(name, width):
    def step(h, inputs):
        x, angle, gate = inputs
        h = gate[..., None] * ROTATIONS[name](h, angle) + x
        return h, (h, h[..., 0])

    inputs = noise(T, B, width, 2), noise(T, B, width), gates(width)
    check_ragged(step, noise(B, width, 2), inputs)


@pytest.mark.parametrize("heads", [2, 30])
def test_each_head_has_two_halves(heads):
    def step(h, inputs):
        x, angle, gate = inputs
        h = gate * torch.cat(turned(*h.chunk(2, -1), angle), -1) + x
        return h, h

    inputs = noise(T, B, heads, 12), noise(T, B, heads, 6), gates(heads, 1)
    check_ragged(step, noise(B, heads, 12), inputs)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("width", [3, 40])
def test_a_linear_recurrent_unit(width, dtype):
    rate, angle = noise(2, width).to(dtype.to_real())
    b, c = complex_noise(6, width, dtype=dtype), complex_noise(4, width, dtype=dtype)

    def step(h, inputs):
        x, gate = inputs
        h = gate * torch.exp(-rate.exp() + 1j * angle) * h + x.to(dtype) @ b
        return h, (h, (h @ c.mH + h[:, :1] * c[:, 0].conj().exp()).real)

    inputs = each(lambda x: x.to(dtype.to_real()), (noise(T, B, 6), gates(1)))
    check_ragged(step, complex_noise(B, width, dtype=dtype), inputs, [rate, angle, b, c])


def test_a_complex_diagonal_state_space():
    rate, b, c = noise(34, 4), complex_noise(34, 4), complex_noise(34, 4)

    def step(h, x):
        h = torch.polar(rate.sigmoid(), rate) * h + b * x[..., None]
        return h, 2 * (c * h).sum(-1).real

    check_ragged(step, complex_noise(B, 34, 4), noise(T, B, 34), [rate, b, c])


def assigned(z, w):
    y = torch.zeros_like(z)
    y[:, :3], y[:, 3:] = z[:, 2:].conj(), w[:, :1]
    y.imag[:, 0] = 1
    return y


COMPLEX = {
    "assignments": assigned,
    "arithmetic": lambda z, w: (1 - z) * w - 2j * w + z.real - torch.addcmul(z, z, w, value=2),
    "quotients": lambda z, w: z / (w + 9) + (z + 9).reciprocal() + z / 2j + z / (2 + w.real**2),
    "conjugates": lambda z, w: z.conj() * w + w.conj().imag + z.conj_physical(),
    "a conjugate alone": lambda z, w: z.conj(),
    "parts": lambda z, w: torch.complex(z.imag, -w.real) * torch.polar(z.abs(), w.imag),
    "exp": lambda z, w: (-z).exp() + torch.full_like(z, 1 + 2j),
    "where": lambda z, w: torch.where(z.real > 0, w, 2j),
    "sums": lambda z, w: z.sum(1, keepdim=True) + w.mean(1, keepdim=True) * z,
    "moves": lambda z, w: torch.cat([z[:, :2], w[:, 2:].flip(1)], 1).roll(1, 1),
    "in place": lambda z, w: z.clone().mul_(w).add_(1j),
    "products": lambda z, w: (z[:, :, None] @ w[:, None]).sum(1),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_operators(name):
    def step(state, inputs):
        return state, COMPLEX[name](*inputs)

    inputs = complex_noise(T, B, 5), complex_noise(T, B, 5)
    check_ragged(step, None, inputs, paths=("whole batch", "step by step"))


def test_a_complex_step_that_is_not_affine():
    linear = torch.nn.Linear(30, 30, dtype=torch.complex64)

    def step(h, x):
        z = linear(h) + x
        h = z / (z.abs() + 1)
        return h, h.abs()

    state, x = complex_noise(B, 30), complex_noise(T, B, 30)
    check_ragged(step, state, x, linear.parameters(), paths=("step by step",))


def test_explain_says_why_an_affine_step_is_no_scan():
    weight = noise(8, 8)

    def step(h, x):
        h = h @ weight + x
        return h, h

    check(step, noise(B, 8), noise(4, B, 8), [weight])
    (report,) = lft.explain(step, noise(B, 8), noise(4, B, 8))
    assert report.obstacle.startswith("it mixes the elements of a state")
    assert report.obstacle_line.text == "h = h @ weight + x"
