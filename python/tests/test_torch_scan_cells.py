"""Cells from papers, written as their users write them, against the Python loop."""

import math

import pytest

torch = pytest.importorskip("torch")

from scan_support import assert_close, check, gradients, loop, noise  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

import lodflow.torch as lft  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch_place")

T, B, D, H = 5, 3, 6, 8


class Cell(nn.Module):
    """Its state is so many tensors of width H."""

    states = 1
    path = "cell"

    def first_state(self):
        return noise(B, H) if self.states == 1 else tuple(noise(B, H) for _ in range(self.states))


class Stacked(Cell):
    states = 4

    def __init__(self):
        super().__init__()
        self.cells = nn.ModuleList([nn.LSTMCell(D, H), nn.GRUCell(H, H), nn.RNNCell(H, H)])
        self.head = nn.Sequential(nn.Linear(H, H), nn.GELU(), nn.Linear(H, 2))

    def forward(self, state, x):
        h, c = self.cells[0](x, state[:2])
        g = self.cells[1](h, state[2])
        r = self.cells[2](g, state[3])
        return (h, c, g, r), self.head(r)


class LayerNormLSTM(Cell):
    states = 2

    def __init__(self):
        super().__init__()
        self.w_ih, self.w_hh = nn.Parameter(noise(4 * H, D)), nn.Parameter(noise(4 * H, H))
        self.norm_i, self.norm_h, self.norm_c = map(nn.LayerNorm, [4 * H, 4 * H, H])

    def forward(self, state, x):
        h, c = state
        gates = self.norm_i(torch.mm(x, self.w_ih.t())) + self.norm_h(torch.mm(h, self.w_hh.t()))
        i, f, g, o = gates.chunk(4, 1)
        c = self.norm_c(torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g))
        h = torch.sigmoid(o) * torch.tanh(c)
        return (h, c), h


class Peephole(Cell):
    states = 2

    def __init__(self):
        super().__init__()
        self.gates, self.peep = nn.Linear(D + H, 4 * H), nn.Parameter(noise(3, H))

    def forward(self, state, x):
        h, c = state
        z = self.gates(torch.cat((x, h), dim=-1))
        i = torch.sigmoid(z[:, :H] + self.peep[0] * c)
        c = (
            torch.sigmoid(z[:, H : 2 * H] + self.peep[1] * c + 1.0) * c
            + i * z[:, 2 * H : 3 * H].tanh()
        )
        h = torch.sigmoid(z[:, 3 * H :] + self.peep[2] * c) * c.tanh()
        return (h, c), h


class SLSTM(Cell):
    """With exponential gates, a stabilizer, and a recurrent matrix for each head."""

    states = 4

    def __init__(self):
        super().__init__()
        self.w, self.r = nn.Linear(D, 4 * H), nn.Parameter(noise(2, H // 2, 2 * H) / 3)
        self.norm = nn.GroupNorm(2, H)

    def forward(self, state, x):
        h, c, n, m = state
        recurrent = torch.einsum("bhi,hio->bho", h.view(h.size(0), 2, -1), self.r)
        i, f, z, o = (self.w(x) + recurrent.reshape(h.size(0), -1)).chunk(4, -1)
        new_m = torch.max(F.logsigmoid(f) + m, i)
        i, f = torch.exp(i - new_m), torch.exp(F.logsigmoid(f) + m - new_m)
        c, n = f * c + i * torch.tanh(z), f * n.abs() + i
        h = torch.sigmoid(o) * c / n
        return (h, c, n, new_m), self.norm(h)


class MLSTM(Cell):
    """Its memory is a matrix for each head."""

    path = "parallel scan"

    def __init__(self):
        super().__init__()
        self.qkv, self.gates = nn.Linear(D, 3 * H), nn.Linear(D, 4)

    def first_state(self):
        return {"memory": noise(B, 2, 4, 4), "norm": noise(B, 2, 4)}

    def forward(self, state, x):
        q, k, v = self.qkv(x).view(x.shape[0], 3, 2, 4).unbind(1)
        i, f = self.gates(x).sigmoid().unsqueeze(-1).chunk(2, 1)
        memory = f[..., None] * state["memory"] + i[..., None] * (v.unsqueeze(-1) @ k.unsqueeze(-2))
        norm = f * state["norm"] + i * k / math.sqrt(4)
        scale = (norm * q).sum(-1, keepdim=True).abs().clamp(min=1.0)
        return {"norm": norm, "memory": memory}, torch.einsum("bhij,bhj->bhi", memory, q) / scale


class MinGRU(Cell):
    path = "parallel scan"

    def __init__(self):
        super().__init__()
        self.both = nn.Linear(D, 2 * H)

    def forward(self, h, x):
        new, gate = self.both(x).chunk(2, dim=-1)
        h = torch.lerp(h, torch.where(new >= 0, new + 0.5, new.sigmoid()), gate.sigmoid())
        return h, h


class RGLRU(Cell):
    path = "parallel scan"

    def __init__(self):
        super().__init__()
        self.x, self.r, self.i = (nn.Linear(D, H) for _ in range(3))
        self.decay = nn.Parameter(noise(H))

    def forward(self, h, x):
        a = torch.exp(-8 * F.softplus(self.decay) * torch.sigmoid(self.r(x)))
        h = a * h + torch.sqrt(1 - a**2) * (torch.sigmoid(self.i(x)) * self.x(x))
        return h, h


class Mamba(Cell):
    path = "parallel scan"

    def __init__(self, channels=64, states=16):
        super().__init__()
        self.x, self.delta = nn.Linear(D, channels), nn.Linear(D, channels)
        self.bc, self.out = nn.Linear(D, 2 * states), nn.Linear(channels, H)
        self.log_a, self.skip = nn.Parameter(noise(channels, states)), nn.Parameter(noise(channels))

    def first_state(self):
        return noise(B, *self.log_a.shape)

    def forward(self, h, x):
        u, delta = F.silu(self.x(x)), F.softplus(self.delta(x))
        b, c = self.bc(x).chunk(2, -1)
        decay = torch.exp(torch.einsum("bd,dn->bdn", delta, -self.log_a.exp()))
        h = decay * h + torch.einsum("bd,bn->bdn", delta, b) * u[:, :, None]
        return h, self.out(torch.einsum("bdn,bn->bd", h, c) + self.skip * u)


class GatedLinearAttention(Cell):
    path = "parallel scan"

    def __init__(self):
        super().__init__()
        self.all = nn.Linear(D, 4 * 2 * 32)

    def first_state(self):
        return noise(B, 2, 32, 32)

    def forward(self, memory, x):
        q, k, v, gate = self.all(x).view(-1, 4, 2, 32).unbind(1)
        memory = gate.sigmoid().unsqueeze(-1) * memory + k.unsqueeze(-1) * v.unsqueeze(-2)
        return memory, (q.unsqueeze(-1) * memory).sum(-2).flatten(1)


class Mamba2(Cell):
    path = "parallel scan"

    def __init__(self):
        super().__init__()
        self.all, self.log_a = nn.Linear(D, 4 * 32 + 4 + 2 * 16), nn.Parameter(noise(4))

    def first_state(self):
        return noise(B, 4, 32, 16)

    def forward(self, h, x):
        u, delta, b, c = self.all(x).split([4 * 32, 4, 16, 16], -1)
        decay = torch.exp(-F.softplus(delta) * self.log_a.exp())
        drive = torch.einsum("bh,bn,bhp->bhpn", F.softplus(delta), b, u.view(-1, 4, 32))
        h = decay[..., None, None] * h + drive
        return h, torch.einsum("bn,bhpn->bhp", c, h)


class DiagonalStateSpace(Cell):
    path = "parallel scan"

    def __init__(self):
        super().__init__()
        self.input = nn.Linear(D, 32)
        self.a, self.b, self.c = (nn.Parameter(noise(32, 16)) for _ in range(3))

    def first_state(self):
        return noise(B, 32, 16)

    def forward(self, h, x):
        h = self.a.sigmoid() * h + self.b * self.input(x)[..., None]
        return h, (torch.einsum("bdn,dn->bd", h, self.c), h @ self.c[0], h.mT.tanh())


class DiscountedSum(Cell):
    path = "parallel scan"

    def first_state(self):
        return noise(B)

    def forward(self, total, x):
        total = x[:, 0] + 0.99 * total * (x[:, 1] > -1)
        return total, total


class LiGRU(Cell):
    def __init__(self):
        super().__init__()
        self.w, self.u = nn.Linear(D, 2 * H), nn.Linear(H, 2 * H, bias=False)
        self.norm = nn.BatchNorm1d(2 * H).eval()
        self.norm.running_mean.normal_()
        self.register_buffer("mask", torch.rand(B, H).round())

    def forward(self, h, x):
        a, z = (self.norm(self.w(x)) + self.u(h)).chunk(2, 1)
        h = z.sigmoid() * h + (1 - z.sigmoid()) * F.relu(a) * self.mask
        return h, h


class IndRNN(Cell):
    def __init__(self):
        super().__init__()
        self.w = nn.utils.parametrizations.weight_norm(nn.Linear(D, H))
        self.u, self.norm = nn.Parameter(noise(H)), nn.RMSNorm(H)

    def forward(self, h, x):
        h = F.relu(self.w(x) + self.u.clamp(-1, 1) * h, inplace=True)
        return h, self.norm(h)


class Antisymmetric(Cell):
    def __init__(self):
        super().__init__()
        self.a, self.v = nn.Parameter(noise(H, H)), nn.Parameter(noise(H, D))

    def forward(self, h, x):
        rotation = torch.matrix_exp((self.a - self.a.T) / 4) - 0.1 * torch.eye(H, device=h.device)
        h = h + 0.1 * torch.tanh(h @ rotation + (self.v @ x.T).T)
        return h, h


class CfC(Cell):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(D - 1 + H, 12)
        self.heads = nn.ModuleDict({name: nn.Linear(12, H) for name in ("g", "h", "a", "b")})

    def forward(self, h, x):
        elapsed, features = x[:, 0], x[:, 1:]
        z = 1.7159 * torch.tanh(0.666 * self.backbone(torch.cat([features, h], 1)))
        mix = torch.sigmoid(self.heads["a"](z) * elapsed.unsqueeze(1) + self.heads["b"](z))
        h = self.heads["g"](z).tanh() * (1.0 - mix) + mix * self.heads["h"](z).tanh()
        return h, h


class LTC(Cell):
    path = "step by step"

    def __init__(self):
        super().__init__()
        self.sense = nn.Linear(D, H + 2)
        self.mu, self.sigma, self.w = (nn.Parameter(noise(H + 2, H + 2)) for _ in range(3))

    def first_state(self):
        return noise(B, H + 2)

    def forward(self, v, x):
        for _ in range(3):
            active = F.softplus(self.w) * torch.sigmoid(self.sigma * (v.unsqueeze(-1) - self.mu))
            v = (v + self.sense(x) + torch.sum(active * self.mu, dim=1)) / (1 + active.sum(1))
        return v, v


class DreamerGRU(Cell):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(D + H, 3 * H, bias=False), nn.LayerNorm(3 * H, 1e-3))

    def forward(self, h, x):
        reset, candidate, update = torch.split(self.layers(torch.cat([x, h], -1)), [H] * 3, -1)
        update = torch.sigmoid(update - 1)
        h = update * torch.tanh(torch.sigmoid(reset) * candidate) + (1 - update) * h
        return h, h


class OneStepOfLayers(Cell):
    """As in reinforcement learning, where the state is reset between steps."""

    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(D, H, 2), nn.GRU(H, H, batch_first=True)

    def first_state(self):
        return [noise(B, 2, H), noise(B, 2, H), noise(B, H)]

    def forward(self, state, x):
        keep = (1.0 - (x[:, 0] > 1).float()).view(1, x.shape[0], 1)
        old = [(keep * part.transpose(0, 1)).contiguous() for part in state[:2]]
        y, new = self.lstm(x.unsqueeze(dim=0), old)
        y, g = self.gru(y.transpose(0, 1), state[2][None])
        return [*(part.transpose(0, 1) for part in new), g[0]], y[:, 0]


class ArcTangentSpike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, alpha):
        ctx.save_for_backward(x)
        ctx.alpha = alpha
        return (x > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return ctx.alpha / 2 / (1 + (math.pi / 2 * ctx.alpha * x).pow_(2)) * gradient.clone(), None


class BoxSpike(torch.autograd.Function):
    width = 0.5

    @staticmethod
    def forward(x, threshold):
        spikes = torch.zeros_like(x)
        spikes[x > threshold] = 1.0
        return spikes

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        x, threshold = ctx.saved_tensors
        passed = gradient.clone()
        passed[(x - threshold).abs() > BoxSpike.width] = 0
        return passed, -passed


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.neg() * 0.5


class Binarize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w):
        ctx.save_for_backward(w)
        return w.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() < 1)


class Spiking(Cell):
    states = 3

    def __init__(self):
        super().__init__()
        self.w, self.v = nn.Linear(D, H), nn.Parameter(noise(H, H))
        self.beta, self.threshold = nn.Parameter(torch.tensor(0.9)), nn.Parameter(torch.rand(H))

    def forward(self, state, x):
        first, second, spikes = state
        first = (
            self.beta.clamp(0, 1) * first + self.w(x) + F.linear(spikes, Binarize.apply(self.v) / 4)
        )
        spikes = ArcTangentSpike.apply(first - 1, 2.0)
        first -= spikes.detach()
        second = second / 2 + Reversal.apply(spikes) + spikes / 4
        fired = BoxSpike.apply(second, self.threshold)
        return (first, second * (1 - fired), spikes), fired


@pytest.mark.parametrize("kind", Cell.__subclasses__())
def test_cells_match_their_loops(kind):
    cell = kind()
    state = cell.first_state()
    if isinstance(state, dict):
        state = dict(reversed(state.items()))  # The order in which the step returns them.
    with torch.backends.cudnn.flags(enabled=False):  # It would round to TF32.
        check(cell, state, noise(T, B, D), cell.parameters(), cell.path)


@pytest.mark.parametrize("kind", [Mamba, Mamba2, GatedLinearAttention])
def test_a_matrix_state_is_not_saved_for_every_step(kind):
    cell, saved = kind(), []
    state = cell.first_state()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes), lambda _: None):
        lft.scan(cell, state, noise(320, B, D))
    assert 320 * state.nbytes / 16 < sum(saved) < 320 * state.nbytes * 0.75


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32])
def test_resets_of_episodes(dtype):
    cell = nn.LSTMCell(D, H)

    def step(state, inputs):
        x, done = inputs
        h = torch.where(done.bool().unsqueeze(-1), torch.zeros_like(state[0]), state[0])
        h, c = cell(x, (h, state[1] * (1 - done.float())[:, None]))
        return (h, c), h

    done = (torch.rand(T, B) < 0.3).to(dtype)
    check(step, (noise(B, H), noise(B, H)), (noise(T, B, D), done), cell.parameters())


def test_entity_aware_lstm_takes_static_inputs():
    gate, rest = nn.Linear(4, H), nn.Linear(D + H, 3 * H)

    def step(state, x, static):
        f, o, g = rest(torch.cat([state[0], x], 1)).chunk(3, 1)
        c = f.sigmoid() * state[1] + gate(static["basin"]).sigmoid() * g.tanh() * static["scale"]
        return (o.sigmoid() * c.tanh(), c), None

    weights = [*gate.parameters(), *rest.parameters()]
    static = {"basin": noise(B, 4), "scale": 0.5}
    check(step, (noise(B, H), noise(B, H)), noise(T, B, D), weights, static=static)


def test_attention_over_a_static_memory():
    cell, query = nn.GRUCell(D + H, H), nn.Linear(H, H)

    def step(h, x, static):
        memory, mask = static
        scores = torch.bmm(memory, query(h).unsqueeze(2)).squeeze(2).masked_fill(~mask, -math.inf)
        weights = scores.softmax(1)
        h = cell(torch.cat([x, (weights.unsqueeze(2) * memory).sum(1)], 1), h)
        return h, (h, weights)

    static = noise(B, 11, H), torch.arange(11) < torch.tensor([[11], [2], [5]])
    weights = [*cell.parameters(), *query.parameters()]
    check(step, noise(B, H), noise(T, B, D), weights, "step by step", static=static)


def test_integer_inputs_are_exact():
    table, cell = nn.Embedding(9, D, padding_idx=0), nn.GRUCell(D, H)

    def step(h, ids):
        x = table(ids[:, 0] % 9) + F.one_hot(ids[:, 0] % D, D) + table.weight[ids[:, 1] // 2**39]
        h = torch.where((ids[:, 1:] == 2**40 + 1), h, cell(x, h))
        return h, h

    ids = torch.randint(3, (T, B, 2)) + 2**40
    check(step, noise(B, H), ids, [table.weight, *cell.parameters()])


def test_integer_and_bool_states():
    def step(state, x):
        count, seen, total = state
        count = torch.where(x[:, 0] > 0, count + 1, count)
        return (count, seen | (x > 1), total + x * (count % 2)[:, None]), count

    state = torch.full((B,), 2**40), torch.zeros(B, D, dtype=torch.bool), noise(B, D)
    check(step, state, noise(T, B, D))


def test_a_custom_gradient_has_a_second_derivative():
    class Exponential(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = x.exp()
            ctx.save_for_backward(x, y)
            return y, x.floor()

        @staticmethod
        def backward(ctx, dy, dfloor):
            x, y = ctx.saved_tensors
            return 2 * dy * y + dfloor * x.sin()

    def step(h, x):
        y, floor = Exponential.apply(h.tanh() * x)
        return y + floor, y

    h, x = noise(B, H), noise(T, B, H)

    def second(run):
        first = gradients(run(step, h, x), [h, x], create_graph=True)
        return first, gradients(first, [h, x])

    check(step, h, x)
    assert_close(second(lft.scan), second(loop), 1e-3)


@pytest.mark.parametrize("on_weight", [False, True])
@pytest.mark.parametrize(
    "rule", [lambda g: g.clamp(-0.1, 0.1), lambda g: g.flip(-1), lambda g: g + 1]
)
def test_other_custom_gradients_run_as_the_loop(rule, on_weight):
    class Odd(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return rule(gradient)

    w = noise(H)

    def step(h, x):
        h = Odd.apply(w) * h + x if on_weight else Odd.apply(w * h + x)
        return h, h

    check(step, noise(B, H), noise(T, B, H), [w], "Python loop")
