"""Scores a model on one split, and prints one JSON object. Accuracies are fractions.

python -m launch.evaluate --model=runs/woz/model --dataset=woz/en --raw_dir=RAW/woz --split=test
python -m launch.evaluate --model=runs/mine/model --data=my_data --split=dev --report=report.html
"""

import json
import sys

from absl import flags
from etils import epath

from gsat_jax.errors import InputError
from gsat_jax.evaluation.diagnosis import diagnose_errors
from gsat_jax.evaluation.metrics import evaluate
from gsat_jax.io.files import write_text
from gsat_jax.models.pretrained import is_base_model
from gsat_jax.models.registry import BASELINES
from gsat_jax.runtime.distributed import is_primary_process, run_on_primary_process
from gsat_jax.tracker import DistributedTracker
from launch.common.command import cache_all_compilations, run_command
from launch.common.distributed_flags import define_distributed_flags, join_distributed_job
from launch.common.input_flags import define_data_flags, define_model_flags, load_corpus, validate_outputs

OPTIONS = flags.FlagValues()
define_model_flags(OPTIONS)
flags.DEFINE_enum("split", "test", ["train", "dev", "test"], "The split to score.", flag_values=OPTIONS)
flags.DEFINE_string("report", None, "An .html file to write, with the learning curves and the errors.", OPTIONS)
define_data_flags(OPTIONS)
define_distributed_flags(OPTIONS)


@join_distributed_job(OPTIONS)
def main() -> None:
    if OPTIONS.report is not None and epath.Path(OPTIONS.report).suffix.lower() not in (".html", ".htm"):
        raise InputError(f'--report takes a file that ends in .html, not "{OPTIONS.report}".')
    cache_all_compilations()
    corpus = load_corpus(OPTIONS)
    schema = OPTIONS.schema or (corpus.schema if OPTIONS.model in BASELINES or is_base_model(OPTIONS.model) else None)
    tracker = DistributedTracker.load(OPTIONS.model, schema)
    arguments = tracker, corpus.stream_split(OPTIONS.split), corpus.schema, corpus.train_domains()
    if OPTIONS.report:
        from gsat_jax.evaluation.report import read_training_log, render_report  # imports Jinja

        metrics_path = epath.Path(OPTIONS.model).resolve().parent / "metrics.jsonl"
        run_on_primary_process(lambda: validate_outputs(OPTIONS, [OPTIONS.report], [metrics_path]))
        training_log, diagnosis = read_training_log(OPTIONS.model), diagnose_errors(*arguments)
        if is_primary_process():
            write_text(
                OPTIONS.report, render_report(OPTIONS.model, corpus.name, OPTIONS.split, diagnosis, training_log)
            )
            print(f"The report is in {OPTIONS.report}", file=sys.stderr)
    metrics = diagnosis.metrics if OPTIONS.report else evaluate(*arguments)
    print(json.dumps({"data": corpus.name, "split": OPTIONS.split, **metrics}))


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
