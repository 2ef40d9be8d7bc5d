"""Locates the files of a pretrained model, in a local directory or on the Hugging Face hub."""

import huggingface_hub
from etils import epath

from gsat_jax.errors import InputError, prefix_errors
from gsat_jax.io.records import read_text

CONFIG_FILE, TOKENIZER_FILE, WEIGHTS_FILE = "config.json", "tokenizer.json", "model.safetensors"


def fetch_model_file(model: str, file_name: str) -> epath.Path:
    """Returns the path of `file_name` in `model`, a directory or hub name. Only an uncached file is downloaded."""
    if (directory := epath.Path(model)).is_dir():
        if not (directory / file_name).exists():
            raise InputError(
                f"there is no {file_name}. A model directory must contain "
                f"{CONFIG_FILE}, {TOKENIZER_FILE} and {WEIGHTS_FILE}."
            )
        return directory / file_name
    try:
        cached_path = huggingface_hub.try_to_load_from_cache(model, file_name)
        return epath.Path(
            cached_path if isinstance(cached_path, str) else huggingface_hub.hf_hub_download(model, file_name)
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"there is no such file or directory, and downloading {file_name} from the Hugging Face hub failed. "
            f"Check the model name and the connection. huggingface_hub reported: {str(error).splitlines()[0]}"
        ) from None


def read_model_text(model: str, file_name: str) -> str:
    """Returns the text of `file_name` in `model`."""
    path = fetch_model_file(model, file_name)
    with prefix_errors(file_name):
        return read_text(path)
