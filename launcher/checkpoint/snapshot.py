"""One version of a model. `resolve` makes it, and every start, update and resume loads one."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.checkpoint.checkpoint import as_launch_error
from launcher.checkpoint.options import CheckpointOptions
from launcher.checkpoint.sources.small_files import SmallFiles
from launcher.checkpoint.weights import WeightSet
from server.core.config import ModelConfig, PoolingTask
from server.errors import LaunchError
from server.frontend.text.vocabulary.proxy import start_proxy

if TYPE_CHECKING:
    from launcher.checkpoint.tower import TowerCheckpoint
    from server.frontend.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True, eq=False)
class Snapshot:
    """A model's config, weights, tokenizer, template, pooling and generation defaults.

    All of them are resolved together. A part that is read later is checked against the file
    versions recorded then, so two versions are never mixed. Every method blocks.
    """

    options: CheckpointOptions
    config: ModelConfig  # for a pickle, `tied_head` is final only in the plan
    task: PoolingTask | None  # None for a model that generates text
    commit: str | None  # of a hub model
    folder: Path
    tokenizer_folder: Path
    has_tokenizer: bool
    fingerprint: str  # a hash of the files' names and versions, not of their content
    weights: WeightSet
    config_files: tuple[SmallFiles, ...]  # includes all of the draft model's small files
    tokenizer_files: tuple[SmallFiles, ...]  # everything that `load_tokenizer` reads

    @property
    def tower(self) -> "TowerCheckpoint | None":
        """The vision tower's weights and preprocessor config. A pickle must be described first."""
        return self.weights.checkpoints[0].tower

    @property
    def tower_error(self) -> str | None:
        """Why the plan leaves out a vision tower that the config describes."""
        return self.weights.checkpoints[0].tower_error

    def load_tokenizer(
        self, previous: "Tokenizer | None" = None, *, use_proxy: bool = False
    ) -> "Tokenizer":
        """Load the tokenizer, with `previous`'s parts where the folders have none.

        Raise `LaunchError` if its files have changed since `resolve`. With `use_proxy`, a
        child process may load the vocabulary.
        """
        proxy = start_proxy(self.tokenizer_folder) if use_proxy else None
        from server.frontend.text.tokenizer import load_tokenizer

        try:
            tokenizer = load_tokenizer(
                self.folder,
                self.tokenizer_folder,
                self.options.chat_template,
                required=self.weights.format != "dummy",
                config_overrides=self.options.config_overrides,
                chat_options=self.options.chat,
                previous=previous,
                generates=self.task is None and not self.options.is_draft,
                proxy=proxy,
            )
            self._check_answer_tokens(tokenizer)
            return tokenizer
        except BaseException:
            if proxy is not None:
                proxy.close()
            raise
        finally:  # after reading, to catch a write during the load too
            _check_unchanged(self.tokenizer_files)

    def _check_answer_tokens(self, tokenizer: "Tokenizer") -> None:
        for token in (self.task and self.task.answers) or ():
            if isinstance(token, str):
                token_id = tokenizer.backend.token_to_id(token)
                if token_id is None or token_id >= self.config.vocab_size:
                    raise LaunchError(
                        f"classifier_from_token names {token!r}, which is not a token of "
                        f"{self.options.model_path}. Spell it as its tokenizer.json does."
                    )

    def tokenizer_digest(self) -> str:
        """Hash the tokenizer's files and options, to compare two snapshots of one process."""
        try:
            hashes = [files.content_hashes() for files in self.tokenizer_files]
        finally:
            _check_unchanged(self.tokenizer_files)
        options = self.options
        return digest_of(hashes, options.chat_template, options.config_overrides, options.chat)

    def check_unchanged(self) -> None:
        """Raise `LaunchError` if any file has changed, appeared or vanished since `resolve`."""
        self.weights.check_unchanged()
        if self.tower and self.tower.own_files:
            self.tower.check_unchanged()
        _check_unchanged(self.config_files + self.tokenizer_files)

    def make_current(self) -> None:
        """Make later starts use this version. Call it last, so a failed load changes nothing."""
        # A dummy start downloads no weights, so it must not replace a commit that has them.
        has_weights = self.weights.format != "dummy"
        for checkpoint in self.weights.checkpoints:
            checkpoint.repository.make_current(replace=has_weights)


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _check_unchanged(groups: tuple[SmallFiles, ...]) -> None:
    with as_launch_error():
        for files in groups:
            files.check_unchanged()
