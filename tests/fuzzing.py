"""Three readers of untrusted input, each as a function of bytes that must not fail.

test_fuzzing.py gives them seeded bytes. With atheris installed, a longer search is::

    export NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(mktemp -d)
    python -m tests.fuzzing spec -max_total_time=180

The Triton decoders get forged messages under the interpreter, and must do as the reference does::

    FORGERIES=2000 TRITON_INTERPRET=1 python -m tests.kernels.test_triton interpret_all forgeries
"""

import contextlib
import copy
import functools
import json
import sys
from dataclasses import fields

import torch

from slimgrad import ConfigError, kernels, parse_spec
from slimgrad.checkpoint.saver import Saver
from slimgrad.codecs import message as framing
from slimgrad.codecs.corrected import CorrectedCodec
from slimgrad.codecs.sign import SignCodec
from slimgrad.codecs.sparse import SparseCodec, TopKCodec
from slimgrad.dropit.options import Options, parse_options
from slimgrad.errors import MessageError
from slimgrad.kernels import reports
from slimgrad.kernels.operands import Vector
from slimgrad.methods.registry import METHODS
from slimgrad.plan.timing import Echo, Rank
from tests.models import assert_same, seeded

KEYS = [
    key.name for kind in (Options, *(m.spec_type for m in METHODS.values())) for key in fields(kind)
]
VALUES = "sign", "estk", "int8", "true", "nan", "inf", "e", "1e999", "9" * 5000
WORDS = [*METHODS, *sorted(set(KEYS)), *VALUES, *':,=%|*[]{}"-_. \n\0٣²0123456789']


def spec(data):
    text = "".join(WORDS[byte % len(WORDS)] if byte > 127 else chr(byte) for byte in data)
    forms = [text, {"method": "topk", **dict(item.partition("=")[::2] for item in text.split(","))}]
    with contextlib.suppress(ValueError, RecursionError):
        forms.append({"method": "liec", "period": json.loads(text)})
    for form in forms:
        for parse in (parse_spec, parse_options):
            with contextlib.suppress(ConfigError):
                parsed = parse(form)
                assert parse(str(parsed)) == parsed


def message(data):
    """Edit a real message and mend its checksum, so that the edits reach the kernels."""
    kind, values, size, share, cut, *edits = data.ljust(5, b"\0")
    values, size, density = (
        ("fp32", "bf16", "int8", "sign")[values % 4],
        3 * size + 2,
        (share + 1) / 256,
    )
    x = Vector(torch.randn(size, generator=seeded(size)).split([1, size - 1]))
    codecs = (
        TopKCodec,
        CorrectedCodec,
        lambda *_: SignCodec(64, values.replace("sign", "bf16")),
        lambda *_: SparseCodec(values),
    )
    codec = codecs[kind % 4](density, values)
    packet = codec.pack(kernels.at_least(x, 3 * density), x) if kind % 4 == 3 else codec.encode(x)
    if kind % 4 == 1:
        packet = codec.correct(packet, lambda sent: sent.values)
    sent = packet.message[: len(packet.message) - (cut if cut < 20 else 0)].clone()
    for place, byte in zip(edits[::2], edits[1::2], strict=False) if len(sent) else ():
        sent[place * len(sent) // 256] = byte
    first = sent[: codec.layout(x).nbytes] if kind % 4 == 1 else sent
    if len(first) >= 8 and len(first) % 4 == 0:
        first.view(torch.int32)[1] += framing._TOTAL - first.view(torch.int32).sum(
            dtype=torch.int32
        )
    memory = torch.full((size + 300,), 7.0)
    with contextlib.suppress(MessageError):
        received = codec.receive(sent, x, reports.blank(x.device))
        for operand in received, getattr(received, "correction", received):
            kernels.assign(Vector([memory[100:101], memory[200 : 199 + size]]), operand)
    assert (memory[:100] == 7).all()
    assert (memory[101:200] == 7).all()
    assert (memory[199 + size :] == 7).all()


ODD = [
    *(None, True, -1, 0, 3, 2**70, 0.5, -1.0, 1e300, torch.nan, "", "0", b"x", [], [-1], [[2]], {}),
    *({0: 1}, {"0": {}}, {"0": torch.ones(30)}, {3: torch.ones(2)}, torch.ones(30).to_sparse()),
    *(torch.ones(30), torch.ones(5), torch.ones(()), torch.ones(30).long(), torch.ones(30) / 0),
    *(torch.ones(30, device="meta"), torch.ones(30, requires_grad=True), torch.ones(1).expand(30)),
]


@functools.cache
def _trained(text):
    rank = Rank(text, Echo(2), [30, 10])
    rank.step(torch.randn(40, generator=seeded(0)))
    return rank, Saver(rank.synchronizer).state_dict()


def state(data):
    """Walk into a real state, and replace, rename or remove what is there."""
    choices = iter(data)
    specs = "topk:two_way=true", "threshold", "momentum_delta:predictor=estk", "liec", "auto"
    rank, before = _trained(specs[next(choices, 0) % 5])
    Saver(rank.synchronizer).load_state_dict(before)
    saved = place = copy.deepcopy(before)
    for key, action, odd in zip(choices, choices, choices, strict=False):
        place, odd = place or saved or {0: 0}, ODD[odd % len(ODD)]
        key = list(place)[key % len(place)]
        if action % 4 and isinstance(place[key], dict):
            place = place[key]
            continue
        old = place.pop(key)
        if action % 3 == 1 and not isinstance(odd, list | dict):
            place[odd] = old
        elif action % 3:
            place[key] = copy.copy(odd) if isinstance(odd, dict) else odd
        place = saved
    try:
        Saver(rank.synchronizer).load_state_dict(saved)
    except ConfigError:
        assert_same(Saver(rank.synchronizer).state_dict(), before)
    else:
        rank.step(torch.ones(40))
        Saver(rank.synchronizer).load_state_dict(Saver(rank.synchronizer).state_dict())


TARGETS = {target.__name__: target for target in (spec, message, state)}

if __name__ == "__main__":
    import atheris

    torch.set_num_threads(1)
    for name, module in list(sys.modules.items()):
        for member in vars(module).values() if name.startswith("slimgrad") else ():
            for function in vars(member).values() if isinstance(member, type) else [member]:
                if getattr(function, "__globals__", None) is vars(module):
                    atheris.instrument_func(function)
    atheris.Setup(sys.argv[1:], TARGETS[sys.argv[1]])
    atheris.Fuzz()
