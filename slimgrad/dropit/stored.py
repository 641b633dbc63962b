"""A saved tensor as what is kept of it, and a recipe that gets it back.

A recipe holds no tensor of the forward pass and nothing that depends on values. Activation
checkpointing throws the payload away, and later hands the recipe that of another forward pass.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import methodcaller

import torch

Payload = Mapping["Recipe", Sequence[torch.Tensor]]


class Recipe:
    """``make(*the sources' results, *its own payload)``."""

    __slots__ = "_make", "_result", "holds", "sources", "waiting"

    def __init__(self, make: Callable[..., torch.Tensor], sources: Sequence["Recipe"]) -> None:
        self._make, self.sources = make, sources
        self.waiting = 0  # Saved tensors that are this result, and are yet to be opened.
        self._result: torch.Tensor | None = None
        # Unpacking is one pass, so only what took several is worth holding for those.
        self.holds = bool(sources)

    def run(self, payload: Payload) -> torch.Tensor:
        if (result := self._result) is None:
            inputs = []
            for source in self.sources:
                inputs.append(source.run(payload))
            result = self._make(*inputs, *payload.get(self, ()))
        self._result = result if self.holds and self.waiting > 0 else None
        return result


class Stored:
    __slots__ = "_cast", "payload", "recipe", "rounded", "shared"

    def __init__(self, recipe: Recipe, payload: Payload, shared: Recipe, rounded: bool) -> None:
        self.recipe, self.payload = recipe, payload
        self.shared = shared  # The recipe whose result this is a mere view or cast of.
        self.rounded = rounded  # It will not come back as it was.
        self._cast: tuple[torch.dtype, Stored] | None = None

    def then(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Stored":
        return Stored(Recipe(change, (self.recipe,)), self.payload, self.shared, self.rounded)

    def cast(self, dtype: torch.dtype) -> "Stored":
        """Layers that share an input share its cast too."""
        if self._cast is None or self._cast[0] is not dtype:
            self._cast = dtype, stored(methodcaller("to", dtype=dtype), sources=[self])
        return self._cast[1]

    def restore(self) -> torch.Tensor:
        return self.recipe.run(self.payload)


def stored(
    make: Callable[..., torch.Tensor],
    *own: torch.Tensor,
    sources: Sequence[Stored] = (),
    rounded: bool = False,
) -> Stored:
    recipe = Recipe(make, tuple([source.recipe for source in sources]) if sources else ())
    if len(sources) == 1 and not own:
        return Stored(recipe, sources[0].payload, recipe, sources[0].rounded)
    payload: dict[Recipe, Sequence[torch.Tensor]] = {recipe: own} if own else {}
    for source in sources:
        payload.update(source.payload)
        rounded |= source.rounded
    return Stored(recipe, payload, recipe, rounded)
