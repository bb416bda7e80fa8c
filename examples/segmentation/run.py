"""Cuts Chinese text into words with Baidu's LAC model, as Fluid saved it, without Paddle."""

import argparse
import sys
from pathlib import Path

import lodflow


def read_pairs(path: Path) -> list[tuple[str, str]]:
    # Either side may be a space, or a character that `splitlines` takes for the end of a line.
    lines = path.read_text("utf-8-sig").split("\n")
    return [(left, right) for left, tab, right in (line.partition("\t") for line in lines) if tab]


class Segmenter:
    def __init__(self, folder: Path, place: str) -> None:
        self.model = lodflow.load(folder / "model", place)
        self.plain_forms = dict(read_pairs(folder / "conf/q2b.dic"))
        self.ids = {text: int(number) for number, text in read_pairs(folder / "conf/word.dic")}
        tags = read_pairs(folder / "conf/tag.dic")
        self.openers = {int(number) for number, tag in tags if tag.endswith(("B", "S"))}

    def id_of(self, character: str) -> int:
        return self.ids.get(self.plain_forms.get(character, character), self.ids["OOV"])

    def __call__(self, texts: list[str]) -> list[list[str]]:
        (tags,) = self.model(words=[list(map(self.id_of, text)) for text in texts]).values()
        return [self.cut(*pair) for pair in zip(texts, tags.tolist(), strict=True)]

    def cut(self, text: str, tags: list[int]) -> list[str]:
        pairs = zip(text, tags, strict=True)
        return "".join(" " + c if tag in self.openers else c for c, tag in pairs).split()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="LAC's seg_model, which holds model/ and conf/")
    parser.add_argument("texts", nargs="*", help="default: the lines of standard input, in UTF-8")
    parser.add_argument("--place", default="cpu")
    arguments = parser.parse_args()

    segment = Segmenter(arguments.folder, arguments.place)
    texts = arguments.texts or sys.stdin.buffer.read().decode("utf-8-sig").splitlines()
    for batch in lodflow.batches({"texts": texts}, max_tokens=4000):
        for words in segment(batch["texts"]):
            print(*words)


if __name__ == "__main__":
    try:
        main()
    except (OSError, UnicodeError, lodflow.Error) as error:
        sys.exit(str(error))
