"""Check that a script takes the same steps on one worker, on several, and across a kill."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch

from samestep.cli.scripts import TOLERANCE_FP32, TOLERANCE_NARROW, ScriptError, add_script_arguments, check_script
from samestep.cli.verify_carried import lost_state, repeatable, reset_variables, unlike_state
from samestep.cli.verify_compare import Change, Difference, History, does_the_same_work, first_difference
from samestep.cli.verify_probe import START, Trial, read_records, read_warnings, run_script
from samestep.reporting import listing
from samestep.workers.launch import launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=int, default=2, metavar="N", help="how many to compare with one (default: 2)")
    parser.add_argument("--steps", type=int, default=20, metavar="N", help="stop each run after N steps (default: 20)")
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="T",
        help=f"the relative difference allowed between numbers of workers without bitwise=True "
        f"(default: {TOLERANCE_FP32}, or {TOLERANCE_NARROW} with 16-bit precision or narrow optimizer state)",
    )
    add_script_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 0 if all runs agree, 1 if they differ, and 2 if the script could not be tested."""
    try:
        check_script(args.script)
        if args.workers < 2 or args.steps < 2:
            raise ScriptError("--workers and --steps must be at least 2")
        if args.tolerance is not None and not args.tolerance >= 0:
            raise ScriptError("--tolerance must not be negative")
        with tempfile.TemporaryDirectory(prefix="samestep-verify-") as scratch:
            return 0 if _Verification(args, Path(scratch)).agrees() else 1
    except ScriptError as error:
        print(f"\nsamestep verify: {error}", file=sys.stderr)
        return 2


class _Verification:
    """The trials of one script, each compared with the first."""

    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch = args, scratch
        self.warnings: dict[str, str] = {}
        """Each of the engine's warnings, and the first trial that raised it."""
        # The same in every trial, since the number of threads decides the order of addition.
        self.threads = int(os.environ.get("OMP_NUM_THREADS") or max(torch.get_num_threads() // args.workers, 1))

    def agrees(self) -> bool:
        try:
            self._record()
            return self._compare()
        finally:
            for message, title in self.warnings.items():
                print(f"\nwarning ({title}): {message}")

    def _record(self) -> None:
        self.expected = self._trial("1 worker", "first")
        if max(self.expected, default=START) == START:
            raise ScriptError(f"{self.args.script} finished without taking a step with samestep.Engine")
        self.facts, self.steps = self.expected[max(self.expected)][0].facts, max(self.expected) + 1
        print(f"{self.steps} step(s) recorded")

    def _compare(self) -> bool:
        kill_after = self.steps // 2 if self.facts["checkpoints"] and self.steps > 1 else None
        again = self._trial("1 worker again", "again", kill_after=kill_after)
        steps = range(START, kill_after + 1 if kill_after else self.args.steps)
        if not self._report("nothing", first_difference(self.expected, again, steps, None)):
            print("Two plain runs differ, so there is nothing to compare the others with.")
            return False
        self.expected = repeatable(self.expected, again)
        return all([self._resumes(kill_after), self._scales()])

    def _resumes(self, kill_after: int | None) -> bool:
        if kill_after is None:
            reason = "it takes one step" if self.facts["checkpoints"] else "it never calls engine.checkpoint"
            print(f"{'killed and resumed':<20}not tested, as {reason}")
            return True
        resumed = self._trial("killed and resumed", "again")
        if (first := min(resumed.keys() - {START}, default=kill_after)) < kill_after:
            print(f"DIFFERENT: it started again at step {first}, not {kill_after}")
            print("    likely cause: unsaved state: the name of the checkpoint directory changes from run to run")
            return False
        difference = first_difference(self.expected, resumed, range(kill_after, self.args.steps), None)
        if difference is None:
            difference, doubtful = lost_state(self.expected, resumed, kill_after)
        else:  # Once training has parted, all that depends on it differs too, so only the start tells anything.
            doubtful = reset_variables(self.expected, resumed, kill_after) if START in resumed else []
        same = self._report("resume", difference)
        if doubtful:
            print(f"    not restored: {listing(doubtful, 10)}")
            print("    (harmless for a log or a cache; if a later step depends on it, keep it in a dict in extra)")
        return same

    def _scales(self) -> bool:
        tolerance = None if self.facts["bitwise"] else self.args.tolerance
        if tolerance is None and not self.facts["bitwise"]:
            tolerance = TOLERANCE_NARROW if self.facts["rounds"] else TOLERANCE_FP32
        several = self._trial(f"{self.args.workers} workers", "several", workers=self.args.workers)
        difference = first_difference(self.expected, several, range(START, self.args.steps), tolerance)
        if difference is None and does_the_same_work(several):
            print("WASTED: all workers computed the same losses, so they train on the same data")
            print(
                "    likely cause: data: the loop draws its own batches, from generators that are seeded alike, or has "
                "shard=False on data that is not split. Let prepare_data_loader or step.over share the batches out"
            )
            return False
        return self._report("workers", difference or unlike_state(self.expected, several, tolerance), tolerance)

    def _report(self, change: Change, difference: Difference | None, tolerance: float | None = None) -> bool:
        if difference is not None:
            print(difference.describe(change, self.facts))
            if tolerance is not None and difference.evidence == "result":
                print(f"    (more than the {tolerance:g} allowed for rounding, which bitwise=True would rule out)")
        elif tolerance is None:
            print("the same, to the bit")
        else:
            print(f"the same, within {tolerance:g} (bitwise=True would make this an exact test)")
        return difference is None

    def _trial(self, title: str, checkpoints: str, *, workers: int = 1, kill_after: int | None = None) -> History:
        print(f"{title:<20}", end="", flush=True)
        output = Path(tempfile.mkdtemp(dir=self.scratch))
        command = [self.args.script, *self.args.args]
        trial = Trial(command, output, self.scratch / checkpoints, self.args.steps, self.threads, kill_after)
        try:
            launch(run_script, trial, workers=workers)
        except Exception as error:
            if kill_after is None or kill_after not in read_records(output, 0):
                logs = "".join(log.read_text(errors="replace")[-2000:] for log in sorted(output.glob("log-*")))
                raise ScriptError(f"the script failed ({title}):\n{logs}{error.__cause__ or error}") from None
        finally:
            for message in read_warnings(output):
                self.warnings.setdefault(message, title)
        records = [read_records(output, rank) for rank in range(workers)]
        return {step: [own[step] for own in records if step in own] for step in records[0]}
