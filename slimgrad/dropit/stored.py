"""A saved tensor as what is kept of it, and a recipe that gets it back.

A recipe holds no tensor of the forward pass and nothing that depends on values. Activation
checkpointing throws the payload away, and later hands the recipe that of another forward pass.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

Payload = Mapping["Recipe", Sequence[torch.Tensor]]


class Recipe:
    """``make(*the sources' results, *its own payload)``."""

    __slots__ = "_make", "_result", "sources", "waiting"

    def __init__(self, make: Callable[..., torch.Tensor], sources: Sequence["Recipe"]) -> None:
        self._make, self.sources = make, sources
        self.waiting = 0  # Saved tensors that are this result, and are yet to be opened.
        self._result: torch.Tensor | None = None

    def run(self, payload: Payload) -> torch.Tensor:
        if (result := self._result) is None:
            sources = [source.run(payload) for source in self.sources]
            result = self._make(*sources, *payload.get(self, ()))
        # Unpacking is one pass, so only what took several is worth holding.
        self._result = result if self.waiting > 0 and self.sources else None
        return result


class Stored(NamedTuple):
    recipe: Recipe
    payload: Payload
    shared: Recipe  # The recipe whose result this is a mere view or cast of.

    def then(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Stored":
        return Stored(Recipe(change, [self.recipe]), self.payload, self.shared)

    def restore(self) -> torch.Tensor:
        return self.recipe.run(self.payload)


def stored(
    make: Callable[..., torch.Tensor], *own: torch.Tensor, sources: Sequence[Stored] = ()
) -> Stored:
    recipe = Recipe(make, [source.recipe for source in sources])
    payload = {key: parts for source in sources for key, parts in source.payload.items()}
    return Stored(recipe, payload | {recipe: own} if own else payload, recipe)
