"""Stanza's tagger, with LSTMs over characters and over words and a CRF, on CoNLL-2000's chunks.

    pip install stanza

The model has Stanza's default sizes and no pretrained vectors. Adam trains it, so that a short run
gets somewhere.
"""

import argparse
import logging
import random
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from unittest import mock

from comparison import Job, argument_parser, compare
from stanza import Document
from stanza.models import ner_tagger
from stanza.models.common.utils import set_random_seed
from stanza.models.ner.data import DataLoader
from stanza.models.ner.trainer import Trainer
from stanza.models.ner.utils import decode_from_bioes

import lodflow.torch as lft

OPTIONS = "--shorthand=en_conll2000 --no_pretrain --optim=adam --lr=0.003"


def read(path: Path) -> Document:
    texts = path.read_text().strip().split("\n\n")
    sentences = (map(str.split, text.splitlines()) for text in texts)
    return Document([[{"text": word, "ner": tag} for word, _, tag in rows] for rows in sentences])


def chunks(sentences: list[list[str]]) -> set[tuple[int, int, int, str]]:
    return {
        (number, chunk["start"], chunk["end"], chunk["type"])
        for number, tags in enumerate(sentences)
        for chunk in decode_from_bioes(tags)
    }


def f1(trainer: Trainer, test: DataLoader) -> float:
    """Stanza's own scorer takes quadratic time, which here is more than the training takes."""
    predicted = chunks([tags for batch in test for tags in trainer.predict(batch)])
    expected = chunks([[tags[0] for tags in sentence] for sentence in test.tags])
    return 200 * len(predicted & expected) / (len(predicted) + len(expected))


def make_job(args: argparse.Namespace, training: DataLoader, test: DataLoader) -> Job:
    set_random_seed(args.seed)
    trainer = Trainer(args=training.args, vocab=training.vocab, device=args.device)

    def train() -> None:
        for batch in islice(chain.from_iterable(repeat(training)), args.steps):
            trainer.update(batch)

    return Job(trainer.model, train, partial(f1, trainer, test))


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.txt and test.txt")
    parser.add_argument("--steps", type=int, default=70, help="an epoch has about 290")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    random.seed(args.seed)
    with mock.patch("torch.cuda.is_available", return_value=False):  # CUDA does not survive a fork.
        settings = ner_tagger.parse_args(OPTIONS.split())
    load = partial(DataLoader, batch_size=settings["batch_size"], args=settings)
    training = load(read(args.data / "train.txt"), max_batch_words=settings["max_batch_words"])
    test = load(read(args.data / "test.txt"), vocab=training.vocab, evaluation=True)
    changes = {"accelerate": lft.accelerate}
    compare(partial(make_job, args, training, test), "F1", changes, args.rounding)
