"""Our reader of safetensors headers, held to the library."""

import json

import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.checkpoint.formats import safetensors as header
from launcher.checkpoint.plan import RemoteFile
from server.errors import LaunchError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
TYPES = {
    "BOOL": ("bool", 1),
    "U8": ("uint8", 1),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "BF16": ("bfloat16", 2),
    "F16": ("float16", 2),
    "F32": ("float32", 4),
    "I64": ("int64", 8),
}


def pack(entries, data=b"", padding=0):
    text = json.dumps(entries).encode() + b" " * padding
    return len(text).to_bytes(8, "little") + text + data


def read(content):
    return header.read_header(RemoteFile("f", len(content)), lambda length: content[:length])


@st.composite
def files(draw):
    entries, data = {}, b""
    for name in draw(st.lists(st.text(max_size=6), unique=True, max_size=4)):
        dtype, shape = (
            draw(st.sampled_from(list(TYPES))),
            draw(st.lists(st.integers(0, 3), max_size=3)),
        )
        size = TYPES[dtype][1]
        for length in shape:
            size *= length
        offsets = [len(data), len(data) + size]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += draw(st.randoms(use_true_random=True)).randbytes(size)
    if draw(st.booleans()):
        entries["__metadata__"] = {"format": "pt"}
    return dict(draw(st.permutations(list(entries.items())))), data


def assert_same_verdict(content):
    try:
        theirs = dict(safetensors.deserialize(content))
    except safetensors.SafetensorError:
        with pytest.raises(LaunchError):
            read(content)
        return False
    ours = read(content)
    assert {tensor.name for tensor in ours} == set(theirs)
    for tensor in ours:
        view = theirs[tensor.name]
        assert list(tensor.shape) == view["shape"]
        assert view["dtype"] not in TYPES or tensor.dtype == TYPES[view["dtype"]][0]
        assert content[tensor.offset :][: len(view["data"])] == view["data"]
    return True


@seeded
@given(files(), st.integers(0, 9))
def test_sound_files_read_alike(file, padding):
    assert assert_same_verdict(pack(*file, padding))


@seeded
@given(files(), st.data())
def test_damaged_bytes_get_the_same_verdict(file, data):
    content = pack(*file)
    at = data.draw(st.integers(0, len(content)))
    removed = data.draw(st.sampled_from([0, 1, len(content)]))
    assert_same_verdict(content[:at] + data.draw(st.binary(max_size=1)) + content[at + removed :])


@seeded
@given(files(), st.sampled_from(["dtype", "shape", "data_offsets"]), st.data())
def test_wrong_fields_get_the_same_verdict(file, field, data):
    entries, content = file
    numbers = st.integers(-1, 12) | st.sampled_from([2**62, 2**64, 1.0])
    values = st.none() | numbers | st.lists(numbers, max_size=3) | st.sampled_from([*TYPES, "X"])
    name = data.draw(st.sampled_from(list(entries) or ["new"]))
    entries.setdefault(name, {})[field] = data.draw(values)
    assert_same_verdict(pack(entries, content))


def test_a_header_longer_than_the_first_read():
    entry = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}
    content = pack({"a": entry}, b"x", padding=header.FIRST_READ)
    assert read(content)[0].offset == len(content) - 1


def test_a_shard_with_as_many_tensors_as_a_large_4_bit_mixture():
    entries = {
        f"t{n}": {"dtype": "U8", "shape": [1], "data_offsets": [n, n + 1]} for n in range(105_508)
    }
    assert len(read(pack(entries, bytes(len(entries))))) == len(entries)


def test_limits(monkeypatch):
    monkeypatch.setattr(header, "MAX_TENSORS", 9)
    with pytest.raises(LaunchError, match=f"past {header.MAX_HEADER_BYTES}"):
        read((header.MAX_HEADER_BYTES + 1).to_bytes(8, "little") + b"{}")
    with pytest.raises(LaunchError, match=f"past {header.MAX_TENSORS}"):
        read(pack(dict.fromkeys(range(header.MAX_TENSORS + 1))))
