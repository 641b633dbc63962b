"""A tensor like the logits that is a formula, until something needs all its entries at once.

Autograd treats it as any tensor, so hooks, sharding and second derivatives work as in stock. Its
gradient is such a tensor too. `logit_operators` and `logit_functions` have the calls that keep it a
formula, or go through it in slices. Any other gets real entries.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from slimgrad.dropit.formulas import Formula, Given, taken_from
from slimgrad.dropit.internals import below_autograd, is_composite, is_transformed

aten = torch.ops.aten
MOST_DEPTH = 32

# Each of these returns None if torch is to do the call after all.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
OPERATORS: dict[Any, Callable[..., Any]] = {}
POINTWISE = "pointwise"
# These read a tensor's memory with no operator.
_READERS = {"numpy", "tolist", "data_ptr", "__array__", "__dlpack__", "__format__", "__repr__"}
_READERS |= {"__reduce_ex__", "__deepcopy__", "apply_"}
_READERS |= {"storage", "untyped_storage", "share_memory_"}


class Cell:
    """What views share, in place of memory: a formula, or the matrix once it has been made."""

    def __init__(self, formula: Formula) -> None:
        self.formula: Formula | None = formula
        self.shape = formula.rows, formula.columns

    def matrix(self) -> Tensor:
        if self.formula:
            self._matrix, self.formula = self.formula.whole(), None
        return self._matrix


class Logits(Tensor):
    cell: Cell

    @classmethod
    def of(cls, formula: Formula, shape: Any) -> Tensor:
        if formula.depth > MOST_DEPTH:
            return formula.whole().view(shape)
        like = torch.empty(shape, dtype=formula.dtype, device="meta")
        return cls._viewing(Cell(formula), like, formula.device)

    @classmethod
    def _viewing(cls, cell: Cell, like: Tensor, device: torch.device) -> Tensor:
        made: Any = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        made.cell = cell
        torch._C._set_throw_on_mutable_data_ptr(made)  # An extension would get a null pointer.
        return made

    def is_whole(self) -> bool:
        """Say whether it has all rows of its cell, in their order."""
        rows, columns = self.cell.shape
        fits = self.dim() > 0 and self.shape[-1] == columns and self.numel() == rows * columns
        return fits and self.is_contiguous()

    def formula(self) -> Formula | None:
        """Return that of its rows, unless they have been made, or it has cut or turned them."""
        formula, (rows, columns) = self.cell.formula, self.cell.shape
        if formula is None or self.is_whole():
            return formula
        if not (self.dim() and self.numel() and self.shape[-1] == columns and self.stride(-1) == 1):
            return None
        steps = [0 if n == 1 else step for n, step in zip(self.shape, self.stride(), strict=True)]
        if any(step % columns for step in (*steps[:-1], self.storage_offset())):
            return None
        place = [step // columns for step in steps[:-1]], self.storage_offset() // columns
        numbers = torch.arange(rows, device=self.device).as_strided(self.shape[:-1], *place)
        return taken_from(formula, numbers.reshape(-1), {})

    def entries(self, shared: bool = True) -> Tensor:
        """Unless it must be the memory that is `shared`, a few rows are computed alone."""
        rows, columns = self.cell.shape
        if not shared and 2 * self.numel() <= rows * columns and (formula := self.formula()):
            return formula.whole().view(self.shape)
        with torch.inference_mode(False):
            return self.cell.matrix().as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name in _READERS:
                with below_autograd():
                    real = args[0].entries().detach()
                return func(real.requires_grad_(args[0].requires_grad), *args[1:], **kwargs)
            if func == Tensor.data.__set__:  # type: ignore[attr-defined]
                return args[0]._swap(args[1])
            own = None if is_transformed() else FUNCTIONS.get(func)
            if own and (result := own(*args, **kwargs)) is not None:
                return result
            return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with below_autograd():
            if is_composite(func):  # Inference mode leaves these whole.
                return func.decompose(*args, **kwargs)
            if (func.is_view or func is aten._unsafe_view.default) and func is not aten.view.dtype:
                return args[0]._view(func, args[1:], kwargs)
            lazily = OPERATORS.get(func)
            if lazily is None and torch.Tag.pointwise in func.tags:
                lazily, args = OPERATORS[POINTWISE], (func, *args)
            if lazily and (result := lazily(*args, **kwargs)) is not None:
                return result
            return _on_real(func, args[args[0] is func :], kwargs)

    def _swap(self, data: Any) -> None:
        if type(data) is not Logits:
            cell = Cell(Given(entries := data.detach().contiguous().view(-1, 1)))
            cell.matrix()
            data = Logits._viewing(cell, entries.view(data.shape), data.device)
        self.data, self.cell = data, data.cell

    def _view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with torch.inference_mode(self.is_inference()):
            whole = torch.empty(self.cell.shape, dtype=self.dtype, device="meta")
            like = whole.as_strided(self.shape, self.stride(), self.storage_offset())
            views = func(like, *args, **kwargs)
            return tree_map_only(Tensor, lambda x: self._viewing(self.cell, x, self.device), views)


def _on_real(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func._opname.startswith("new_"):  # It needs only the type and the device.
        return func(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
    shared = func._schema.is_mutable or func.is_view
    reals = {
        id(x): (x, x.entries(shared)) for x in tree_leaves((args, kwargs)) if type(x) is Logits
    }
    given, keywords = tree_map_only(Logits, lambda x: reals[id(x)][1], (args, kwargs))
    result = func(*given, **keywords)
    if torch.Tag.inplace_view in func.tags and type(args[0]) is Logits:
        return return_and_correct_aliasing(func, args, kwargs, result)
    originals = {id(real): x for x, real in reals.values() if shared}
    return tree_map_only(Tensor, lambda x: originals.get(id(x), x), result)


def is_last(dim: Any, x: Tensor) -> bool:
    return isinstance(dim, int) and dim in (-1, x.dim() - 1)
