"""The base model: a quantized model directory inside the package, which tracks any English schema."""

from etils import epath
from msgspec.structs import replace

from gsat_jax.augmentation.library import find_template_language
from gsat_jax.errors import InputError
from gsat_jax.models.candidates.model import CandidateModel
from gsat_jax.models.candidates.vocabulary import SYSTEM_MARKER, USER_MARKER
from gsat_jax.models.serialization import TrainedModel, has_model, load_model, save_model
from gsat_jax.schema import Schema, Slot

BASE_NAME = "base"
BASE_DIRECTORY = epath.Path(__file__).parent / "base_weights"

_FINE_TUNING_VALUES = {"template_rate": 0.25, "unlisted_rate": 0.15}  # what the stored config changes from the recipe


def is_base_model(model: epath.PathLike) -> bool:
    """Whether `model` names the base model. A user's own model directory of that name takes precedence."""
    return isinstance(model, str) and model == BASE_NAME and not has_model(epath.Path(model))


def resolve_model_directory(model: epath.PathLike) -> epath.Path:
    """Returns the directory of `model`, which is a path or `BASE_NAME`."""
    return BASE_DIRECTORY if is_base_model(model) else epath.Path(model)


def load_named_model(model: epath.PathLike, schema: Schema | None) -> TrainedModel:
    """Loads `model`, a path or `BASE_NAME`, with `schema` in place of its own."""
    if is_base_model(model):
        validate_base_schema(schema)
    return load_model(resolve_model_directory(model), schema)


def is_english_schema(schema: Schema) -> bool:
    """Whether the language of `schema` is English, in any region, or is not given."""
    return find_template_language(schema.language) == "en"


def validate_base_schema(schema: Schema | None) -> None:
    """Raises `InputError` unless the base model can track `schema`."""
    if schema is None:
        raise InputError('the base model needs a schema: Tracker.load("base", schema=…), or --schema=FILE.')
    if not is_english_schema(schema):
        raise InputError(
            f'the base model reads only English, and the schema\'s language is "{schema.language}". '
            "Train a model for it with launch.train."
        )


def export_base_model(model_directory: epath.PathLike, output_directory: epath.PathLike) -> None:
    """Writes the model in `model_directory`, quantized, without the words and the schema of its training data."""
    trained = load_model(model_directory)
    model = trained.model
    if not (isinstance(model, CandidateModel) and model.config.encoder == "transformer"):
        raise InputError("only a candidate-set model with --encoder=transformer can be a base model.")
    vocabulary = replace(model.vocabulary, words=(SYSTEM_MARKER, USER_MARKER))
    config = replace(model.config, **_FINE_TUNING_VALUES)
    exported = CandidateModel(config, Schema({"value": Slot()}, language="en"), vocabulary, model.vectors)
    save_model(trained._replace(model=exported), output_directory, quantize=True)
