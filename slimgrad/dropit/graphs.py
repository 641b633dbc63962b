"""The rules under torch.compile, and the private names of Dynamo that this takes.

Dynamo cannot trace the rules, so it traces the stock model, while the hooks only say which module
is running. Before the backend gets the graph, each call in it is wrapped in its rule. The rules
then run while the backend traces forward and backward, and their kernels become operators.
"""

import copy
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.utils.hooks import RemovableHandle

from slimgrad.dropit.ancestry import note_weight, shows_gradient
from slimgrad.dropit.block_graphs import ByBlock, block_starts
from slimgrad.dropit.call import Frame
from slimgrad.dropit.head_graph import cut_at_the_head
from slimgrad.dropit.internals import is_transformed, outer_hooks, stepping_aside
from slimgrad.dropit.ledger import Ledger
from slimgrad.dropit.replay import ADVICE, is_for_training
from slimgrad.dropit.roles import Role, role_of
from slimgrad.dropit.rules import Rules

_ROLE = "slimgrad_role"
_DIFFERENTIATING = "requires_grad_", torch.autograd.grad
HOOK = -7451  # torch counts up from zero.


def notice_hooks() -> None:
    """By default, code that was compiled for a model without hooks also serves one with them."""
    if torch._dynamo.config.skip_nnmodule_hook_guards:
        torch._dynamo.config.skip_nnmodule_hook_guards = False
        torch._dynamo.reset_code_caches()


def renumbered(handle: RemovableHandle) -> RemovableHandle:
    """Dynamo guards on a hook's number, so like blocks share code only if theirs are alike."""
    for table in (ref() for ref in (handle.hooks_dict_ref, *handle.extra_dict_ref)):
        if table is not None and handle.id in table:
            table[HOOK] = table.pop(handle.id)
    handle.id = HOOK
    return handle


class _Tracing:
    """Stands in for the backend of the graph that Dynamo is building."""

    def __init__(self, output: Any) -> None:
        self._backend, self._output = output.compiler_fn, output
        self.roles: list[Role] = []
        self.outer: Role | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def label(self) -> None:
        """Give the calls since the last change of module to the one that is running."""
        for node in reversed(self._output.current_tracer.graph.nodes):
            if _ROLE in node.meta and node.op != "placeholder":
                break
            node.meta[_ROLE] = self.roles[-1] if self.roles else None

    def __call__(self, module: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        def role(node: fx.Node) -> Role | None:
            return node.meta.get(_ROLE) or self.outer

        if self._output.export:  # That must be one graph, of torch's own calls.
            return self._backend(module, inputs, **options)
        nodes = module.graph.nodes
        exact = shows_gradient(*inputs) or any(node.target in _DIFFERENTIATING for node in nodes)
        rounds = not exact and any((own := role(node)) and own.quantizes for node in nodes)
        tail = cut_at_the_head(module, role)
        starts = block_starts(module.graph) if rounds else set()
        _wrap(module, self.outer, exact, starts)
        # The backend may change the graph that it is given.
        eager = fx.GraphModule(module, copy.deepcopy(module.graph)) if rounds else None
        backend = ByBlock(self._backend, starts).compile_fn if starts else self._backend
        compiled = backend(module, inputs, **options)
        body = compiled if eager is None else partial(_for_training, compiled, eager)
        if tail is None:
            return body
        _wrap(tail, self.outer, exact)
        return lambda *args: tail(*args, *body(*args))


def _for_training(compiled: Callable[..., Any], eager: Callable[..., Any], *args: Any) -> Any:
    """Dynamo does not guard on where an input comes from, and a compiled pass is not repeated."""
    if shows_gradient(*args):
        return eager(*args)
    results = compiled(*args)
    for node in {x.grad_fn for x in results if isinstance(x, torch.Tensor) and x.grad_fn}:
        node.register_prehook(_refuse_other_passes)
    return results


def _refuse_other_passes(_: object) -> None:
    if not is_for_training():
        raise RuntimeError(ADVICE.format("A compiled model cannot make them again."))


def _tracing() -> _Tracing:
    output: Any = InstructionTranslator.current_tx().output
    if not isinstance(output.compiler_fn, _Tracing):
        output.compiler_fn = _Tracing(output)
    return output.compiler_fn


# Dynamo runs such functions while it traces, and puts nothing into the graph.
@torch.compiler.assume_constant_result
def enter(key: str, kind: type) -> bool:
    (tracing := _tracing()).label()
    tracing.roles.append(role_of(key, kind))
    return True


@torch.compiler.assume_constant_result
def leave() -> bool:
    (tracing := _tracing()).label()
    del tracing.roles[-1:]
    return True


def run_inside(role: Role) -> None:
    """Say that the code being traced was called by a module that is not."""
    _tracing().outer = role


def _wrap(
    module: fx.GraphModule, outer: Role | None, exact: bool, starts: Container[fx.Node] = ()
) -> None:
    run, last = _Run(exact), None
    for node in module.graph.nodes:
        if last and node in starts:
            last.ends = True
        role = node.meta.get(_ROLE) or outer
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            if node.target is torch.ops.higher_order.tag_activation_checkpoint:
                _wrap(getattr(module, node.args[0].target), role, exact)
        elif role and node.op in ("call_function", "call_method") and _gives_tensors(node):
            last = _Ruled(node, role, run)
            node.op, node.target = "call_function", last.function()
    if last:
        last.ends = True
    module.recompile()


def _gives_tensors(node: fx.Node) -> bool:
    values = [each.meta.get("example_value") for each in node.all_input_nodes]
    is_setter = getattr(node.target, "__name__", "") == "setitem"
    result = isinstance(node.meta.get("example_value"), torch.Tensor | tuple | list) or is_setter
    return result and any(isinstance(x, torch.Tensor) for x in values)


def _is_weight(argument: object) -> bool:
    if not (isinstance(argument, fx.Node) and argument.op in ("placeholder", "get_attr")):
        return False
    value = argument.meta.get("example_value")
    return isinstance(value, torch.nn.Parameter) or "_buffers_" in argument.name


class _Run:
    """What the calls of one graph share while it runs."""

    def __init__(self, exact: bool) -> None:
        self.rules, self._exact = Rules(), exact
        self._ledger: Ledger | None = None

    def ledger(self) -> Ledger:
        if self._ledger is None:
            self._ledger = Ledger(outer_hooks())
            self._ledger.exact = self._exact
        return self._ledger

    def end(self) -> None:
        ledger, self._ledger = self._ledger, None
        if ledger:
            ledger.close()


class _Ruled:
    """One call of a graph, under its rule."""

    def __init__(self, node: fx.Node, role: Role, run: _Run) -> None:
        self._target, self._role, self._run, self.ends = node.target, role, run, False
        self._weights = [at for at, x in enumerate(node.args) if _is_weight(x)]

    def function(self) -> Callable[..., Any]:
        def ruled(*args: Any, **kwargs: Any) -> Any:
            with stepping_aside(Rules):
                ends = True  # A checkpoint stops its second run with an exception.
                try:
                    result, ends = self._call(args, kwargs), self.ends
                    return result
                finally:
                    if ends:
                        self._run.end()

        return ruled

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        target: Any = self._target
        rules, given = self._run.rules, args
        if isinstance(target, str):
            target, given = getattr(args[0], target), args[1:]
        if not torch.is_grad_enabled() or is_transformed():
            return target(*given, **kwargs)
        for at in self._weights:
            note_weight(args[at])
        rules.frames = [Frame(self._role, self._run.ledger())]
        try:
            with rules:
                return target(*given, **kwargs)
        finally:
            rules.frames = []
