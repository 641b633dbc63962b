"""Values and tensors arrive whole, over a transport that has no all-to-all."""

import weakref

import pytest
import torch

from slimgrad.checkpoint import files
from slimgrad.checkpoint.disks import Disks
from slimgrad.comm import objects
from slimgrad.comm.agreement import gather_bytes, on_all_ranks
from tests.comm.strict import Strict, run_strictly
from tests.models import assert_same, seeded

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def only_a_ring(monkeypatch):
    def all_gather(self, name, message, sizes):
        assert len(set(sizes)) == 1 or max(sizes) == sum(sizes), f"'{name}' needs an all-to-all"
        return stock(self, name, message, sizes)

    stock = Strict.all_gather
    monkeypatch.setattr(Strict, "all_gather", all_gather)
    monkeypatch.delattr(Strict, "all_to_all")
    monkeypatch.setattr(objects, "_PIECE", 37)


def item(rank):
    numbers = torch.randn(2, 3, 4, 5 + rank, generator=seeded(rank))
    return {
        "strided": numbers.to(memory_format=torch.channels_last),
        "gaps": numbers[1, :, ::2],
        "none": torch.zeros(0, 3),
        "inner": {0: torch.tensor(1.0 * rank), "narrow": numbers.bfloat16(), "flags": numbers > 0},
        "sparse": torch.eye(3).to_sparse(),
        "plain": [rank, (0.9, None), "text"],
    }


def assert_is(found, rank):
    assert_same(found, item(rank))
    assert found["strided"].stride() == item(rank)["strided"].stride()


def test_an_item_reaches_its_target_as_a_copy():
    def rank(transport):
        own = item(transport.rank)
        for source, target in (0, 2), (2, 1), (1, 1):
            moved = objects.move(transport, CPU, own, source, target)
            if transport.rank == target:
                assert_is(moved, source)
                assert moved["strided"].data_ptr() != own["strided"].data_ptr()
            else:
                assert moved is None
        assert gather_bytes(transport, "own", b"x" * transport.rank, CPU) == [b"", b"x", b"xx"]

    run_strictly(3, rank)


def write(transport, path):
    with objects.gathering(transport, CPU, item(transport.rank)) as items:
        if transport.rank == 0:
            files.write(path, {"items": items})


@pytest.mark.parametrize("mmap", [False, True])
def test_items_that_travel_as_they_are_written_make_an_ordinary_file(mmap, tmp_path):
    run_strictly(3, lambda transport: write(transport, tmp_path / "all.pt"))
    files.verify(tmp_path / "all.pt")
    loaded = torch.load(tmp_path / "all.pt", weights_only=True, mmap=mmap)["items"]
    assert len(loaded) == 3
    for rank, found in enumerate(loaded):
        assert_is(found, rank)


def test_rank_0_lets_go_of_each_tensor_once_it_is_written(tmp_path, monkeypatch):
    def take(reader, like):
        held.append(len(alive))
        tensor = stock(reader, like)
        alive.add(tensor.untyped_storage())
        return tensor

    stock, alive, held = objects._Reader.take, weakref.WeakSet(), []
    monkeypatch.setattr(objects._Reader, "take", take)
    run_strictly(3, lambda transport: write(transport, tmp_path / "all.pt"))
    assert len(held) == 3 * 6
    assert max(held) <= 1


@pytest.mark.parametrize("room", [0, 3])
def test_a_disk_that_fills_meanwhile_is_an_error_on_all_ranks(room, tmp_path, monkeypatch):
    def take(reader, like):
        if next(turns, None) is None:
            raise RuntimeError("no space left")
        return stock(reader, like)

    def rank(transport):
        with pytest.raises(OSError, match=r"cannot write .*all\.pt: no space left"):
            on_all_ranks(transport, CPU, lambda: write(transport, tmp_path / "all.pt"))

    stock, turns = objects._Reader.take, iter(range(3 * room))
    monkeypatch.setattr(objects._Reader, "take", take)
    run_strictly(3, rank)
    assert not list(tmp_path.iterdir())


def test_a_file_reaches_the_disks_that_lack_it(tmp_path):
    def rank(transport):
        (disk := tmp_path / str(transport.rank // 2)).mkdir(exist_ok=True)
        (disk / f"from{transport.rank // 2}").write_text(disk.name * 9)
        assert Disks(transport, CPU).fetch(disk, lambda *_: True) == {"from0", "from1"}
        return {path.name: path.read_text() for path in disk.iterdir()}

    assert run_strictly(4, rank) == [{"from0": "0" * 9, "from1": "1" * 9}] * 4
