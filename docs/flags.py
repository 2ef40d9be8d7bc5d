"""Prints flags.md from the commands' own flags. `make docs` runs it, and a test checks that the page is current."""

import importlib
import pkgutil
from collections.abc import Iterator
from types import ModuleType

from absl import flags

import launch
from launch.common.command import format_flag_default, get_flag_help

_INTRODUCTION = """\
# Commands and flags

Each command is `python -m launch.NAME`, and `--help` lists its flags. `--flagfile=F` reads flags from a file, one a
line, and a later flag overrides an earlier one. `--noNAME` turns a switch off. Results go to stdout and progress to
stderr.

| exit status | after |
|---|---|
| 2 | a mistake in the flags, a path or the input, or a download that failed. One message says what to change |
| 1 | any other failure, such as a full disk or the loss of another host. The same command may succeed later |
| 130, 143 | Ctrl-C or SIGTERM. `serve` ends with 0 |
| 141 | a write to a pipe whose reader has exited, as with `head` |

`make docs` writes this page from the commands themselves.
"""


def format_page() -> str:
    """Returns the page, with a section for each module of `launch` that is a command."""
    modules = [
        importlib.import_module(f"launch.{module_info.name}") for module_info in pkgutil.iter_modules(launch.__path__)
    ]
    commands = {module.__name__.removeprefix("launch."): module for module in modules if hasattr(module, "OPTIONS")}
    contents = " · ".join(f"[{name}](#{name})" for name in commands)
    sections = (
        line for name, module in commands.items() for line in _format_section(name, module, commands["train"].OPTIONS)
    )
    return "\n".join([_INTRODUCTION, contents, *sections])


def _format_section(name: str, command: ModuleType, train_options: flags.FlagValues) -> Iterator[str]:
    yield f"\n## {name}\n"
    for paragraph in (command.__doc__ or "").strip().split("\n\n"):
        yield f"```sh\n{paragraph}\n```\n" if paragraph.startswith("python ") else f"{paragraph}\n"
    options = command.OPTIONS
    names = list(options)
    if name != "train" and set(train_options) <= set(options):
        yield "It takes all of [train's flags](#train). These are its own, or have another default:\n"
        names = [
            flag for flag in names if flag not in train_options or options[flag].default != train_options[flag].default
        ]
    yield "| flag | default | meaning |\n|---|---|---|"
    yield from (_format_row(options[flag]) for flag in names)


def _format_row(flag: flags.Flag) -> str:
    default = format_flag_default(flag)
    return f"| `--{flag.name}` | {default and f'`{default}`'} | {get_flag_help(flag)} |"


if __name__ == "__main__":
    print(format_page())
