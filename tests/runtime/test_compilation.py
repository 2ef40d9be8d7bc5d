"""The directory of the persistent compilation cache."""

import jax
import pytest

from gsat_jax.runtime.compilation import enable_compilation_cache

CACHE_OPTION = "jax_compilation_cache_dir"


@pytest.mark.parametrize(
    ("user_directory", "cache_root", "expected"),
    [(None, "home", "home/compiled"), ("mine", "home", "mine"), (None, "file/home", None)],
)
def test_the_default_directory_is_used_unless_one_is_configured_or_it_is_not_writable(
    tmp_path, monkeypatch, user_directory, cache_root, expected
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GSAT_JAX_CACHE", str(tmp_path / cache_root))
    settings = {**jax.config.values, CACHE_OPTION: user_directory and str(tmp_path / user_directory)}
    with monkeypatch.context() as patch:  # JAX opens its cache once, so the real setting is left alone
        patch.setattr(type(jax.config), "values", settings)
        patch.setattr(jax.config, "update", settings.__setitem__)
        enable_compilation_cache()
    assert settings[CACHE_OPTION] == (expected and str(tmp_path / expected))
