"""Reads the command's settings from flags, variables and a YAML file, in that precedence."""

from collections.abc import Mapping

from launcher.settings.fields import Settings
from launcher.settings.flags import from_flags
from launcher.settings.variables import PREFIX, from_variables


def parse(argv: list[str], environ: Mapping[str, str]) -> Settings:
    flags, stored = from_flags(argv), {}
    if path := flags.pop("config", None) or environ.get(PREFIX + "CONFIG"):
        from launcher.settings.config_file import from_file  # PyYAML is slow to import.

        stored = from_file(path)
    return Settings(**stored | from_variables(environ) | flags)
