"""A damaged file is refused by name, or gives exactly what was saved."""

import zipfile

import psutil
import pytest
import torch

from slimgrad import ConfigError
from slimgrad.checkpoint import files
from slimgrad.checkpoint.consolidation import entries_in
from slimgrad.checkpoint.format import Checkpoint
from tests.models import assert_same

CONTENT = {"format": 1, "state": {"a": torch.arange(1.0, 9), "b": torch.full((3,), 7.0)}, "n": 5}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.pt"


@pytest.fixture
def no_checksums():
    torch.serialization.set_crc32_options(False)
    yield
    torch.serialization.set_crc32_options(True)


def read(path, mmap=False):
    with files.reading(path, "state", 1, mmap=mmap) as content:
        return content


def refusal(path, mmap):
    try:
        content = read(path, mmap)
    except ConfigError as error:
        return str(error)
    assert_same(content, CONTENT)
    return None


def flip_a_value(path):
    data = bytearray(path.read_bytes())
    data[data.index(CONTENT["state"]["a"].numpy().tobytes())] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_flipped_bit_of_a_tensor_is_refused(path, mmap):
    files.write(path, CONTENT)
    assert refusal(path, mmap) is None
    flip_a_value(path)
    with pytest.raises(ConfigError, match=f"cannot load {path}: .*data/0' fails its checksum"):
        read(path, mmap)


@pytest.mark.parametrize("mmap", [False, True])
def test_damage_anywhere_is_refused_or_changes_nothing(path, mmap):
    files.write(path, CONTENT)
    whole = path.read_bytes()
    # One bit of each byte, and all bits of a tensor's entry in the zip's directory.
    name = whole.rindex(b"archive/data/0")
    flips = [(at, at % 8) for at in range(len(whole))]
    flips += [(at, bit) for at in range(name - 46, name) for bit in range(8)]
    edits = [(at, bytes([whole[at] ^ 1 << bit])) for at, bit in flips]
    edits += [(at, bytes(len(whole[at : at + 64]))) for at in range(0, len(whole), 32)]
    with path.open("r+b", buffering=0) as file:
        for at, new in edits:
            file.seek(0)
            file.write(whole[:at] + new + whole[at + len(new) :])
            error = refusal(path, mmap)
            assert error is None or error.startswith(f"cannot load {path}: it is ")


def test_a_script_that_turns_checksums_off_leaves_ours_on(path, no_checksums):
    files.write(path, CONTENT)
    assert not torch.serialization.get_crc32_options()
    assert_same(read(path), CONTENT)
    flip_a_value(path)
    with pytest.raises(ConfigError, match="fails its checksum"):
        read(path)


def test_a_file_that_was_saved_without_checksums_opens(path, no_checksums):
    torch.save(CONTENT, path)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is not None
    assert_same(read(path), CONTENT)


def test_entries_that_were_read_leave_the_memory_and_can_be_read_again(path):
    def resident():
        return sum(m.rss for m in psutil.Process().memory_maps() if m.path == str(path))

    entries = [torch.full([1 << 20], float(rank)) for rank in range(8)]
    files.write(path, {"format": 1, "by_rank": entries})
    file = files.mapped(path)
    for _ in range(2):
        for read, saved in zip(entries_in(file.content, file), entries, strict=True):
            assert torch.equal(read, saved)
            assert saved.nbytes <= resident() < 3 * saved.nbytes


def nested(levels, width):
    value = {}
    for _ in range(levels):
        value = dict.fromkeys(range(width), value)
    return value


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nested(12, 10), "repeats its own parts"),
        (lambda: nested(100, 1), "nested more than 50 levels"),
        (circular, "nested more than 50 levels"),
        (lambda: torch.zeros(1).expand(10**12), "repeats its own data, 4,000,000,000,0"),
        (lambda: [torch.zeros(10**5)] * 10**4, "repeats its own data"),
    ],
)
def test_state_that_would_unfold_beyond_memory_is_refused(path, make, message):
    content = {"format": 1, "state": make()}
    torch.save(content, path)
    with pytest.raises(ConfigError, match=f"cannot load {path}: .*{message}.*another copy"):
        read(path)
    with pytest.raises(ConfigError, match=f"the state is damaged: .*{message}"):
        Checkpoint.from_dict(content)


def test_what_optimizers_share_opens(path):
    flat, betas = torch.arange(5e6), (0.9, 0.99)
    groups = [{"betas": betas, "step": flat[0]} for _ in range(100)]
    sparse = torch.eye(3).to_sparse()
    files.write(path, {"format": 1, "state": [flat, *flat.split(10**6), groups, sparse]})
    whole, *parts, loaded, eye = read(path)["state"]
    assert torch.equal(whole, flat)
    assert torch.equal(torch.cat(parts), flat)
    assert loaded == groups
    assert torch.equal(eye.to_dense(), torch.eye(3))
