"""Writes a trained base model as the package ships it: quantized, and without the words and schema of its data.

python -m launch.export_base --model=runs/base/model --output=gsat_jax/models/base_weights
"""

from absl import flags
from etils import epath

from gsat_jax.models.pretrained import export_base_model
from gsat_jax.models.serialization import list_model_files
from launch.common.command import run_command
from launch.common.input_flags import validate_outputs

OPTIONS = flags.FlagValues()
flags.DEFINE_string("model", None, "The model directory of a run of --recipe=base.", OPTIONS, required=True)
flags.DEFINE_string("output", None, "The model directory to write.", OPTIONS, required=True)


def main() -> None:
    validate_outputs(OPTIONS, list_model_files(epath.Path(OPTIONS.output)))
    export_base_model(OPTIONS.model, OPTIONS.output)


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
