"""Plays WAV files as live calls that come and go, and finds the speech in all with one model."""

import argparse
import random
import subprocess
import sys
import time
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import soundfile
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

import lodflow

RATE = 16000
# Silero VAD takes 512 new samples at a time, behind the 64 before them.
STEP, CONTEXT = 512, 64
SENTENCES = ["Hello?", "I am calling about my order.", "Could you say that again?", "Thank you."]


@dataclass
class Call:
    name: str
    frames: NDArray[np.float32]
    start: int  # In frames, as all times are.
    speech: list[float] = field(default_factory=list)


def silero(folder: Path) -> Path:
    """The model, from its authors' package."""
    if not (file := folder / "silero_vad.onnx").exists():
        download = ["download", "--quiet", "--no-deps", f"--dest={folder}", "silero-vad~=6.0"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with zipfile.ZipFile(max(folder.glob("silero_vad-*.whl"))) as wheel:
            file.write_bytes(wheel.read("silero_vad/data/silero_vad.onnx"))
    return file


def synthesized(folder: Path, count: int) -> list[Path]:
    """Calls in which eSpeak says a few sentences, with pauses."""
    draw, files = random.Random(0), [folder / f"call-{number}.wav" for number in range(count)]
    for file in files:
        pause = f'<break time="{draw.randint(500, 2500)}ms"/>'
        text = pause.join(draw.choices(SENTENCES, k=draw.randint(2, 5)))
        voice = f"en+{draw.choice('fm')}{draw.randint(1, 4)}"
        subprocess.run(["espeak-ng", "-m", "-v", voice, "-w", file, text], check=True)
    return files


def frames_of(file: Path) -> NDArray[np.float32]:
    channels, rate = soundfile.read(file, always_2d=True)
    count = len(channels) * RATE // rate
    samples = np.zeros(CONTEXT + max(-(-count // STEP), 1) * STEP, np.float32)
    if count:  # Cutting the spectrum resamples without aliasing.
        spectrum = np.fft.rfft(channels.mean(axis=1), norm="forward")
        samples[CONTEXT:][:count] = np.fft.irfft(spectrum, count, norm="forward")
    return sliding_window_view(samples, CONTEXT + STEP)[::STEP]


def serve(streams: lodflow.Streams, calls: list[Call]) -> None:
    """Each tick takes what has arrived of every call, which the network delays by a few frames."""
    draw, now = random.Random(0), 0
    waiting = dict(enumerate(calls))
    while waiting:
        now += 1
        live = {key: call for key, call in waiting.items() if call.start < now}
        chunks = [
            call.frames[len(call.speech) : max(now - call.start - draw.randint(0, 3), 0)]
            for call in live.values()
        ]
        results = streams(list(live), input=chunks, sr=RATE)["output"]
        for (key, call), chances in zip(live.items(), results.tolist(), strict=True):
            call.speech += chances
            if len(call.speech) == len(call.frames):
                streams.close([key])
                del waiting[key]


def plot(calls: list[Call], file: Path) -> None:
    figure = Figure(figsize=(9, 1 + 0.3 * len(calls)), layout="constrained")
    axes = figure.subplots()
    for row, call in enumerate(calls):
        seconds = (call.start + np.arange(len(call.speech))) * STEP / RATE
        level = np.abs(call.frames).max(axis=1)
        level *= 0.45 / max(level.max(), 1e-3)
        found = np.greater(call.speech, 0.5)
        axes.fill_between(
            seconds, row - 0.45, row + 0.45, where=found.tolist(), color="#a6dba0", lw=0
        )
        axes.fill_between(seconds, row - level, row + level, color="#333333", lw=0.4)
    axes.set_yticks(range(len(calls)), [call.name for call in calls], parse_math=False)
    axes.set(
        xlabel="Seconds",
        ylim=(len(calls) - 0.5, -0.5),
        title="The level of each call, and its speech in green",
    )
    figure.savefig(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: 24 calls spoken by espeak-ng")
    parser.add_argument("--model", type=Path, help="default: from the package silero-vad")
    parser.add_argument("--place", default="cpu")
    arguments = parser.parse_args()

    folder = Path("build/live_calls")
    folder.mkdir(parents=True, exist_ok=True)
    model = lodflow.load(arguments.model or silero(folder), arguments.place, threads=1)
    files, draw = arguments.files or synthesized(folder, 24), random.Random(0)
    calls = [Call(file.name, frames_of(file), draw.randrange(10 * RATE // STEP)) for file in files]

    start = time.perf_counter()
    serve(model.streams(state={"stateN": "state"}), calls)
    seconds = time.perf_counter() - start
    for call in calls:
        print(f"{call.name}: {np.mean(np.greater(call.speech, 0.5)):.0%} speech")
    audio = sum(len(call.frames) for call in calls) * STEP / RATE
    print(f"{audio:.0f} s of audio took {seconds:.2f} s on one thread")
    plot(calls, folder.with_suffix(".svg"))
    print(f"The plot is {folder.with_suffix('.svg')}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.SubprocessError, soundfile.SoundFileError, lodflow.Error) as error:
        sys.exit(str(error))
