"""sb3-contrib's RecurrentPPO on CartPole, in eight environments.

    pip install sb3-contrib

Apart from the width of the two LSTMs, the settings are its defaults. `accelerate` would gain
nothing here: wherever a batch has the start of an episode, the policy calls its LSTMs step by step.
"""

import argparse
from functools import partial

import torch
from comparison import Job, argument_parser, compare
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from torch import Tensor

import lodflow.torch as lft

State = tuple[Tensor, Tensor]


def swap(state: State) -> State:
    """An LSTM has its layers on axis 0 of a state, and a scan its sequences."""
    return state[0].transpose(0, 1), state[1].transpose(0, 1)


def scan_over_resets(
    features: Tensor, state: State, episode_starts: Tensor, lstm: torch.nn.LSTM
) -> tuple[Tensor, State]:
    """Stands in for the policy's loop, which clears the state wherever an episode starts."""

    def step(state: State, inputs: tuple[Tensor, Tensor]) -> tuple[State, Tensor]:
        (h, c), (x, start) = swap(state), inputs
        y, state = lstm(x[None], (h * (1 - start), c * (1 - start)))
        return swap(state), y[0]

    sequences = state[0].shape[1]
    x = features.reshape(sequences, -1, lstm.input_size).transpose(0, 1)
    starts = episode_starts.reshape(sequences, -1, 1).transpose(0, 1)
    state, y = lft.scan(step, swap(state), (x, starts))
    return y.transpose(0, 1).flatten(0, 1), swap(state)


def use_scan(policy: torch.nn.Module) -> None:
    policy._process_sequence = scan_over_resets


def make_job(args: argparse.Namespace) -> Job:
    environments = partial(make_vec_env, "CartPole-v1", n_envs=8, seed=args.seed)
    agent = RecurrentPPO(
        "MlpLstmPolicy",
        environments(),
        policy_kwargs={"lstm_hidden_size": args.width},
        seed=args.seed,
        device=args.device,
    )
    return Job(
        agent.policy,
        train=lambda: agent.learn(args.steps),
        score=lambda: evaluate_policy(agent, environments(), n_eval_episodes=16)[0],
    )


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=8192, help="in all environments together")
    parser.add_argument("--width", type=int, default=64)
    args = parser.parse_args()
    compare(partial(make_job, args), "mean return", {"scan": use_scan}, args.rounding)
