"""Which method runs. Under `auto` that follows the optimizers, the script and the saved state."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

from slimgrad.config.settings import Spec
from slimgrad.diagnostics.meter import Meter
from slimgrad.drivers.driver import Engine
from slimgrad.drivers.placement import Placement
from slimgrad.errors import ConfigError
from slimgrad.layout.shards import Place
from slimgrad.methods.auto import CHOICES, AutoSpec, Choice, explained
from slimgrad.methods.method import Method
from slimgrad.methods.registry import method_type, parse_spec
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.optimizer.families import Family, families_of

AnyMethod = Method[Any, Any]


_FEW = 64
_ADALORA = "lora_E"  # In the names of its parameters. It prunes them by their gradients.


class Selection:
    skips_ramp: ClassVar[bool] = False  # A trial is to show the steps that come after it.

    def __init__(
        self, given: Spec, optimizers: Optimizers, engine: Engine, everyone: Meter
    ) -> None:
        self.given, self._optimizers, self._everyone = given, optimizers, everyone
        self.placement, self._sharded = Placement(engine, everyone), engine.sharded
        # The script needs the same gradient on every rank.
        self._common = isinstance(given, AutoSpec) and bool(given.common_gradients)
        self._dense = False  # It needs one that leaves nothing behind.
        self._resumed: AnyMethod | None = None
        self._reason: str | None = None  # For the latest choice.

    @property
    def is_auto(self) -> bool:
        return isinstance(self.given, AutoSpec)

    @property
    def dense_below(self) -> int:
        """Of fewer entries, `auto` would send one, and save next to nothing by it."""
        unasked = isinstance(self.given, AutoSpec) and not self.given.density
        return min(_FEW, self.given.bucket_size // _FEW) if unasked else 0

    def see_names(self, names: Iterable[str]) -> None:
        if isinstance(self.given, AutoSpec) and self.given.common_gradients is None:
            self._common = any(_ADALORA in name.split(".") for name in names)
            if self._common:
                self._everyone.log.info("the model has AdaLoRA, which prunes by its gradients")

    def require_common_gradients(self, reason: str, running: AnyMethod) -> None:
        if not self.is_auto:
            raise ConfigError(
                f"{reason}, but under {running.spec.method} each rank has its own gradient and "
                "must step. Use auto or topk."
            )
        self._everyone.log.warning(f"{reason}, so auto needs a method that saves fewer bytes")
        self._common = True

    def require_dense(self) -> bool:
        """Say whether that changes the choice."""
        if changes := self.is_auto and not self._dense:
            self._everyone.log.warning(
                "the script often drops this model's gradients, which a residual "
                "would keep, so auto sends them dense"
            )
        self._dense = True
        return changes

    def rules_out(self, running: AnyMethod) -> bool:
        """A run that resumes may have saved a method that the script cannot use."""
        return self.is_auto and self._common and running.traits.local

    def first(self) -> AnyMethod:
        return self._build(self._settled(self._choose()))

    def anew(self, running: AnyMethod) -> AnyMethod:
        """Return the method for what is known now. It raises if a named one cannot serve."""
        spec = replace(self._choose(), node_size=running.spec.node_size)
        fresh = self._build(spec if self.is_auto else running.spec)
        alike = type(fresh) is type(running) and fresh.traits.local
        # A resumed run goes on with the spec that it saved, and drift serves any optimizer.
        alike |= running is self._resumed and running.spec.method == "drift" and fresh.traits.local
        return running if alike or fresh.spec == running.spec else fresh

    def resuming(self, method: str, saved: str, place: Place, running: AnyMethod) -> AnyMethod:
        spec = self.given
        if isinstance(spec, AutoSpec) and method in CHOICES:
            spec = spec.applied_to(parse_spec(saved))
        elif self.is_auto or not spec.finds_nodes:
            return running
        spec = self._settled(spec, place)
        if spec == running.spec or (self._sharded and method_type(spec).why_not_sharded(spec)):
            return running
        self._resumed = self._build(spec)
        return self._resumed

    def tell_reason(self) -> None:
        if self._reason:
            self._everyone.log.info(f"auto departs from its usual choice, because {self._reason}")

    def _choose(self) -> Spec:
        # Such an optimizer may step through another, which would then pass for the only one.
        self._common |= Family.UNKNOWN in families_of(self._optimizers)
        choice = explained(self.given, self._optimizers, self._sharded, self._common)
        if self._dense and isinstance(self.given, AutoSpec):
            choice = Choice(self.given.as_dense())  # `require_dense` has said why.
        self._reason = choice.reason
        return choice.spec

    def _build(self, spec: Spec) -> AnyMethod:
        if self.skips_ramp and getattr(spec, "ramp", None):
            spec = replace(spec, ramp=0)  # type: ignore[call-arg]
        self.placement.check(spec)
        return method_type(spec)(spec, self._optimizers)

    def _settled(self, spec: Spec, saved: Place | None = None) -> Spec:
        if not self.given.finds_nodes:
            return spec
        return replace(spec, node_size=self.placement.node_size(spec, self.given.node_size, saved))
