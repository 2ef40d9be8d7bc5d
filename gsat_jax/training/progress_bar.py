"""Reports training progress on stderr: a bar on a terminal, and periodic lines in a log."""

import sys
import time
from concurrent.futures import Future

from tqdm import tqdm

from gsat_jax.runtime.distributed import is_primary_process

_LOG_INTERVAL_SECONDS = 60.0


class ProgressBar:
    """Counts trained examples, starting from `trained_count`. Only process 0 prints."""

    def __init__(self, seed: int, epoch_count: int, examples_per_epoch: int, trained_count: int) -> None:
        self._seed, self._epoch_count = seed, epoch_count
        self._examples_per_epoch, self._trained_count = examples_per_epoch, trained_count
        self._bar = tqdm(
            total=epoch_count * examples_per_epoch,
            initial=trained_count,
            unit=" examples",
            mininterval=0.5,
            disable=not (is_primary_process() and sys.stderr.isatty()),
        )
        self._last_log_time = time.monotonic()
        if trained_count:
            self._log_line(f"resuming from {trained_count / examples_per_epoch:.2f} of {epoch_count} epochs")

    def wait_for_compilation(self, program: Future) -> None:
        """Shows "compiling" until `program` is done, and excludes that time from the estimate of the time left."""
        if not (self._bar.disable or program.done()):
            start_time = time.monotonic()
            self._bar.set_description("compiling")
            program.result()
            self._bar.last_print_t += time.monotonic() - start_time
            self._bar.set_description("")

    def add_examples(self, example_count: int) -> None:
        """Counts `example_count` more examples as trained."""
        self._trained_count += example_count
        self._bar.update(example_count)
        if self._bar.disable and time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS:
            self._log_line(f"{self._trained_count / self._examples_per_epoch:.2f} of {self._epoch_count} epochs")

    def report_epoch(self, epoch: int, loss: float, joint_goal: float) -> None:
        """Shows the training `loss` and the dev `joint_goal` of `epoch`."""
        summary = f"epoch {epoch}/{self._epoch_count}, loss {loss:.3f}, dev {joint_goal:.3f}"
        self._bar.set_postfix_str(summary, refresh=False)
        if self._bar.disable:
            self._log_line(summary)

    def close(self) -> None:
        """Stops updating the bar, which stays on the screen. `contextlib.closing` calls this."""
        self._bar.close()

    def _log_line(self, text: str) -> None:
        self._last_log_time = time.monotonic()
        if is_primary_process():
            tqdm.write(f"seed {self._seed}: {text}", sys.stderr)
