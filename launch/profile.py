"""Writes a model's compiled programs to a directory, and prints what each stage of them costs.

python -m launch.profile --model=runs/woz/model --output=profile
python -m launch.profile --model=runs/woz/model --target=h100 --output=profile/h100
"""

import pathlib

import jax
import msgspec
from absl import flags

from gsat_jax.dialogue import Turn
from gsat_jax.errors import InputError, prefix_errors
from gsat_jax.io.files import is_local, write_text
from gsat_jax.io.records import convert_to_type, format_json, parse_json
from gsat_jax.models.pretrained import load_named_model
from gsat_jax.models.registry import BASELINES
from gsat_jax.profiling.profiler import Profile, build_example_turn, format_profile_table, profile_model
from gsat_jax.profiling.targets import PLATFORMS, ProgramTexts
from gsat_jax.schema import Schema
from gsat_jax.tracker import Tracker
from launch.common.command import run_command
from launch.common.input_flags import validate_outputs

OPTIONS = flags.FlagValues()
flags.DEFINE_string("model", None, "A model directory, or base with --schema.", OPTIONS, required=True)
flags.DEFINE_string("schema", None, "The schema for base, or one to replace the model's.", OPTIONS)
flags.DEFINE_string("output", None, "The output directory.", OPTIONS, required=True)
flags.DEFINE_enum(
    "target",
    "local",
    list(PLATFORMS),
    "local compiles for the local device, and times it. h100 only compiles, and tpu only lowers: neither needs one.",
    OPTIONS,
)
flags.DEFINE_string(
    "turn", None, "A turn's input fields as JSON, instead of a generated turn about the first slot.", OPTIONS
)


def main() -> None:
    if OPTIONS.model in BASELINES:
        raise InputError(f'the baseline "{OPTIONS.model}" compiles nothing. Give a model directory.')
    if not is_local(OPTIONS.output):
        raise InputError("--output takes a local directory, not a bucket.")
    if OPTIONS.target == "local":
        Tracker.load(OPTIONS.model, OPTIONS.schema)  # configures JAX as serving does
    else:  # a CUDA plugin that looks for a GPU and finds none will not compile either
        jax.config.update("jax_platforms", "cpu")
    schema = Schema.load(OPTIONS.schema) if OPTIONS.schema else None
    trained, output_directory = load_named_model(OPTIONS.model, schema), pathlib.Path(OPTIONS.output)
    program_files = [path for extension in ProgramTexts._fields for path in output_directory.glob(f"*.{extension}")]
    validate_outputs(OPTIONS, [output_directory / "profile.json", *program_files])
    with prefix_errors("--turn"):
        turn = (
            build_example_turn(trained.model.schema)
            if OPTIONS.turn is None
            else convert_to_type(parse_json(OPTIONS.turn), Turn)
        )
    device = jax.devices()[0].device_kind if OPTIONS.target == "local" else OPTIONS.target
    profiles: list[Profile] = []
    for profile in profile_model(trained, turn, OPTIONS.target, output_directory):
        if not profiles:
            print(f"{device}, jax {jax.__version__}, {msgspec.json.encode(turn).decode()}\n")
        print(format_profile_table(profile), flush=True)
        profiles.append(profile)
    summary = {"device": device, "jax": jax.__version__, "turn": turn, "programs": profiles}
    write_text(output_directory / "profile.json", format_json(summary))


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
