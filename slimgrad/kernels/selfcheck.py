"""Comparing a set of kernels with the reference, on the device at hand."""

from collections.abc import Iterator, Sequence
from types import ModuleType

import numpy as np
import torch

from slimgrad.kernels import reference, reports
from slimgrad.kernels.operands import Exchange, IndexCode, Vector, mean
from slimgrad.kernels.picks import Part, Picks, Units
from slimgrad.kernels.reference_softmax import ByRow
from slimgrad.kernels.shards import VALUES, Messages, Shard, Shards, SignShards
from slimgrad.kernels.tiles import Format
from slimgrad.kernels.windows import Windows

_OWN_EXPONENTIAL = "normalizers", "exponentials"


def _is_close(ours: torch.Tensor, wanted: torch.Tensor) -> bool:
    return torch.allclose(ours, wanted, rtol=1e-5 + torch.finfo(wanted.dtype).eps, atol=1e-7)


def compare(
    backend: ModuleType,
    device: torch.device,
    sizes: Sequence[int] = (4500, 1, 70, 2100),
    dtypes: Sequence[torch.dtype] = (torch.float32,),
) -> None:
    """Raise AssertionError, naming the first kernel whose result differs."""
    data = torch.randn(3, sum(sizes), generator=torch.Generator().manual_seed(0), device="cpu")
    data[2] = data[2].round()  # Ties.
    expected = exercise(reference, data.float().clone(), sizes, dtypes)
    found = exercise(backend, data.float().to(device, copy=True), sizes, dtypes)
    for (name, ours), (_, wanted) in zip(found, expected, strict=True):
        agrees = _is_close if name in _OWN_EXPONENTIAL else torch.equal
        if not agrees(ours.cpu(), wanted):
            raise AssertionError(f"{name} differs from the reference")


def exercise(
    backend: ModuleType, data: torch.Tensor, sizes: Sequence[int], dtypes: Sequence[torch.dtype]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Run each kernel that needs no answer from the device, in each of its forms."""
    g, e, r = (Vector(row.split(list(sizes))) for row in data)
    for dtype in dtypes:
        flat = data[0].to(dtype)
        yield "pack_mask", (words := backend.pack_mask(flat))
        yield "unpack_mask", backend.unpack_mask(words, 1.25, g.size, dtype)
        matrix = flat[: g.size // (width := min(g.size, 70)) * width].view(-1, width)
        means = data[1, : len(matrix)].clone()
        for form, centers in (
            (Format.of(matrix, 4, True, True, "typical"), None),
            (Format.of(matrix, 6, False, False, "given"), means),
        ):
            packed = backend.quantize(matrix, form, centers)
            yield from (("quantize", part) for part in form.parts(packed).values())
            yield "dequantize", backend.dequantize(packed, form, centers, dtype)
        if dtype is not torch.double:
            logits = flat[: g.size // 3 * 3].view(3, -1)
            tops, sums = backend.normalizers(logits)
            yield from (("normalizers", part) for part in (tops, sums))
            places = torch.arange(3, device=data.device)[:, None] * (logits.shape[1] // 2)
            by_row = ByRow(tops, sums, places, sums)
            yield "exponentials", backend.exponentials(logits, 1, by_row, dtype)
            rising = matrix * torch.arange(1, width + 1, device=data.device).to(dtype)
            for x, share, fair in (rising.repeat(2, 1), 3, True), (matrix.round(), 10, False):
                code = IndexCode.smallest(x.numel(), x.numel() // share + 1)
                kept = backend.thin(x[:, None, :, None], code, dtype, fair)
                yield from (("thin", part) for part in kept)
                yield "unthin", backend.unthin(*kept, code, dtype)
    windows = Windows(-9, (1, 3, 4), (1, 16, 2), (1, 3, 3), (1, 8, 1))
    indices = torch.arange(10 * 12 * 5, device=data.device).view(10, 12, 5) % 41
    yield "pack_places", (places := backend.pack_places(indices, windows))
    yield "unpack_places", backend.unpack_places(places, windows)
    decay, picks = np.linspace(0.5, 1, len(sizes)), []
    for source, share in (r, 3), (Exchange(g, e, 1.0), 100), (Exchange(g, e, decay, r * 1.1), 20):
        picks.append(picked := backend.top_k(source, k := g.size // share + 1))
        yield from (("top_k", part) for part in (picked.indices, picked.values, data))
        code = IndexCode.smallest(g.size, k)
        yield "pack_indices", backend.pack_indices(picked.indices, code)
        yield "gather", backend.gather(r, picked.indices)
    backend.assign(e, Exchange(g, e, 1.0, weight=-decay))
    yield "assign", data
    for dtype in torch.bfloat16, torch.half:
        weights = (flat := data[0].to(dtype)).split(list(sizes))
        backend.displace(weights, e, decay)
        yield "displace", flat.mul_(0.75)
        backend.take_back(weights, e, decay)
        yield from (("take_back", part) for part in (flat, data))
        backend.round_into(weights, e, g)
        yield from (("round_into", part) for part in (flat, data))
    signs = backend.signs(g + e * decay, 128)
    yield from (("signs", part) for part in (signs.words, signs.scales))
    for out, total in (e, e - picks[1]), (r, mean(picks)), (g, g + e + r * 0.3 - signs):
        backend.assign(out, total)
        yield "assign", data
    yield "sketch", backend.sketch(g, 12345)
    # An index code, an empty shard, a shard that is sent whole, and a bitmap.
    first, last = g.size * 2 // 3, g.size - g.size * 2 // 3 - 1
    cut = [
        (0, first, first // 25 + 1),
        (first, 0, 0),
        (first, 1, 1),
        (first + 1, last, -(-last // 2)),
    ]
    cut_up = [Shard(start, length, picks, picks) for start, length, picks in cut]
    for values in VALUES:
        shards = Shards(cut_up, values)
        message, sent = backend.encode_shards(r, shards)
        yield from (("encode_shards", part) for part in (message, sent.indices, sent.values))
    later = backend.extract_shards(Exchange(g, e, decay, weight=-decay), shards, e)
    yield from (("extract_shards", part) for part in (later, data))
    report = reports.blank(data.device)
    both = backend.receive(torch.cat([message, later]), shards.of(2), report)
    backend.assign(g, g + both * 0.5)
    yield from (("receive", part) for part in (report, data))
    layout = SignShards(sizes, shards.cuts, 128, "bf16")
    votes = [backend.encode_signs(source, layout) for source in (g + e, Exchange(g, e, decay))]
    yield from (("encode_signs", part) for part in (*votes, data))
    both = backend.receive(torch.cat(votes), layout.of(2), report)
    backend.assign(r, r * decay - Messages(votes[0], layout) + both * 0.5)
    yield from (("receive", part) for part in (report, data))
    backend.assign(r, r + backend.receive(message ^ 1, shards, report))
    yield from (("receive", part) for part in (report[reports.DAMAGED], data))
    yield from _exercise_picks(backend, data, sizes, shards.cuts)
    yield from _exercise_bf16(backend, data, sizes)


def _exercise_picks(
    backend: ModuleType, data: torch.Tensor, sizes: Sequence[int], cuts: Sequence[int]
) -> Iterator[tuple[str, torch.Tensor]]:
    g, e, v = (Vector(row.split(list(sizes))) for row in (data[0], data[1], data[2].abs()))
    parts = [Part(size, i % 2, i % 3, 5, 23) for i, size in enumerate(sizes)]
    pairs = data[:2].t().abs().add(0.5).repeat(3, 1).contiguous()
    report = reports.blank(data.device)
    for group, units in (19, Units(pairs, pairs, v)), (40, Units(pairs, pairs)), (7, Units(pairs)):
        picks = Picks(parts, cuts, group)
        both = torch.cat([backend.extract_picks(each, picks, units, 0.75) for each in (g, e)])
        yield from (("extract_picks", part) for part in (both, data))
        backend.check_picks(both, picks, report)
        backend.add_picks(g, both, picks, pairs, report)
        yield from (("add_picks", part) for part in (report, data))
    backend.check_picks(both ^ 1, picks, report)
    backend.add_picks(g, both, picks, pairs, report)
    yield from (("check_picks", part) for part in (report, data))


def _exercise_bf16(
    backend: ModuleType, data: torch.Tensor, sizes: Sequence[int]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each part is in bf16 in some of the Vectors, and in fp32 in the others."""

    def mixed(row: torch.Tensor, turn: int) -> Vector:
        parts = enumerate(row.split(list(sizes)), turn)
        return Vector([part.bfloat16() if i % 2 else part.clone() for i, part in parts])

    g, e, v = mixed(data[0], 0), mixed(data[1], 1), mixed(data[2].abs(), 1)
    pairs = data[:2].t().abs().add(0.5).repeat(3, 1).contiguous()
    picks = Picks(
        [Part(size, i % 2, i % 3, 5, 23) for i, size in enumerate(sizes)], (0, g.size), 19
    )
    message = backend.extract_picks(e, picks, Units(pairs, pairs, v), 0.75)
    yield from (("extract_picks", part) for part in (message, e.joined()))
    backend.add_picks(e, message, picks, pairs, reports.blank(data.device))
    yield "add_picks", e.joined()
    yield "sketch", backend.sketch(e, 12345)
    for out, divide in (g, False), (e, False), (g, True), (e, True):
        backend.scale(out, data.new_full([], 0.3), divide)
        yield "scale", out.joined()
