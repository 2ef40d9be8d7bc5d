"""The entry point that all commands share: flag parsing, `--help`, error messages and exit statuses."""

import gc
import os
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import NoReturn

from absl import flags

from gsat_jax.errors import InputError, is_user_error, prefix_errors
from gsat_jax.io.records import read_text

_GC_THRESHOLD = 5_000  # allocations between two collections of the youngest generation
_SIGINT_EXIT_STATUS, _SIGPIPE_EXIT_STATUS = 130, 141  # as a shell reports them
_MISSING_FLAG_PATTERN = re.compile(r"flag (--\w+)=None: Flag \1 must have a value other than None\.")
_HELP_WIDTH = 100
_FLAGFILE_HELP = "Reads flags from a file, one a line. A later flag overrides an earlier one."

flagfile_paths: list[str] = []
"""The flagfiles that the running command has read."""


def run_command(main: Callable[[], None], options: flags.FlagValues, usage: str | None) -> NoReturn:
    """Parses the command line into `options`, which holds only this command's flags, calls `main`, and exits.

    The exit status is 2 for invalid input, and 1 for a failure such as a full disk, after which a job may be retried.
    """
    gc.freeze()  # otherwise each full collection, and the exit, would traverse all objects that JAX has imported
    gc.set_threshold(_GC_THRESHOLD)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # results quote text in any script
    flagfile_paths.clear()
    try:
        if {"-h", "-help", "--help"} & set(sys.argv[1:]):
            print(format_help(usage, options))
        else:
            parse_flags(options, sys.argv[1:])
            main()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has exited. The flush in a normal exit would fail again
        os._exit(_SIGPIPE_EXIT_STATUS)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if is_user_error(error) else 1)
    except KeyboardInterrupt:
        sys.exit(_SIGINT_EXIT_STATUS)
    sys.exit(0)


def parse_flags(options: flags.FlagValues, arguments: list[str]) -> None:
    """Reads `arguments`, and the flagfiles that they name, into `options`."""
    try:
        _, *positional_arguments = options(["", *_expand_flagfiles(arguments)])
    except flags.Error as error:
        message = " ".join(_MISSING_FLAG_PATTERN.sub(r"\1 is required.", str(error)).splitlines())
        raise InputError(f"{message} (--help lists the flags)") from None
    if positional_arguments:
        raise InputError(f'"{positional_arguments[0]}" is not a flag. Write flags as --name=value (--help lists them).')


def cache_all_compilations() -> None:
    """Enables the persistent compilation cache for every program. Only commands do so, as it is process-wide."""
    # Imported here because it imports JAX, which `check` and `convert` must not.
    from gsat_jax.runtime.compilation import enable_compilation_cache

    enable_compilation_cache(include_fast_compilations=True)


def format_help(usage: str | None, options: flags.FlagValues) -> str:
    """Returns `usage`, followed by the flags of `options` in definition order."""
    entries = {
        f"--{'[no]' * options[name].boolean}{name}": _format_help_with_default(options[name]) for name in options
    }
    entries["--flagfile"] = _FLAGFILE_HELP
    lines = [
        textwrap.fill(f"  {name}: {help_text}", _HELP_WIDTH, subsequent_indent=" " * 6)
        for name, help_text in entries.items()
    ]
    return "\n".join([(usage or "").strip(), "", *lines])


def get_flag_help(flag: flags.Flag) -> str:
    """Returns the help text of `flag`, with the choices of an enum as a sentence."""
    return re.sub(r"^<(.*?)>:", lambda choices: f"One of {choices[1].replace('|', ', ')}.", flag.help or "")


def format_flag_default(flag: flags.Flag) -> str:
    """Returns the default of `flag` as it is typed on the command line, or "" if it has none."""
    return "" if flag.default in (None, []) else (flag.default_as_str or "").replace("'", "")


def _expand_flagfiles(arguments: list[str], open_flagfiles: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields `arguments` with each `--flagfile` expanded. Unlike absl, accepts a byte-order mark and locates errors."""
    remaining = iter(arguments)
    for argument in remaining:
        flag, _, path = argument.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        path = os.path.expanduser(path or next(remaining, ""))  # noqa: PTH111
        with prefix_errors(f"flagfile {path}"):
            if path in open_flagfiles:
                raise InputError("it includes itself.")
            lines = [line.strip() for line in read_text(path).splitlines()]
            flagfile_paths.append(path)
            yield from _expand_flagfiles(
                [line for line in lines if line and not line.startswith(("#", "//"))], (*open_flagfiles, path)
            )


def _format_help_with_default(flag: flags.Flag) -> str:
    default = format_flag_default(flag)
    return get_flag_help(flag) + (f" (default: {default})" if default else "")
