"""Times `launch.train` from the command to a joint goal on dev, and to its end, with nothing compiled beforehand.

Flags that it does not know go to `launch.train`. Train once first, so that the dataset and the vectors are cached.

python -m benchmarks.time_to_accuracy --goal=0.887 --seeds=0,1,2 --recipe=woz_en --raw_dir=RAW/woz
"""

import argparse
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time


def time_training_run(goal: float, flags: list[str]) -> dict[str, float | None]:
    """Times one run in a new process, from the line that `launch.train` logs after it scores each epoch."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        workdir, start_time = pathlib.Path(temporary_directory, "run"), time.perf_counter()
        command = [sys.executable, "-m", "launch.train", *flags, f"--workdir={workdir}"]
        cache_environment = {
            "JAX_COMPILATION_CACHE_DIR": f"{temporary_directory}/compiled",
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=os.environ | cache_environment
        ) as process:
            log = [(time.perf_counter() - start_time, line) for line in process.stderr or ()]
        total_seconds = time.perf_counter() - start_time
        if process.returncode:
            sys.exit("".join(line for _, line in log))
        epoch_times = [seconds for seconds, line in log if ": epoch " in line]
        joint_goals = [json.loads(line)["joint_goal"] for line in (workdir / "metrics.jsonl").read_text().splitlines()]
        goal_epoch = next((epoch for epoch, joint_goal in enumerate(joint_goals) if joint_goal >= goal), None)
        return {
            "first_epoch_seconds": round(epoch_times[0], 1),
            "goal_epoch": None if goal_epoch is None else goal_epoch + 1,
            "goal_seconds": None if goal_epoch is None else round(epoch_times[goal_epoch], 1),
            "total_seconds": round(total_seconds, 1),
            "joint_goal": json.loads((workdir / "result.json").read_text())["joint_goal"],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--goal", type=float, default=0.887, help="The joint goal on dev to wait for.")
    parser.add_argument("--seeds", default="0,1,2", help="Comma-separated seeds, with one run for each.")
    options, flags = parser.parse_known_args()
    for seed in options.seeds.split(","):
        print(
            json.dumps({"seed": int(seed), **time_training_run(options.goal, [*flags, f"--seed={seed}"])}), flush=True
        )


if __name__ == "__main__":
    main()
