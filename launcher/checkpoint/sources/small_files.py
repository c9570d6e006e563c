"""A model's small files (configs, tokenizer, templates): their names, and their versions."""

import re
from collections.abc import Iterable
from pathlib import Path

from launcher.checkpoint.sources.folder import Repository
from server.errors import LaunchError
from server.files import VOCABULARY_FILES, read_bytes, vocabulary_file

TEMPLATE_FOLDER = "additional_chat_templates"
_TOKENIZER_NAMES = (
    "config.json",  # its `model_type` selects the tokenizer class
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
    *(name for form in VOCABULARY_FILES for name in form),
)
_FORMAT_NAMES = ("params.json", "adapter_config.json", "hf_quant_config.json")
# sentence-transformers writes these.
TASK_FILE_NAMES = ("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json")
_MODEL_NAMES = ("config.json", "generation_config.json", *TASK_FILE_NAMES)
# Only images need these. They are not in `SMALL_FILE_NAMES`, so that a hub cache which does not
# record whether a model has them is complete all the same.
PREPROCESSOR_FILE_NAMES = ("processor_config.json", "preprocessor_config.json")
SMALL_FILE_NAMES = frozenset({*_TOKENIZER_NAMES, *_FORMAT_NAMES, *_MODEL_NAMES})

# Each of these is a regular expression for a file's name within its repository.
TOKENIZER_FILES = "|".join([*map(re.escape, _TOKENIZER_NAMES), rf"{TEMPLATE_FOLDER}/[^/]+\.jinja"])
FORMAT_FILES = "|".join([*map(re.escape, _FORMAT_NAMES), r"[^/]+\.index\.json"])
MODEL_FILES = "|".join([*map(re.escape, _MODEL_NAMES), FORMAT_FILES, r"\d+_\w+/config\.json"])
MULTIMODAL_FILES = "|".join([MODEL_FILES, *map(re.escape, PREPROCESSOR_FILE_NAMES)])


def select_small_files(names: Iterable[str], pattern: str) -> list[str]:
    """Return the names that match. Of several forms of a vocabulary, keep the one that is read."""
    matching = [name for name in names if re.fullmatch(pattern, name)]
    best = vocabulary_file(matching.__contains__)
    unused = {name for form in VOCABULARY_FILES if best and best not in form for name in form}
    return [name for name in matching if name not in unused]


class SmallFiles:
    """The versions of some small files. Create it before reading them, and check it afterwards.

    A check looks at the local disk or at the listing in memory. It never asks a remote store,
    because that would slow every switch between models.
    """

    def __init__(
        self, repository: Repository, pattern: str | None = None, names: Iterable[str] = ()
    ) -> None:
        """Record the files that match `pattern`, and those of `names` that exist."""
        self._commit, self._pattern, self._names = repository.commit, pattern, tuple(names)
        is_on_disk = isinstance(repository.folder, Path)  # true of the hub cache too
        self._repository = Repository(repository.folder) if is_on_disk else repository
        self._versions = self._scan()

    @property
    def version(self) -> object:
        """A value that identifies these files. For the hub, it is the commit."""
        return self._commit or sorted(self._versions.items())

    def check_unchanged(self) -> None:
        before, now = self._versions, self._scan()
        for name in sorted(before | now):
            if before.get(name) != now.get(name):
                change = "changed" if name in before else "appeared"
                raise LaunchError(
                    f"{self._repository.folder / name} has {change if name in now else 'vanished'} "
                    "since the model's files were listed. Load the model again once they are "
                    "complete, and write a new version to a new folder."
                )

    def content_hashes(self) -> dict[str, int]:
        """Hash each file, for comparison within this process only.

        Every start waits for this. `hash` is a 64-bit SipHash, which is much faster than SHA-256.
        A remote file is kept in memory once it is read, so the tokenizer does not fetch it again.
        """
        folder = self._repository.folder
        return {name: hash(read_bytes(folder / name)) for name in sorted(self._versions)}

    def _scan(self) -> dict[str, object]:
        repository, names = self._repository, list(self._names)
        if self._pattern:
            listed = repository.names_in("")
            if TEMPLATE_FOLDER in self._pattern:  # in a bucket, each folder costs a request
                listed += repository.names_in(TEMPLATE_FOLDER)
            names += select_small_files(listed, self._pattern)
        return {name: repository.version(name) for name in names if repository.has(name)}
