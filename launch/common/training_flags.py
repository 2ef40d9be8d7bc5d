"""Defines the flags of a training run, and resolves them to a `TrainingPlan`.

Most are generated from `Settings` records, so each option's name, type, default and help text are declared once.
"""

import pathlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from absl import flags
from etils import epath

from gsat_jax.errors import InputError, format_suggestion, prefix_errors
from gsat_jax.io.records import convert_to_type
from gsat_jax.models.base import Model, Settings, TrainingConfig
from gsat_jax.models.candidates.config import CandidateConfig
from gsat_jax.models.encoders import get_default_config, get_default_training_config
from gsat_jax.models.pretrained import is_base_model, resolve_model_directory
from gsat_jax.models.registry import MODELS, get_model_name
from gsat_jax.models.serialization import TrainedModel, load_model
from gsat_jax.schema import Schema, select_default_tracker
from launch.common.command import parse_flags
from launch.common.distributed_flags import define_distributed_flags
from launch.common.input_flags import define_data_flags

_RECIPE_PATHS = {path.stem: path for path in sorted(pathlib.Path(__file__).parents[1].glob("configs/*.flags"))}
_FINE_TUNING_LEARNING_RATE_SCALE = 0.25
_FLAG_DEFINERS: dict[type, Any] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
}


class TrainingPlan(NamedTuple):
    """What to train, with every default resolved. `initial_model` is the model to fine-tune, if any."""

    tracker: str
    model_config: Settings
    training_config: TrainingConfig
    vector_sources: list[str]
    initial_model: TrainedModel | None

    def get_flag_values(self) -> dict[str, Any]:
        """Returns the flag values, by name, that reproduce this plan."""
        values = {"tracker": self.tracker, "vectors": list(map(_resolve_source, self.vector_sources))}
        return values | msgspec.to_builtins(self.model_config) | msgspec.to_builtins(self.training_config)


def define_training_flags(options: flags.FlagValues) -> None:
    """Adds the flags of a training run to `options`."""
    define_data_flags(options)
    flags.DEFINE_string("workdir", None, "The directory to train in.", options, required=True)
    flags.DEFINE_string("recipe", None, f"A built-in flagfile: {', '.join(_RECIPE_PATHS)}.", options)
    flags.DEFINE_enum("tracker", None, MODELS, "By default gsat, unless a slot is open, typed or multiple.", options)
    init_help = "A model directory to fine-tune, or base. By default base, for --data in English with open slots."
    flags.DEFINE_string("init", None, init_help, options)
    vectors_help = (
        "Pretrained word vectors to concatenate: hub models, model directories, GloVe or fastText files, ngrams:FILE."
    )
    flags.DEFINE_list("vectors", [], vectors_help, options)
    _define_settings_flags(options, {name: [cls.default_training_config, cls.Config()] for name, cls in MODELS.items()})
    workers_help = (
        "Processes that featurize examples; 0 uses the training process. It does not change the result. By default "
        "all but 2 cores with an accelerator, or else a quarter of 8 or more cores, and at most 16."
    )
    flags.DEFINE_integer("worker_count", None, workers_help, lower_bound=0, flag_values=options)
    define_distributed_flags(options)


def apply_recipe(options: flags.FlagValues) -> None:
    """Reads the flagfile that `--recipe` names, if any, into `options`. Explicit flags take precedence."""
    if options.recipe is None:
        return
    if options.recipe not in _RECIPE_PATHS:
        raise InputError(f'there is no recipe "{options.recipe}". {format_suggestion(options.recipe, _RECIPE_PATHS)}')
    explicit_values = {name: options[name].value for name in options if options[name].present}
    parse_flags(options, [f"--flagfile={_RECIPE_PATHS[options.recipe]}"])
    for name, value in explicit_values.items():
        options[name].value = value


def is_base_model_applicable(options: flags.FlagValues, schema: Schema) -> bool:
    """Whether the flags select the candidate-set tracker for a user's own data, and leave its architecture open."""
    if options.init or options.dataset or options.vectors or options.encoder == "lstm":
        return False
    fixed_fields = set(CandidateConfig.__struct_fields__) - {
        "encoder",
        "template_rate",
        *CandidateConfig.TUNABLE_FIELDS,
    }
    is_fixed = any(options[name].value is not None for name in fixed_fields)
    return not is_fixed and (options.tracker or select_default_tracker(schema)) == "candidates"


def build_plan(options: flags.FlagValues, schema: Schema) -> TrainingPlan:
    """Returns the tracker's defaults, or the settings of the `--init` model, overridden by the flags that are set."""
    initial_model = load_model(resolve_model_directory(options.init)) if options.init else None
    tracker = (
        get_model_name(initial_model.model) if initial_model else options.tracker or select_default_tracker(schema)
    )
    _validate_tracker_flags(options, tracker)
    if initial_model:
        _validate_fine_tuning_flags(options, initial_model.model)
    model_config = initial_model.model.config if initial_model else get_default_config(MODELS[tracker], options.encoder)
    model_config = _apply_flags(options, model_config)
    training_config = get_default_training_config(MODELS[tracker], model_config)
    if initial_model:
        learning_rate = training_config.learning_rate * _FINE_TUNING_LEARNING_RATE_SCALE
        training_config = msgspec.structs.replace(training_config, learning_rate=learning_rate)
    elif options.encoder_model:
        model_config = msgspec.structs.replace(model_config, encoder_model=_resolve_source(options.encoder_model))
    training_config = _apply_flags(options, training_config)
    return TrainingPlan(tracker, model_config, training_config, options.vectors, initial_model)


def format_run_flagfile(options: flags.FlagValues, plan: TrainingPlan) -> str:
    """Returns the text of a flagfile that repeats the run from any working directory."""
    path_flags = ("init", "data" if options.data else "raw_dir")
    paths = {name: epath.Path(options[name].value).resolve() for name in path_flags if options[name].value}
    init_values = {"init": options.init} if options.init and is_base_model(options.init) else {}
    dataset_values = {} if options.data else {"dataset": options.dataset, "oracle_lu": options.oracle_lu}
    return _format_flagfile(paths | init_values | dataset_values | plan.get_flag_values())


def _define_settings_flags(options: flags.FlagValues, defaults: Mapping[str, list[Settings]]) -> None:
    """Defines a flag for each field of each tracker's `defaults`. Its own default is None, since trackers differ."""
    fields: dict[str, tuple[Any, dict[str, Any]]] = {}
    for tracker, records in defaults.items():
        for record in records:
            for field in msgspec.structs.fields(record):
                fields.setdefault(field.name, (field.type, {}))[1][tracker] = getattr(record, field.name)
    for name, (annotation, default_by_tracker) in fields.items():
        defaults_text = ", ".join(f"{tracker}: {default}" for tracker, default in default_by_tracker.items())
        define_flag = _FLAG_DEFINERS[type(next(iter(default_by_tracker.values())))]
        define_flag(name, None, f"{annotation.__metadata__[0].description} ({defaults_text})", flag_values=options)


def _apply_flags[S: Settings](options: flags.FlagValues, defaults: S) -> S:
    """Returns `defaults` with the validated value of each flag that is set in `options`."""
    overrides = {}
    for field in msgspec.structs.fields(defaults):
        if (value := options[field.name].value) is not None:
            with prefix_errors(f"--{field.name}={value}"):
                overrides[field.name] = convert_to_type(value, field.type)
    return convert_to_type(msgspec.structs.asdict(defaults) | overrides, type(defaults))


def _validate_tracker_flags(options: flags.FlagValues, tracker: str) -> None:
    """Raises `InputError` if a flag is set that only another tracker than `tracker` has."""
    for other_tracker, cls in MODELS.items():
        for name in cls.Config.__struct_fields__:
            if options[name].value is not None and name not in MODELS[tracker].Config.__struct_fields__:
                raise InputError(f"--{name} belongs to --tracker={other_tracker}, and this run trains {tracker}.")


def _validate_fine_tuning_flags(options: flags.FlagValues, model: Model) -> None:
    """Raises `InputError` if a flag would change the tracker, the architecture or the vectors of the `--init` model."""
    fixed_values = {"tracker": get_model_name(model), **msgspec.structs.asdict(model.config)}
    if fixed_values.get("template_rate"):  # such a model has all the parameters that any rate needs
        del fixed_values["template_rate"]
    for name, expected in fixed_values.items():
        if name not in model.config.TUNABLE_FIELDS and (value := options[name].value) not in (None, expected):
            raise InputError(f"--{name}={value} conflicts with the --init model, whose {name} is {expected}. Omit it.")
    if options.vectors:
        raise InputError("--init keeps its model's vectors. Omit --vectors, or after a recipe pass --vectors=")


def _resolve_source(source: str) -> str:
    """Returns `source` with an absolute path, if it names a local file or directory."""
    path = source.removeprefix("ngrams:")
    return source.removesuffix(path) + str(epath.Path(path).resolve()) if epath.Path(path).exists() else source


def _format_flagfile(values: Mapping[str, Any]) -> str:
    """Returns the text of a flagfile that sets `values`, except those that are None or empty."""
    joined = {name: ",".join(value) if isinstance(value, list) else value for name, value in values.items()}
    return "".join(f"--{name}={value}\n" for name, value in joined.items() if value not in (None, ""))
