"""NeuralHydrology's LSTM and EA-LSTM, which predict a river's flow from the weather before.

    pip install neuralhydrology

The data is the four basins of CAMELS in test/test_data/camels_us of the package's repository. The
models train on 2000 and 2001, and are scored on 2002.
"""

import argparse
import logging
import tempfile
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

import numpy as np
import torch
from comparison import Job, argument_parser, compare
from neuralhydrology.evaluation import get_tester
from neuralhydrology.modelzoo.ealstm import EALSTM
from neuralhydrology.training.basetrainer import BaseTrainer
from neuralhydrology.utils.config import Config
from torch import Tensor

import lodflow.torch as lft

State = tuple[Tensor, Tensor]
BASINS = ("01022500", "01547700", "02064000", "03015500")
SETTINGS = {
    "experiment_name": "comparison",
    "dataset": "camels_us",
    "forcings": "daymet",
    "dynamic_inputs": ["prcp(mm/day)", "srad(W/m2)", "tmax(C)", "tmin(C)", "vp(Pa)"],
    "static_attributes": ["elev_mean", "slope_mean", "area_gages2", "p_mean", "aridity"],
    "target_variables": ["QObs(mm/d)"],
    "train_start_date": "01/01/2000",
    "train_end_date": "31/12/2001",
    "test_start_date": "01/01/2002",
    "test_end_date": "31/12/2002",
    "predict_last_n": 1,
    "head": "regression",
    "output_activation": "linear",
    "initial_forget_bias": 3,
    "output_dropout": 0.4,
    "optimizer": "Adam",
    "loss": "NSE",
    "learning_rate": {0: 0.01, 13: 0.002},
    "scale_gradient_norm": 1,
    "num_workers": 0,
    "log_tensorboard": False,
    "verbose": 0,
}


def forward_by_scan(model: EALSTM, data: dict[str, Any]) -> dict[str, Tensor]:
    """The model's forward pass, with a scan over its own cell where it has a loop."""

    def step(state: State, weather: Tensor, input_gate: Tensor) -> tuple[State, State]:
        state = model._cell(weather, input_gate, state)
        return state, state

    weather, basin = model.embedding_net(data, concatenate_output=False)
    input_gate = model.input_gate(basin).sigmoid()
    zeros = torch.zeros_like(input_gate)
    _, states = lft.scan(step, (zeros, zeros), weather, static=input_gate)
    h, c = (state.transpose(0, 1) for state in states)
    return {"h_n": h, "c_n": c, **model.head(model.dropout(h))}


def use_scan(model: EALSTM) -> None:
    model.forward = MethodType(forward_by_scan, model)


def make_job(args: argparse.Namespace, scratch: str, model: str) -> Job:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    basins = folder / "basins.txt"
    basins.write_text("\n".join(BASINS))
    files = dict(
        data_dir=args.data, run_dir=folder, train_basin_file=basins, test_basin_file=basins
    )
    sizes = dict(model=model, hidden_size=args.width, seq_length=args.days)
    steps = dict(batch_size=args.batch, epochs=args.epochs, seed=args.seed, device=args.device)
    config = Config(SETTINGS | files | sizes | steps)
    trainer = BaseTrainer(config)
    trainer.initialize_training()
    tester = get_tester(config, config.run_dir, period="test", init_model=False)

    def score() -> float:
        results = tester.evaluate(save_results=False, metrics=["NSE"], model=trainer.model)
        return float(np.median([basin["1D"]["NSE"] for basin in results.values()]))

    return Job(trainer.model, trainer.train_and_validate, score)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("data", type=Path, help="the folder camels_us")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--days", type=int, default=90, help="of weather; the usual number is 365")
    parser.add_argument("--epochs", type=int, default=16)
    args = parser.parse_args()
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as scratch:
        job = partial(make_job, args, scratch)
        print("== LSTM", flush=True)
        compare(
            partial(job, "cudalstm"), "median NSE", {"accelerate": lft.accelerate}, args.rounding
        )
        print("== EA-LSTM", flush=True)
        compare(partial(job, "ealstm"), "median NSE", {"scan": use_scan}, args.rounding)
