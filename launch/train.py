"""Trains a tracker, and saves the best model on dev to WORKDIR/model. Resumes an unfinished run in WORKDIR.

python -m launch.train --recipe=woz_en --raw_dir=RAW/woz --workdir=runs/woz
python -m launch.train --data=my_data --workdir=runs/mine
python -m launch.train --data=new_data --init=runs/mine/model --workdir=runs/tuned
"""

import datetime
import json

from absl import flags
from etils import epath

from gsat_jax import State, Tracker
from gsat_jax.runtime.distributed import is_primary_process
from launch.common.command import run_command
from launch.common.experiment import open_experiment
from launch.common.training_flags import define_training_flags

OPTIONS = flags.FlagValues()
define_training_flags(OPTIONS)


def main() -> None:
    with open_experiment(OPTIONS) as experiment:
        workdir = epath.Path(OPTIONS.workdir)
        result = experiment.train_seed(workdir, experiment.training_config.seed)
        if experiment.has_trained and is_primary_process():
            # Checks that the model loads, and puts its first turn in the compilation cache for the next process.
            Tracker.load(workdir / "model").update(State(), "", now=datetime.datetime.now())
        print(json.dumps(result))


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
