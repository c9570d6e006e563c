"""Reads settings from the command line, for `parse`.

We use argparse only to print the help. It cannot tell an unknown flag's value from the model, and
building its parser would delay the spawning of the ranks.
"""

import os
from collections import deque
from itertools import takewhile
from typing import Any

from launcher.settings.aliases import read_value, spellings
from launcher.settings.fields import options
from launcher.settings.option import Option, check_value, flag, from_text
from server.errors import UsageError

# vLLM's short flags.
SHORT_FLAGS = {
    "-tp": "tp_size",
    "-q": "quantization",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-O": "optimization_level",
    "-cc": "compilation_config",
    "-h": "help",
}


def from_flags(argv: list[str]) -> dict[str, Any]:
    """Return the settings by name, and `config` if it was given. Report all bad flags at once."""
    is_command = argv[:1] == ["serve"] and not os.path.exists("serve/config.json")
    line = _CommandLine(argv[is_command:])
    line.read()
    values = line.values
    models = line.models + ([values["model_path"]] if "model_path" in values else [])
    match values.get("served_model_name"):
        case (name, model) if not models:  # `--served-model-name NAME MODEL`
            values["served_model_name"], models = name, [model]
    if len(set(models)) > 1:
        raise UsageError(f"Give one model, not both {models[0]!r} and {models[-1]!r}.")
    if models and models[0].endswith((".yaml", ".yml")):
        raise UsageError(f"{models[0]} is not a model. Did you mean --config {models[0]}?")
    return values | ({"model_path": models[0]} if models else {})


class _CommandLine:
    def __init__(self, argv: list[str]) -> None:
        self.values: dict[str, Any] = {}
        self.models: list[str] = []
        self._words = deque(argv)
        self._settings, self._options = spellings(), options()

    def read(self) -> None:
        errors = []
        while self._words:
            word = self._words.popleft()
            if word == "--":
                self.models += self._words
                break
            if not _is_flag(word):
                self.models.append(word)
                continue
            if word.startswith("-O") and word[2:3] not in ("", "="):  # as in -O3
                word = f"-O={word[2:]}"
            typed, equals, text = word.partition("=")
            try:
                self._read_flag(typed, text if equals else None)
            except UsageError as error:
                errors.append(str(error))
        if errors:
            raise UsageError("\n".join(errors))

    def _read_flag(self, typed: str, text: str | None) -> None:
        name = SHORT_FLAGS.get(typed) or typed.removeprefix("--").replace("-", "_")
        if name in ("help", "version"):
            from launcher.settings.usage import print_and_exit

            print_and_exit(flag(name))
        if name == "config":
            self.values[name] = self._take_values(typed, Option(str))[0] if text is None else text
            check_value(typed, Option(str), self.values[name])
            return
        if name.startswith("limit_mm_per_prompt."):  # as in vLLM's --limit-mm-per-prompt.video 0
            name, _, kind = name.partition(".")
            text = self._take_values(typed, Option(int))[0] if text is None else text
            count = from_text(text, Option(int, low=0), typed)
            self.values[name] = self.values.get(name, {}) | {kind: count}
            return
        positive = name.removeprefix("no_")
        if name not in self._settings and self._is_switch(positive) and text is None:
            name, text = positive, "false"
        if name not in self._settings:
            from launcher.settings.foreign import check_flag  # Most starts do not need it.

            following = self._words[0] if self._words and not _is_flag(self._words[0]) else None
            known = [*self._settings, "config", "help", "version"]
            if check_flag(typed, name, text, following, known):
                self._words.popleft()
            return
        setting = self._settings[name]
        option = self._options[setting]
        texts = self._take_values(typed, option) if text is None else [text]
        parsed = tuple(read_value(setting, name, option, word, typed) for word in texts)
        self.values[setting] = parsed[0] if len(parsed) == 1 else parsed

    def _is_switch(self, name: str) -> bool:
        return name in self._settings and self._options[self._settings[name]].kind is bool

    def _take_values(self, typed: str, option: Option) -> list[str]:
        if option.kind is bool:
            return ["true"]
        count = len(list(takewhile(lambda word: not _is_flag(word), self._words)))
        if not count:
            raise UsageError(f"{typed}: expected one argument. See launch-server --help.")
        return [self._words.popleft() for _ in range(count if option.many else 1)]


def _is_flag(word: str) -> bool:
    """Tell a flag from a value that starts with `-`: a negative number, or text with a space."""
    return word[:1] == "-" and word[1:2] not in "0123456789." and " " not in word.partition("=")[0]
