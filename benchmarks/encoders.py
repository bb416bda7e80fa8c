#!/usr/bin/env python3
"""Times pretrained encoders beside their peers. docs/performance_encoders.md has the method."""

import argparse
import contextlib
import functools
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch.nn import functional

import lodflow as lf
from lodflow import layers, ops
from lodflow.encoders import Encoder

Call = Callable[[], Any]
Sentences = list[list[str]]
Array = NDArray[Any]
Run = Callable[[dict[str, Array]], Array]

BATCHES = 4


def seconds(calls: Mapping[str, Call], turns: int, rest: float = 0) -> dict[str, float]:
    """Medians. The calls take turns, and may `rest` until the last one's threads are asleep."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(turns + 1):
        for name, call in calls.items():
            time.sleep(rest)
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(own[1:]) for name, own in times.items()}


def read(file: Path) -> tuple[Sentences, Sentences]:
    blocks = [list(map(str.split, x.splitlines())) for x in file.read_text().strip().split("\n\n")]
    return [[x[0] for x in block] for block in blocks], [[x[2] for x in block] for block in blocks]


def padded(run: Run, tokenizer: Callable[..., Any], texts: list[str]) -> Array:
    """Normalized means, from batches of 32 that are sorted by their number of tokens."""
    ids = tokenizer(texts)["input_ids"]
    order, rows = np.argsort(list(map(len, ids))), np.empty((len(texts), 384), np.float32)
    for chosen in np.array_split(order, range(32, len(texts), 32)):
        mask = np.arange(len(ids[chosen[-1]])) < np.array([len(ids[i]) for i in chosen])[:, None]
        tokens = np.zeros(mask.shape, np.int64)
        tokens[mask] = np.concatenate([ids[i] for i in chosen])
        feeds = {"input_ids": tokens, "attention_mask": mask * 1, "token_type_ids": tokens * 0}
        rows[chosen] = (mask[:, None].astype(np.float32) @ run(feeds))[:, 0]
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return rows


def onnx_peers(file: Path, threads: int) -> Iterator[tuple[str, Run]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    yield f"ONNX Runtime, {file.name}", lambda feeds: session.run(None, feeds)[0]
    with contextlib.suppress(ModuleNotFoundError):
        import openvino

        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        compiled = openvino.Core().compile_model(file, "CPU", settings)
        yield f"OpenVINO, {file.name}", lambda feeds: compiled(feeds)[0]


def encode(options: argparse.Namespace) -> None:
    texts = [" ".join(words) for words in read(options.data)[0]][: options.texts]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    module = transformers.AutoModel.from_pretrained(options.model).requires_grad_(False)
    peers: dict[str, Run] = {
        "PyTorch": lambda x: module(**{k: torch.from_numpy(v) for k, v in x.items()})[0].numpy()
    }
    for file in options.onnx:
        peers.update(onnx_peers(file, options.threads))
    calls: dict[str, Call] = {}
    for precision in ("float32", "bfloat16", "int8"):
        encoder = Encoder(options.model, precision=precision, threads=options.threads)
        calls[f"lodflow, {precision}"] = functools.partial(encoder.encode, texts, progress=False)
    calls |= {name: functools.partial(padded, run, tokenizer, texts) for name, run in peers.items()}
    exact = calls["PyTorch"]()
    for name, median in seconds(calls, options.turns, rest=0.1).items():
        cosine = (calls[name]() * exact).sum(1).min()
        print(f"{name:<40}{median * 1e3:>9,.1f} ms, least cosine {cosine:.4f}")


def fine_tune(options: argparse.Namespace) -> None:
    words, tags = read(options.data)
    labels = sorted({tag for own in tags for tag in own})
    chosen = np.random.default_rng(0).permutation(len(words))[: BATCHES * 32].reshape(BATCHES, 32)
    batches = [([words[i] for i in own], [tags[i] for i in own]) for own in chosen]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)

    def ours(precision: str) -> Call:
        settings = {"task": "tag", "labels": labels, "threads": options.threads}
        encoder = Encoder(options.model, options.place, precision, **settings)
        trainer = lf.Trainer(encoder.model, encoder.loss, "adamw", 1e-5)
        return lambda: [trainer.step(encoder.tokenize(*batch)) for batch in batches]

    def theirs(autocast: bool) -> Call:
        module = transformers.AutoModelForTokenClassification.from_pretrained(
            options.model,
            dtype=torch.float32,
            num_labels=len(labels),
        )
        optimizer = torch.optim.AdamW(
            module.to(options.place).train().parameters(), 1e-5, fused=True
        )

        def step(texts: Sentences, wanted: Sentences) -> object:
            feeds = tokenizer(texts, is_split_into_words=True, padding=True, return_tensors="pt")
            firsts = [{k: labels.index(tag) for k, tag in enumerate(own)} for own in wanted]
            ids = [[x.pop(k, -100) for k in feeds.word_ids(i)] for i, x in enumerate(firsts)]
            feeds["labels"] = torch.tensor(ids)
            with torch.autocast(options.place, torch.bfloat16, enabled=autocast):
                loss = module(**feeds.to(options.place)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return lambda: [step(*batch) for batch in batches]

    calls = {"lodflow, float32": ours("float32"), "transformers, float32": theirs(False)}
    if options.place != "cpu":
        calls |= {"lodflow, bfloat16": ours("bfloat16"), "transformers, bfloat16": theirs(True)}
    for name, median in seconds(calls, options.turns).items():
        print(f"{name:<40}{median / BATCHES * 1e3:>9,.2f} ms a step")


def our_layers(lengths: Array, width: int, depth: int, precision: str) -> list[Call]:
    count = itertools.count()

    def norm(x: lf.Var) -> lf.Var:
        gain, offset = (lf.parameter(f"norm{next(count)}", [width], k) for k in (1, 0))
        return ops.layer_norm(x, gain, offset)

    with lf.Program() as program:
        x = lf.input("x", [-1, width], lod_level=1)
        for _ in range(depth):
            q, k, v = (layers.Linear(width)(x) for _ in range(3))
            x = norm(x + layers.Linear(width)(ops.sequence_attention(q, k, v, num_heads=12)))
            x = norm(x + layers.Linear(width)(ops.gelu(layers.Linear(4 * width)(x))))
        lf.output("y", x)
    model = lf.Model(program, "cuda", precision=precision, results_on_device=True)

    def run(own: Array, rows: torch.Tensor) -> object:
        return model(x=lf.LoDTensor.from_lengths([own], rows))

    return [functools.partial(run, x, torch.randn(x.sum(), width, device="cuda")) for x in lengths]


def flash_layers(lengths: Array, width: int, depth: int) -> list[Call]:
    make = functools.partial(torch.nn.TransformerEncoderLayer, width, 12, 4 * width)
    stack = [make().to("cuda", torch.float16).requires_grad_(False) for _ in range(depth)]

    def run(x: torch.Tensor, offsets: torch.Tensor, longest: int) -> object:
        for layer in stack:
            mixer = layer.self_attn
            qkv = functional.linear(x, mixer.in_proj_weight, mixer.in_proj_bias)
            mixed = torch.ops.aten._flash_attention_forward(
                *qkv.view(len(x), 3, 12, -1).unbind(1),
                offsets,
                offsets,
                longest,
                longest,
                0,
                False,
                False,
            )[0]
            x = layer.norm1(x + mixer.out_proj(mixed.view(len(x), -1)))
            x = layer.norm2(x + layer.linear2(functional.gelu(layer.linear1(x))))
        return x

    calls: list[Call] = []
    for own in lengths:
        rows = torch.randn(own.sum(), width, device="cuda", dtype=torch.float16)
        offsets = torch.tensor([0, *own.cumsum()], device="cuda", dtype=torch.int32)
        calls.append(functools.partial(run, rows, offsets, int(own.max())))
    return calls


def captured(call: Call) -> Call:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return lambda: graph.replay()


def awaited(calls: list[Call]) -> None:
    for call in calls:
        call()
        torch.cuda.synchronize()


def gpu_layers(options: argparse.Namespace) -> None:
    def lengths_of(corpus: str, size: int) -> Array:
        file = Path(__file__).with_name(f"lengths-{corpus}.txt")
        return np.resize(np.loadtxt(file, np.int64), (BATCHES, size))

    workloads = {
        "minilm": (lengths_of("sentences", 64), 384, 6),
        "one-sentence": (lengths_of("sentences", 1), 384, 6),
        "bert-reviews": (np.minimum(lengths_of("reviews", 32), 1536) // 3, 768, 12),
    }
    for workload, sizes in workloads.items():
        steps = {
            f"lodflow, {precision}": our_layers(*sizes, precision)
            for precision in ("float16", "bfloat16")
        }
        steps["FlashAttention"] = flash_layers(*sizes)
        steps["FlashAttention, in a graph"] = list(map(captured, steps["FlashAttention"]))
        calls = {name: functools.partial(awaited, own * 5) for name, own in steps.items()}
        for name, median in seconds(calls, options.turns).items():
            print(f"{workload:<14}{name:<30}{median / BATCHES / 5 * 1e6:>9,.0f} us")


def start(options: argparse.Namespace) -> None:
    classes = {"lodflow.encoders": "Encoder", "sentence_transformers": "SentenceTransformer"}
    megabytes: dict[str, float] = {}

    def run(module: str) -> None:
        code = f"import {module} as m, sys; m.{classes[module]}(sys.argv[1]).encode(['A text.'])"
        code += "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        command = [sys.executable, "-c", code, options.model]
        megabytes[module] = (
            int(subprocess.run(command, check=True, capture_output=True).stdout) / 1024
        )

    calls = {module: functools.partial(run, module) for module in classes}
    for module, median in seconds(calls, options.turns).items():
        print(f"{module:<40}{median:>6.2f} s{megabytes[module]:>7,.0f} MB")


def main() -> None:
    works = {"encode": encode, "fine-tune": fine_tune, "layers": gpu_layers, "start": start}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=works)
    parser.add_argument("--data", type=Path, help="CoNLL-2000's test.txt")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--onnx", nargs="*", type=Path, default=[], help="the model's ONNX files")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--place", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    works[options.work](options)


if __name__ == "__main__":
    main()
