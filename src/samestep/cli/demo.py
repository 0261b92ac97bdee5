"""Train a small character-level GPT on real text."""

import argparse
import codecs
import hashlib
import math
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import samestep
from samestep import kernels
from samestep.cli import demo_plot
from samestep.cli.demo_training import train
from samestep.cli.gpt import Corpus, python_documentation

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, metavar="FILE", help="train on this text, not on Python's documentation")
    parser.add_argument("--workers", type=_at_least(1), default=2, metavar="N", help="default: %(default)s")
    parser.add_argument("--steps", type=_at_least(1), metavar="N", help="default: 600, or 150 with --plot")
    parser.add_argument("--directory", type=Path, metavar="DIR", help="the run's directory (default: one in runs/)")
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="train three times (on one worker, on --workers, and killed and resumed) and draw the losses",
    )


def run(args: argparse.Namespace) -> int:
    try:
        text = python_documentation() if args.text is None else read_text(args.text)
        Corpus.check(text)
        if args.plot is not None:
            return demo_plot.compare(text, args.workers, args.steps or 150, args.plot)
        steps = args.steps or 600
        # Named for what decides the result, so that another text or length starts afresh. The workers do not.
        directory = args.directory or Path("runs", f"demo-{steps}-{hashlib.sha256(text.encode()).hexdigest()[:8]}")
        samestep.launch(show, text, steps, directory, workers=args.workers)
        print(_what_next(args, steps, directory))
    except (OSError, ValueError, RuntimeError) as error:
        print(f"samestep demo: {error}", file=sys.stderr)
        return 1
    except SystemExit:
        print("Stopped. Run the same command to go on, with any number of --workers.", file=sys.stderr)
        raise
    return 0


def _what_next(args: argparse.Namespace, steps: int, directory: Path) -> str:
    """Commands that work as they are printed, from the working directory."""
    program = Path(sys.argv[0])
    command = "samestep" if shutil.which("samestep") == str(program) else _short(program)
    if program.name != "samestep":
        command = f"{_short(Path(sys.executable))} -m samestep"
    same = ("" if args.steps is None else f" --steps {steps}") + (
        "" if args.text is None else f" --text {_short(args.text)}"
    )
    run, other = _short(directory), _short(directory.with_name(f"{directory.name}-again"))
    script = f"{_short(Path(__file__))}{same}" + (f" --directory {run}" if args.directory else "")
    return (
        f"The run, with its checkpoints and its record of every step, is in {directory}. Try:\n\n"
        f"  # Sum it up.\n  {command} inspect {run}\n"
        f"  # Rerun its last steps on one worker, to the bit, and list the last one's samples.\n"
        f"  {command} replay --step {steps - 1} {script}\n"
        f"  # Train again on another number of workers, and compare every step.\n"
        f"  {command} demo{same} --workers {2 if args.workers == 1 else 1} --directory {other}\n"
        f"  {command} diff {run} {other}"
    )


def _short(path: Path) -> str:
    path = path.expanduser().absolute()
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))


def read_text(path: Path) -> str:
    """A text file in UTF-8, or in the encoding that its byte-order mark names, with any line ends."""
    data = path.expanduser().read_bytes()
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not {error.encoding} text (at byte {error.start}): save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} has zero bytes, so it is binary or unmarked UTF-16: save it as UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def show(text: str, steps: int, directory: Path) -> None:
    engine = samestep.Engine(seed=0, bitwise=True)
    corpus = Corpus(text)
    workers = "1 worker" if engine.world_size == 1 else f"{engine.world_size} workers"
    engine.print(f"Training a GPT on {len(text):,} characters, on {workers}. Ctrl-C saves and stops.")
    engine.print(f"AdamW kernel: {kernels.describe(engine.device)}")
    model, loss = train(engine, corpus, steps, directory)
    engine.print(f"Held-out loss: {loss:.4f} (guessing gives {math.log(len(corpus.alphabet)):.4f})")
    if engine.is_main:
        sample = model.generate(engine.to_device(corpus.held_out[0][0][:24]), 300)
        print(f"Sample:\n\n{corpus.decode(sample)}\n")


def _at_least(lowest: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}, not {text}")
        return int(text)

    return count


if __name__ == "__main__":  # as a script for `samestep replay`
    add_arguments(_parser := argparse.ArgumentParser())
    sys.exit(run(_parser.parse_args()))
