"""The kernels in plain torch. They define the results, and serve any device."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.nn.functional import pad

from slimgrad.errors import MessageError
from slimgrad.kernels import ranking, tiles
from slimgrad.kernels.operands import (
    NAN_BITS,
    WORD,
    Exchange,
    IndexCode,
    Operand,
    Signs,
    Sparse,
    SparseRows,
    Sum,
    Vector,
    ceil_div,
    check_factor,
    check_halves,
    check_terms,
    shape_of,
)
from slimgrad.kernels.reference_picks import add_picks as add_picks
from slimgrad.kernels.reference_picks import check_picks as check_picks
from slimgrad.kernels.reference_picks import extract_picks as extract_picks
from slimgrad.kernels.reference_softmax import exponentials as exponentials
from slimgrad.kernels.reference_softmax import normalizers as normalizers
from slimgrad.kernels.reports import DAMAGED, PEAK
from slimgrad.kernels.shards import (
    BF16,
    CHECK_TOTAL,
    COUNT,
    FP32,
    HEADER,
    INT8,
    SOME,
    STATED,
    WORDS,
    Layout,
    Messages,
    Shards,
    SignShards,
    check_messages,
)
from slimgrad.kernels.sketches import sketch as sketch
from slimgrad.kernels.tiles import LEAST_SPAN, SPAN_SHIFT, Format
from slimgrad.kernels.windows import Windows


def top_k(source: Operand, k: int) -> Sparse:
    """Pick the k largest magnitudes. NaN and inf rank highest, and ties go to the lower index."""
    check_terms(source)
    dense = _evaluate(source, shape_of(source))
    position = torch.arange(dense.numel(), device=dense.device)
    order = (_magnitude_bits(dense).long() << 32) - position
    indices = order.topk(k, sorted=False).indices.sort().values
    return Sparse(indices.int(), dense[indices])


def at_least(source: Operand, threshold: float) -> Sparse:
    """Pick every entry whose magnitude is not below the threshold, which includes NaN."""
    check_terms(source)
    dense = _evaluate(source, shape_of(source))
    indices = (~(dense.abs() < threshold)).nonzero().flatten()
    return Sparse(indices.int(), dense[indices])


def signs(source: Operand, block: int) -> Signs:
    """Take each entry's sign and each block's mean magnitude. A block is whole words."""
    check_terms(source)
    shape = shape_of(source)
    words, scales = [], []
    for part in _evaluate(source, shape).split(shape.sizes):
        words.append(_pack_bits(part.signbit()))
        blocks = ceil_div(len(part), block)
        rows = pad(part.abs(), (0, blocks * block - len(part))).view(blocks, block // WORD, WORD)
        # The order of the additions is part of the result: row by row, then by halves.
        total = _by_halves(sum(rows.unbind(1), start=part.new_zeros(blocks, WORD)))
        starts = torch.arange(blocks, device=part.device) * block
        scales.append(total / (len(part) - starts).clamp(max=block))
    return Signs(torch.cat(words), torch.cat(scales), block)


def assign(out: Vector, source: Operand) -> None:
    """Store the source, which may mention `out` itself."""
    check_terms(source, Sparse, SparseRows, Signs, Messages)
    check_messages(out, source)
    out.copy_(_evaluate(source, out))


def scale(out: Vector, factor: torch.Tensor, divide: bool) -> None:
    """Multiply or divide by one number, which stays on the device."""
    check_factor(factor, out)
    for part in out.parts:
        part.copy_(part.float() / factor.view(1) if divide else part.float() * factor.view(1))


def displace(weights: Sequence[torch.Tensor], residual: Vector, factor: np.ndarray) -> None:
    """Move 16-bit weights w to ``w - factor*residual``.

    The residual's memory keeps w and what rounding loses, for the same backend's `take_back`.
    """
    check_halves(weights, residual)
    for part, held, scale in zip(weights, residual.parts, factor.tolist(), strict=True):
        exact, (w, lost) = held.mul(-scale).add_(part), _halves(held, part.dtype)
        w.copy_(part)
        lost.copy_(exact.sub_(part.copy_(exact)))


def take_back(weights: Sequence[torch.Tensor], residual: Vector, factor: np.ndarray) -> None:
    """Put w back, and set ``residual = factor*(w - weights - lost)``."""
    check_halves(weights, residual)
    for part, held, scale in zip(weights, residual.parts, factor.tolist(), strict=True):
        w, lost = _halves(held, part.dtype)
        moved = w.float().sub_(part).sub_(lost).mul_(scale)
        part.copy_(w)
        held.copy_(moved)


def round_into(weights: Sequence[torch.Tensor], residual: Vector, exact: Vector) -> None:
    """Store `exact` in 16-bit weights, and subtract what they round away from the residual."""
    check_halves(weights, residual, exact)
    for part, held, wanted in zip(weights, residual.parts, exact.parts, strict=True):
        held.sub_(wanted - part.copy_(wanted))


def _halves(flat: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """See an fp32 tensor's memory as one tensor of a 16-bit type, and one in bf16."""
    halves = flat.view(torch.int16)
    return halves[: len(flat)].view(dtype), halves[len(flat) :].view(torch.bfloat16)


def gather(vector: Vector, indices: torch.Tensor) -> torch.Tensor:
    """Return the entries at rising indices."""
    return vector.joined()[indices]


def encode_shards(source: Operand, shards: Shards) -> tuple[torch.Tensor, Sparse]:
    """Return the top k of each shard, as joined messages and as those will be decoded."""
    dense = _evaluate(source, shards.check_source(source))
    messages = []
    for shard in shards.shards:
        picked = top_k(Vector([dense[shard.start :][: shard.length]]), shard.picks)
        values = picked.values
        if shard.sent > shard.picks:
            values = dense.new_zeros(shard.sent).index_add_(0, picked.indices, values)
        words = pack_indices(picked.indices, shard.code) if shard.code.words else dense[:0]
        messages.append(_frame(shard.sent, words, values, shards.format))
    (decoded,) = _decode_shards(message := torch.cat(messages), shards)
    return message, decoded


def extract_shards(source: Operand, shards: Shards, residual: Vector) -> torch.Tensor:
    """Return the same messages, and subtract what they hold from the residual."""
    shards.check_source(source, residual)
    message, decoded = encode_shards(source, shards)
    assign(residual, residual - decoded)
    return message


def encode_signs(source: Operand, layout: SignShards) -> torch.Tensor:
    """Return the scaled signs of each shard, as joined messages."""
    layout.check_source(source)
    exact, rows = signs(layout.split_terms(source), layout.block), layout.table[:-1]
    scales = exact.scales * 0 + 1 if layout.unit else exact.scales
    sections = exact.words.split(rows[:, WORDS].tolist()), scales.split(rows[:, COUNT].tolist())
    shards = zip(rows[:, STATED].tolist(), *sections, strict=True)
    return torch.cat([_frame(*shard, layout.format) for shard in shards])


def receive(message: torch.Tensor, layout: Layout, report: torch.Tensor) -> Messages:
    """Check each message's checksum, count and indices, and tell the report what was found."""
    message = layout.check_message(message)
    try:
        if isinstance(layout, Shards):
            numbers = (decoded.values for decoded in _decode_shards(message, layout))
        else:
            numbers = (values for _, values in _unframe(message, layout))
        for values in numbers:
            if len(values):
                report[PEAK].clamp_(min=_magnitude_bits(values).amax())
    except MessageError:
        report[DAMAGED] = 1
    return Messages(message, layout, report)


def pack_indices(indices: torch.Tensor, code: IndexCode) -> torch.Tensor:
    """Return the int64 words of an index code that has any."""
    indices = indices.long()
    low = (indices[:, None] >> torch.arange(code.low, device=indices.device)) & 1
    high = indices.new_zeros((code.words - code.low_words) * WORD)
    high[(indices >> code.low) + _ranks(code, indices.device)] = 1
    return torch.cat([_pack_bits(low.flatten()), _pack_bits(high)])


def unpack_indices(words: torch.Tensor, code: IndexCode) -> torch.Tensor:
    """Invert `pack_indices`, or raise MessageError."""
    bits = _unpack_bits(words)
    high = bits[code.low_words * WORD :].nonzero().flatten()
    if len(high) == code.count:
        low = bits[: code.count * code.low].view(code.count, code.low)
        low = (low << torch.arange(code.low, device=words.device)).sum(1)
        indices = (high - _ranks(code, words.device)) << code.low | low
        if indices[-1] < code.size and (indices.diff() > 0).all():
            return indices.int()
    raise MessageError(f"a message does not hold {code.count} rising indices below {code.size}")


def thin(
    x: torch.Tensor, code: IndexCode, dtype: torch.dtype, fair: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the words and the values of the entries that `ranking` puts first.

    The dimensions are samples, before, features and after. The code must have words.
    """
    ranking.check(x, code)
    indices = ranking.choose(x, code, fair)
    words = ranking.with_starts(pack_indices(indices, code), indices, code)
    return words, x.view(-1)[indices].to(dtype)


def unthin(
    words: torch.Tensor, values: torch.Tensor, code: IndexCode, dtype: torch.dtype
) -> torch.Tensor:
    """Put the values back in their places, flat, with zeros between them."""
    ranking.check_kept(words, values, code)
    out = values.new_zeros(code.size, dtype=dtype)
    return out.index_put_((unpack_indices(words[: code.words], code),), values.to(dtype))


def pack_mask(flat: torch.Tensor) -> torch.Tensor:
    """Return words with a bit for each entry that is positive or NaN."""
    return _pack_bits(~(flat <= 0))


def unpack_mask(words: torch.Tensor, value: float, size: int, dtype: torch.dtype) -> torch.Tensor:
    """Give `value` where a bit is set, and zero elsewhere."""
    check_groups(size, words)
    wide = torch.promote_types(dtype, torch.float32)
    return (_unpack_bits(words)[:size].to(wide) * value).to(dtype)


def pack_places(indices: torch.Tensor, windows: Windows) -> torch.Tensor:
    """Return each maximum's place in its window as a byte, and the last if several are the same.

    The dimensions are planes, windows, and the channels if they come last in memory.
    """
    offsets = windows.offsets(indices.device)
    turns = torch.arange(len(offsets), device=indices.device)
    places = offsets.new_zeros(windows.span + 1).scatter_reduce_(0, offsets, turns, "amax").byte()
    return places.take((indices - windows.origins(indices.device)).clamp_(0, windows.span))


def unpack_places(places: torch.Tensor, windows: Windows) -> torch.Tensor:
    return windows.offsets(places.device).take(places.long()).add_(windows.origins(places.device))


def quantize(source: torch.Tensor, form: Format, centers: torch.Tensor | None) -> torch.Tensor:
    """Round to 2 to 8 bits, after subtracting each feature's center. `tiles` has the format.

    An inf or NaN comes back as one of the two, and spoils its tile's other entries in those 64
    columns.
    """
    parts = form.parts(packed := form.blank_packed(source, centers))
    rows, columns, bits, by_column = form.rows, form.columns, form.bits, form.by_column
    depth, top = 32 // bits, 2**bits - 1
    x, height = form.matrix(source).float(), tiles.WORDS * depth
    if form.finds_centers:
        centers = parts["centers"].copy_(_centers(form.sample(source), form.centers == "typical"))
    if centers is not None:
        x = x - (centers if by_column else centers[:, None])
    x = pad(x, (0, -columns % WORD, 0, -rows % height)).contiguous()
    x = x.view(len(x) // height, height, -1, WORD)
    keys = _magnitude_bits(x).clamp(max=tiles.INFINITY)  # Devices differ in the bits of a NaN.
    tops = keys.amax(3, keepdim=True)
    levels, used = (y.sum(1, keepdim=True) for y in (tops >> tiles.LEVEL_SHIFT, tops > 0))
    typical = (levels // used.clamp(min=1) << tiles.LEVEL_SHIFT).int()
    keys = keys + (tops.amax(1, keepdim=True) - tops.maximum(typical))
    peaks = keys.amax(1 if by_column else (1, 3), keepdim=True).expand_as(x[:, :1])
    scales = (peaks.clamp(tiles.LEAST_SCALE, tiles.MOST_SCALE) + 0xFFFF) & ~0xFFFF
    scales = scales.where(peaks < tiles.INFINITY, tiles.INFINITY).view(torch.float32)
    x = (x * scales.reciprocal()).where(scales.isfinite(), 0).flatten(0, 1)
    low, high = x.amin(2, keepdim=True).clamp(max=0), x.amax(2, keepdim=True).clamp(min=0)
    above = (_magnitude_bits(high - low) - LEAST_SPAN).clamp(min=0)
    spans = (above + (1 << SPAN_SHIFT) - 1) >> SPAN_SHIFT
    inverse = torch.full_like(low, top) / _span(spans)
    shifts = _dither(x, form.dithered)[:, None, None]
    origins = (-low * inverse - shifts).round()
    codes = ((x * inverse + shifts).round() + origins).clamp(0, top)
    codes = codes.int().view(-1, depth, x[0].numel())
    words = (codes << bits * torch.arange(depth, device=x.device)[:, None]).sum(1).int()
    parts["codes"].copy_(words[: ceil_div(rows, depth), :columns])
    parts["scales"].copy_(scales.flatten(1)[:, :columns])
    parts["grids"].copy_(torch.cat([spans, origins.int()], 2)[:rows])
    return packed


def dequantize(
    packed: torch.Tensor, form: Format, centers: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    out, parts = form.blank(packed, centers, dtype), form.parts(packed)
    depth, top, row = 32 // form.bits, 2**form.bits - 1, torch.arange(form.rows, device=out.device)
    codes = parts["codes"][row // depth] >> (row % depth * form.bits).int()[:, None] & top
    spans, origins = parts["grids"].int().repeat_interleave(WORD, 1)[:, : form.columns].unbind(2)
    x = codes - origins - _dither(codes, form.dithered)[:, None]
    x = x * (_span(spans) * (1 / top)) * parts["scales"][row // depth // tiles.WORDS]
    if (centers := parts["centers"] if form.finds_centers else centers) is not None:
        x = x + (centers if form.by_column else centers[:, None])
    out.as_strided(x.shape, (form.columns, 1)).copy_(x)
    return out


def _centers(matrix: torch.Tensor, typical: bool) -> torch.Tensor:
    """Return an offset for each column, as fp32, from 27 scattered rows, ordered by their bits.

    It is the part that they all share, or else a `typical` entry: the median of medians of three.
    A mean would follow a few huge tokens.
    """
    turns = torch.arange(27, device=matrix.device) * tiles.DITHER & 0xFFFF
    keys = _ordered(matrix[turns * len(matrix) >> 16].float().view(torch.int32))
    if not typical:
        return _ordered(keys.amax(0).clamp(max=0).maximum(keys.amin(0))).view(torch.float32)
    for _ in range(3):
        keys = keys.unflatten(0, (-1, 3)).sort(1).values[:, 1]
    return _ordered(keys[0]).view(torch.float32)


def _ordered(bits: torch.Tensor) -> torch.Tensor:
    """Make a float's bits rise with its value, or turn that back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def _dither(x: torch.Tensor, dithered: bool) -> torch.Tensor:
    turns = torch.arange(len(x), device=x.device) * tiles.DITHER * dithered
    return turns.short().float() * tiles.DITHER_UNIT


def _span(codes: torch.Tensor) -> torch.Tensor:
    return ((codes << SPAN_SHIFT) + LEAST_SPAN).view(torch.float32)


def spare_zeros(
    values: torch.Tensor, words: torch.Tensor, scales: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rewrite the words and int16 scales of those groups of signs that hold a zero."""
    padding = 0, -len(values) % WORD
    rows = pad(values, padding).view(-1, WORD)
    zeros = pad(_magnitude_bits(values) == 0, padding).view(-1, WORD)
    sides = [(_magnitude_bits(rows) > 0) & (rows.signbit() == minus) for minus in (False, True)]
    up, down = (_by_halves(rows.abs().where(side, 0)) for side in sides)
    flags = sides[1].where((minus := down > up)[:, None], sides[0])
    (means,) = _pack_values(down.where(minus, up) / flags.sum(1).clamp(min=1), BF16)
    some = zeros.any(1) & rows.isfinite().all(1)
    return _pack_bits(flags.flatten()).where(some, words), (means & ~1 | minus | -SOME).where(
        some, scales
    )


def restore_zeros(values: torch.Tensor, words: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Correct the values that were decoded as if `spare_zeros` had rewritten no group."""
    means = (scales & (SOME - 2) | -SOME * (scales & 1)).view(torch.bfloat16).float()
    flagged = means[:, None].where(_unpack_bits(words).view(-1, WORD).bool(), 0) + 0.0
    some = (scales < 0).repeat_interleave(WORD)[: len(values)]
    return flagged.flatten()[: len(values)].where(some, values)


def check_groups(size: int, words: torch.Tensor) -> None:
    if len(words) != ceil_div(size, WORD):
        raise ValueError(f"the packed tensor does not have {size} entries")


def _evaluate(source: Operand, shape: Vector) -> torch.Tensor:
    if isinstance(source, Exchange):
        old = source.state.joined()
        assign(source.state, Sum(source.terms[:2]))
        source.gradient.copy_(old)
        source = source.afterwards
    total = None
    for weight, operand in source.terms:
        if isinstance(operand, Vector):
            term = operand.joined()
            weights = np.broadcast_to(weight, len(shape.sizes)).tolist()
            for part, factor in zip(term.split(shape.sizes), weights, strict=True):
                part.mul_(factor)
            total = term if total is None else total.add_(term)
    if total is None:
        total = shape.parts[0].new_zeros(shape.size)
    for weight, operand in source.terms:
        if isinstance(operand, Sparse):
            total.index_add_(0, operand.indices, operand.values * float(weight))
        elif isinstance(operand, SparseRows):
            for indices, values in zip(operand.indices, operand.values, strict=True):
                total.index_add_(0, indices, values * float(weight))
        elif isinstance(operand, Signs):
            total += _expand(operand, shape) * float(weight)
        elif isinstance(operand, Messages):
            _add_messages(total, operand, shape, float(weight))
    return total


def _add_messages(total: torch.Tensor, messages: Messages, shape: Vector, weight: float) -> None:
    if messages.report is not None and messages.report[DAMAGED]:
        return
    layout, source = messages.layout, messages.values or messages
    if isinstance(layout, SignShards):
        for packed in _decode_signs(messages.data, layout):
            total += _expand(packed, layout.split(shape)) * weight
        return
    assert isinstance(layout, Shards)
    pairs = zip(
        _decode_shards(messages.data, layout), _unframe(source.data, source.layout), strict=True
    )
    for decoded, (_, values) in pairs:
        total.index_add_(0, decoded.indices, values * weight)


def _frame(count: int, words: torch.Tensor, values: torch.Tensor, form: int) -> torch.Tensor:
    sections = [words.new_tensor([count, 0], dtype=torch.int32), words]
    sections += _pack_values(values, form) if len(values) else []
    message = torch.cat([section.view(torch.uint8) for section in sections if len(section)])
    halves = pad(message, (0, -len(message) % 8)).view(torch.int32)
    halves[1] = CHECK_TOTAL - halves.sum(dtype=torch.int32)
    return halves.view(torch.uint8)


def _unframe(
    message: torch.Tensor, layout: Layout
) -> Iterator[tuple[list[torch.Tensor], torch.Tensor]]:
    """Give each sender's words by shard, and its values, or raise MessageError."""
    each = layout.of(1)
    for sent in message.chunk(layout.senders):
        words, values = [], []
        for row, data in zip(each.table.tolist(), sent.split(each.sizes), strict=False):
            halves, rest = data.view(torch.int32), data[HEADER + 8 * row[WORDS] :]
            if halves.sum(dtype=torch.int32) != CHECK_TOTAL or halves[0] != row[STATED]:
                raise MessageError("a message does not match its checksum or its count")
            words.append(data.view(torch.int64)[1 : 1 + row[WORDS]])
            values.append(_unpack_values(rest, layout.format, row[COUNT]))
        yield words, torch.cat(values)


def _decode_shards(message: torch.Tensor, shards: Shards) -> Iterator[Sparse]:
    for words, values in _unframe(message, shards):
        indices = []
        for shard, coded in zip(shards.shards, words, strict=True):
            every = torch.arange(shard.sent, dtype=torch.int32, device=values.device)
            indices.append(
                shard.start + (unpack_indices(coded, shard.code) if len(coded) else every)
            )
        yield Sparse(torch.cat(indices), values)


def _decode_signs(message: torch.Tensor, layout: SignShards) -> Iterator[Signs]:
    for words, scales in _unframe(message, layout):
        yield Signs(torch.cat(words), scales, layout.block)


def _expand(packed: Signs, shape: Vector) -> torch.Tensor:
    words = packed.words.split([ceil_div(size, WORD) for size in shape.sizes])
    scales = packed.scales.split([ceil_div(size, packed.block) for size in shape.sizes])
    return torch.cat(
        [
            scale.repeat_interleave(packed.block)[:size] * (1 - 2 * _unpack_bits(bits)[:size])
            for bits, scale, size in zip(words, scales, shape.sizes, strict=True)
        ]
    )


def _pack_values(values: torch.Tensor, form: int) -> list[torch.Tensor]:
    if form == FP32:
        return [values.view(torch.int32).where(values.isfinite(), NAN_BITS)]
    if form == BF16:
        largest = torch.finfo(torch.bfloat16).max
        rounded = values.clamp(-largest, largest).bfloat16()
        return [rounded.view(torch.int16).where(values.isfinite(), NAN_BITS >> 16)]
    if form == INT8:
        rows = pad(values, (0, -len(values) % WORD)).view(-1, WORD)
        finite, fp32 = rows.isfinite().all(1, keepdim=True), torch.finfo(torch.float32)
        # A GPU would multiply by the inverse of a plain number.
        scales = rows.abs().amax(1, keepdim=True) / rows.new_full((1,), 127)
        scales = scales.clamp(fp32.tiny, fp32.max / 128)
        steps = (rows / scales).round().clamp(-127, 127).where(finite, 0).char()
        scales = scales.view(torch.int32).where(finite, NAN_BITS)
        return [scales.flatten(), steps.flatten()[: len(values)]]
    packed = signs(Vector([values]), WORD)
    return list(spare_zeros(values, packed.words, *_pack_values(packed.scales, BF16)))


def _unpack_values(data: torch.Tensor, form: int, count: int) -> torch.Tensor:
    groups = ceil_div(count, WORD)
    if form in (FP32, BF16) or not count:
        return data.view(torch.float32 if form == FP32 else torch.bfloat16)[:count].float()
    if form == INT8:
        scales = data.view(torch.float32)[:groups].repeat_interleave(WORD)
        return data[4 * groups :][:count].view(torch.int8) * scales[:count]
    scales = _unpack_values(data[8 * groups :], BF16, groups)
    words = data.view(torch.int64)[:groups]
    values = _evaluate(Signs(words, scales, WORD), Vector([scales.new_empty(count)]))
    return restore_zeros(values, words, data[8 * groups :].view(torch.int16)[:groups])


def _by_halves(rows: torch.Tensor) -> torch.Tensor:
    while rows.shape[1] > 1:
        rows = torch.add(*rows.chunk(2, dim=1))
    return rows[:, 0]


def _magnitude_bits(dense: torch.Tensor) -> torch.Tensor:
    return dense.view(torch.int32) & 0x7FFFFFFF


def _ranks(code: IndexCode, device: torch.device) -> torch.Tensor | int:
    return 0 if code.bitmap else torch.arange(code.count, device=device)


def _pack_bits(bits: torch.Tensor) -> torch.Tensor:
    rows = pad(bits.long(), (0, -len(bits) % WORD)).view(ceil_div(len(bits), WORD), WORD)
    return (rows << torch.arange(WORD, device=bits.device)).sum(1)


def _unpack_bits(words: torch.Tensor) -> torch.Tensor:
    return ((words[:, None] >> torch.arange(WORD, device=words.device)) & 1).flatten()
