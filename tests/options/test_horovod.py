"""Each option of hvd.DistributedOptimizer equals stock under a lossless spec, or is refused."""

import inspect
from dataclasses import dataclass
from functools import cache, partial

import horovod.torch as hvd
import pytest

import hvd_compress
from slimgrad import ConfigError
from tests import launch
from tests.models import flat
from tests.options.sweep import (
    GRADIENTS,
    LOSSY,
    STEPS,
    UPDATES,
    Model,
    Untried,
    assert_all_compressed,
    assert_counted,
    assert_listed,
    assert_moved_alike,
    grouped,
    over,
    plan,
)

pytestmark = pytest.mark.slow


@dataclass(frozen=True)
class Row:
    options: object  # Or a function of the model that returns them.
    sparse: bool = False
    passes: int = 0  # For set_backward_passes_per_step.
    refusal: str = ""


@cache
def some_ranks():
    return hvd.add_process_set([0, hvd.size() - 1] if hvd.size() > 2 else [1])


def by_layer(model):
    return {"groups": [list(model.head.parameters()), list(model.block.parameters())]}


OPS = {"Average", "Sum", "Adasum", "Min", "Max", "Product"}
TABLE = {
    "optimizer": [Row({})],
    "compression": Untried("it is slimgrad's, in every row"),
    "named_parameters": [
        Row({"named_parameters": None}),
        Row(lambda model: {"named_parameters": list(model.named_parameters())[::-1]}),
    ],
    "backward_passes_per_step": [
        Row({"backward_passes_per_step": 3}),
        Row({"backward_passes_per_step": 2, "groups": 2, "op": hvd.Sum}),
    ],
    "set_backward_passes_per_step": [Row({}, passes=2)],
    "op": Untried("each has a row of its own"),
    "Average": Untried("it is the default"),
    "Sum": [Row({"op": hvd.Sum}), Row({"op": hvd.Sum}, sparse=True)],
    **{op: [Row({"op": getattr(hvd, op)}, refusal=op)] for op in sorted(OPS - {"Average", "Sum"})},
    "gradient_predivide_factor": [Row({"gradient_predivide_factor": 4.0})],
    "num_groups": [Row({"num_groups": 3})],
    "groups": [Row({"groups": 1}), Row(by_layer)],
    "sparse_as_dense": [Row({"sparse_as_dense": dense}, sparse=True) for dense in (False, True)],
    "process_set": [
        Row(lambda _: {"process_set": some_ranks()}),
        Row(lambda _: {"process_set": some_ranks(), "op": hvd.Sum}),
    ],
}


def test_every_option_is_listed():
    wrapper = hvd.optimizer._DistributedOptimizer
    assert_listed(inspect.signature(hvd.DistributedOptimizer).parameters, TABLE)
    assert_listed([name for name in vars(wrapper) if name.startswith("set_")], TABLE)
    ops = (name for name, value in vars(hvd.mpi_ops).items() if type(value) is type(hvd.Sum))
    assert_listed([name for name in ops if name.istitle()], TABLE)


def run(row, spec, steps=STEPS, model=None):
    model = model or Model(row.sparse)
    optimizer = grouped(model, 0 if row.sparse else 0.9)
    options = {"named_parameters": model.named_parameters()}
    options |= row.options(model) if callable(row.options) else row.options
    if spec:
        options["compression"] = compression = hvd_compress.from_spec(spec, optimizer)
    optimizer = hvd.DistributedOptimizer(optimizer, **options)
    if row.passes:
        optimizer.set_backward_passes_per_step(row.passes)
    passes = optimizer.backward_passes_per_step
    for step in range(steps):
        optimizer.zero_grad()
        for part in range(passes):
            (model(hvd.rank(), step * passes + part) / passes / hvd.size()).backward()
        optimizer.step()
    if spec:
        if is_shared(optimizer.process_set):
            assert_counted(compression.stats(), steps)
        compression.remove()
    hvd.barrier()  # A rank outside the process set must not run ahead, and shut down.
    return dict(model.named_parameters()), is_shared(optimizer.process_set)


def is_shared(process_set):
    return process_set.included() and process_set.size() > 1


def equals_stock(row, engine):
    node_size = 2 if engine.size == 4 else 1
    stock = flat(run(row, None)[0].values())
    for spec in (GRADIENTS, UPDATES):
        assert_moved_alike(flat(run(row, over(node_size, spec))[0].values()), stock, spec)
    (lossy, shared), (stock, _) = (run(row, s, steps=1) for s in (over(node_size, LOSSY), None))
    if shared:
        assert_all_compressed(lossy, stock)


def is_refused(row, engine):
    """The script can then wrap the same model as the message says."""
    with pytest.raises(ConfigError, match=rf"op=hvd\.Average.*{row.refusal}"):
        run(row, GRADIENTS, model=(model := Model()))
    found, stock = run(Row({}), GRADIENTS, model=model)[0], run(Row({}), None)[0]
    assert_moved_alike(flat(found.values()), flat(stock.values()), row.refusal)


CASES = {
    f"{name}[{index}]": partial(is_refused if row.refusal else equals_stock, row)
    for name, rows in TABLE.items()
    if isinstance(rows, list)
    for index, row in enumerate(rows)
}
_USUAL = r"^(named_parameters|set_backward|Adasum|Min|Sum.1|groups.1|sparse_as_dense.1)"
PLAN = plan(CASES, "horovod", {2: _USUAL}, over_nodes="^Sum")


@pytest.mark.parametrize(("engine", "ranks", "case"), PLAN)
def test_on_real_ranks(engine, ranks, case):
    launch.check(__name__, case, engine, ranks)
