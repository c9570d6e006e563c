import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from server.frontend.text.detokenizer import Detokenizer, StopStringMatcher
from server.frontend.text.tokenizer import load_tokenizer

repeatable = settings(derandomize=True, database=None, deadline=None)

WORDS = ["▁", "▁Hello", "▁world", "s", "\ufffd"]
SENTENCEPIECE = {piece: i for i, piece in enumerate([f"<0x{b:02X}>" for b in range(256)] + WORDS)}
SENTENCEPIECE_DECODERS = {
    "llama": [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ],
    "metaspace": [decoders.ByteFallback(), decoders.Metaspace()],
}


@pytest.fixture(scope="module")
def smollm2(smollm2_folder):
    return load_tokenizer(smollm2_folder, smollm2_folder, None)


@pytest.fixture(params=SENTENCEPIECE_DECODERS)
def sentencepiece(request, tmp_path):
    backend = Tokenizer(models.BPE(SENTENCEPIECE, [], byte_fallback=True))
    backend.decoder = decoders.Sequence(SENTENCEPIECE_DECODERS[request.param])
    backend.save(str(tmp_path / "tokenizer.json"))
    return load_tokenizer(tmp_path, tmp_path, None)


def pieces(tokenizer, ids, skip=True):
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=skip)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@repeatable
@given(st.lists(st.integers(0, 300) | st.integers(0, 49200), max_size=30), st.booleans())
def test_any_tokens_add_up_to_the_librarys_text(smollm2, ids, skip):
    assert "".join(pieces(smollm2, ids, skip)) == smollm2.decode(ids, skip_special_tokens=skip)


def test_a_split_character_is_held_until_it_is_whole(smollm2):
    streamed = pieces(smollm2, smollm2.encode("𒀀 ꙮ"))
    assert streamed[0] == ""
    assert "".join(streamed) == "𒀀 ꙮ"


def test_invalid_bytes_do_not_stall_the_stream(sentencepiece):
    assert pieces(sentencepiece, [0xFF, 0x80, 0xE2, 0x41, 0xE2]) == [
        *("\ufffd", "\ufffd", "", "\ufffdA", ""),
        "\ufffd",  # A character that never ended.
    ]


def test_leading_spaces_survive_with_sentencepiece(sentencepiece):
    ids = [*(SENTENCEPIECE[word] for word in WORDS), *" é".encode()]
    expected = [" ", " Hello", " world", "s", "\ufffd", " ", "", "é", ""]
    assert pieces(sentencepiece, ids) == expected


@repeatable
@given(
    st.lists(st.text("abc", max_size=3), max_size=12),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
    st.booleans(),
)
def test_stop_strings_cut_the_same_however_the_text_is_split(chunks, stops, keep):
    text = expected = "".join(chunks)
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if keep else end - max(map(len, ending))]
            break

    scanner, shown = StopStringMatcher(stops, keep_match=keep), ""
    for chunk in chunks:
        shown += scanner.push(chunk)
        if scanner.matched:
            break
    assert shown + scanner.flush() == expected


def test_only_what_may_begin_a_stop_string_is_held():
    scanner = StopStringMatcher(["\n\nQ:"], keep_match=False)
    assert [*map(scanner.push, ["a\nb\n", "\n", "\n", "A"])] == ["a\nb", "", "\n", "\n\nA"]
