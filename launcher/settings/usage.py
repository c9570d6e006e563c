"""Prints --help and --version. The flag parser imports this only when one of them is given."""

import argparse
from typing import Any

from launcher.settings.aliases import OPPOSITES, PREFIX, names_of
from launcher.settings.groups import GROUPS, members
from launcher.settings.option import flag
from launcher.version import __version__

_METAVARS = {int: "N", float: "X", dict: "JSON"}


def flags_of(setting: str) -> list[str]:
    """Return every flag that has the same effect as the setting's own."""
    return [flag("no_" * (name in OPPOSITES) + name) for name in names_of(setting)]


def print_and_exit(asked: str) -> None:
    parser = argparse.ArgumentParser(
        prog="launch-server",
        usage="%(prog)s [MODEL] [flags]\n       %(prog)s run-batch [MODEL] -i FILE -o FILE [flags]",
        description="Serve a Llama or Qwen model. Each flag is also a key of the --config file "
        f"and a {PREFIX}<FLAG> variable. Flags override variables, which override the file.",
    )
    parser.add_argument("positional", nargs="?", metavar="MODEL", help="The same as --model-path.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings.")
    for title, group in GROUPS.items():
        section = parser.add_argument_group(title)
        for setting in members(group):
            option = setting.metadata["option"]
            more: dict[str, Any] = {"action": "store_true"}
            if option.kind is not bool:
                choices = option.choices if option.kind is str else ()
                metavar = "|".join(choices) or _METAVARS.get(option.kind, "TEXT")
                more = {"metavar": metavar, "nargs": "+" if option.many else None}
            default = f" Default: {setting.default}." if setting.default else ""
            section.add_argument(*flags_of(setting.name), help=option.help + default, **more)
    parser.parse_args([asked])
