"""What methods have in common that send the optimizer's steps through a decaying residual."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from slimgrad.layout.buckets import Parameter
from slimgrad.methods.method import S, State, UpdateMethod
from slimgrad.methods.scalars import Scalars, stored_as


@dataclass
class DecayingScalars(Scalars):
    sections: dict[str, float] = stored_as("section", {})  # By the optimizer's group.


class Decaying(UpdateMethod[S, State]):
    scalars_type: ClassVar[type[Scalars]] = DecayingScalars
    scalars: DecayingScalars

    def bucketed(self, trained: Sequence[Parameter]) -> Sequence[Parameter]:
        """Parameters that are one tensor under two names move as one."""
        by_memory = {(p.weights.data_ptr() or p.name, p.weights.numel()): p for p in trained}
        return list(by_memory.values())

    @property
    def sections(self) -> dict[int | None, int]:
        groups = range(len(self.optimizers.param_groups))
        return {group: int(self.scalars.sections.get(str(group), 0)) for group in groups}

    def update_sections(self) -> bool:
        """Beside steps at a higher rate, a decaying residual would never be large enough to send.

        So groups part for good once their rates have differed. Those of several optimizers are
        exchanged after several steps.
        """
        before, owners = self.sections, self.optimizers.owners()
        first: dict[tuple[float, ...], int] = {}
        for index, group in enumerate(groups := self.optimizers.param_groups):
            rates = (float(group.get(key) or 0) for key in ("lr", "initial_lr") if len(groups) > 1)
            if label := first.setdefault((before[index], owners[index], *rates), index):
                self.scalars.sections[str(index)] = label
        return self.sections != before
