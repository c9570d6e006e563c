"""Converts a SentencePiece `tokenizer.model` as transformers does."""

import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers
from tokenizers.models import BPE

from server.errors import LaunchError
from server.files import read_bytes
from server.frontend.text.vocabulary.classes import sentencepiece_decoder

_REMEDY = "give --tokenizer-path a folder with this model's tokenizer.json."


class SentencePieceModel:
    def __init__(self, path: Path) -> None:
        try:
            from google.protobuf.message import DecodeError
            from sentencepiece.sentencepiece_model_pb2 import ModelProto
        except ImportError as error:
            raise LaunchError(
                f"{path} is the only tokenizer there. Install launch-server[sentencepiece], "
                f"or {_REMEDY}"
            ) from error
        try:
            self._proto = proto = ModelProto.FromString(read_bytes(path))
        except DecodeError:
            proto = ModelProto()
        if not proto.pieces or proto.trainer_spec.model_type != proto.trainer_spec.BPE:
            raise LaunchError(f"{path} is not a SentencePiece BPE model. Replace it, or {_REMEDY}")
        self._pieces = list(proto.pieces)
        self._ids = {piece.piece: id for id, piece in enumerate(self._pieces)}

    def symbols(self, *, user_defined: bool) -> list[AddedToken]:
        """Return the control and user-defined pieces, which no merge produces."""
        return [
            AddedToken(piece.piece, normalized=False, special=piece.type == piece.CONTROL)
            for piece in self._pieces
            if piece.type == piece.CONTROL or (user_defined and piece.type == piece.USER_DEFINED)
        ]

    def named_tokens(self) -> dict[str, str]:
        spec = self._proto.trainer_spec
        roles = [role for role in ("bos", "eos", "unk") if getattr(spec, f"{role}_id") >= 0]
        return {f"{role}_token": getattr(spec, f"{role}_piece") for role in roles}

    def bpe(self) -> BPE:
        """Build the BPE model for a tokenizer class, which ranks merges by token id."""
        return BPE(self._ids, _merges(self._pieces))

    def backend(self, *, legacy: bool) -> Tokenizer:
        """Build a whole tokenizer from the model's own settings, for use without a class."""
        spec, trainer = self._proto.normalizer_spec, self._proto.trainer_spec
        normal = [piece for piece in self._pieces if piece.type == piece.NORMAL]
        normal.sort(key=lambda piece: -piece.score)
        whole = [piece.piece for piece in self._pieces if piece.type == piece.USER_DEFINED]
        model = BPE(
            self._ids,
            _merges(normal),
            unk_token=trainer.unk_piece,
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
            ignore_merges=bool(whole),
        )
        steps: list[Any] = []
        if spec.precompiled_charsmap:
            steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
        if spec.remove_extra_whitespaces:
            steps.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
        steps.append(normalizers.Replace(" ", "▁"))
        if spec.add_dummy_prefix and legacy:  # Metaspace adds no prefix before a space
            steps.append(normalizers.Replace(Regex(r"\A▁"), "▁▁"))
        scheme = "never" if not spec.add_dummy_prefix else "always" if legacy else "first"
        splits: list[Any] = [pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)]
        if whole:
            longest_first = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
            splits.append(pre_tokenizers.Split(Regex(longest_first), "isolated"))
        backend = Tokenizer(model)
        backend.normalizer = normalizers.Sequence(steps)
        backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
        backend.decoder = sentencepiece_decoder(has_prefix=spec.add_dummy_prefix)
        return backend


def _merges(ranked: list[Any]) -> list[tuple[str, str]]:
    """List every way to form each piece from two other pieces."""
    texts = dict.fromkeys(piece.piece for piece in ranked)
    cuts = ((text[:cut], text[cut:]) for text in texts for cut in range(1, len(text)))
    return [(left, right) for left, right in cuts if left in texts and right in texts]
