"""The options of `compile`."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from anfgrad.backend_xla.targets import target_named
from anfgrad.compiler.budget import Budget, read_budget
from anfgrad.ir.errors import refuse
from anfgrad.ir.target import Target
from anfgrad.padding import Pad
from anfgrad.parallel import Parallel

_INSTEAD = {
    "device": "Place the arguments with jax.device_put, or call under jax.default_device.",
    "backend": "Place the arguments with jax.device_put, or call under jax.default_device.",
    "abstracted_axes": "Leave it out: each shape gets its own compilation.",
}

# Unused arguments are never sent to a device, and a nested call is inlined unless it is a cell.
_IGNORED = ("inline", "keep_unused")


@dataclass(frozen=True)
class Options:
    memory_budget: Budget = None
    static_argnums: int | Iterable[int] = ()
    static_argnames: str | Iterable[str] = ()
    donate_argnums: int | Iterable[int] = ()
    donate_argnames: str | Iterable[str] = ()
    in_shardings: Any = None
    out_shardings: Any = None
    compiler_options: Mapping[str, Any] | None = None
    interpret: bool = False
    find_nans: bool = False
    pad: tuple[Pad, ...] = ()
    parallel: Parallel | None = None
    target: Target | None = None
    fuse: bool = True
    offload: bool = False
    convert: bool = True
    max_compilations: int | None = None

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        keywords = {name: value for name, value in keywords.items() if name not in _IGNORED}
        for unknown in keywords.keys() - set(known):
            step = _INSTEAD.get(unknown, f"Its options are {', '.join(known)}.")
            refuse(f"ag.compile has no option `{unknown}`.", step)
        budget, pad = read_budget(keywords.get("memory_budget")), keywords.get("pad") or ()
        pads = tuple(pad) if isinstance(pad, list | tuple) else (pad,)
        if not all(isinstance(one, Pad) for one in pads):
            step = 'Give an ag.Pad or a list of them, as in pad=ag.Pad({"x": 0}, sizes=[32, 64]).'
            refuse(f"`pad` is {pad!r}.", step)
        target = None if (name := keywords.get("target")) is None else target_named(name)
        options = cls(**{**keywords, "memory_budget": budget, "pad": pads, "target": target})
        if not isinstance(options.parallel, Parallel | None):
            step = "Give it as parallel=ag.Parallel(mesh, strategy, batch_argnums=...)."
            refuse(f"`parallel` is {options.parallel!r}.", step)
        if (most := options.max_compilations) is not None and (type(most) is not int or most < 1):
            refuse(f"`max_compilations` is {most!r}.", "Give a count of at least 1, or None.")
        # The interpreter runs one primitive at a time, wherever its operands are.
        return dataclasses.replace(options, parallel=None) if options.is_interpreted else options

    @property
    def is_interpreted(self) -> bool:
        return self.interpret or self.find_nans

    @property
    def needing_its_own_step(self) -> str | None:
        """An option that means nothing within another transform."""
        asked = {
            "a memory budget": self.memory_budget,
            "`parallel=`": self.parallel,
            "`target=`": self.target,
            "`offload=True`": self.offload,
        }
        return next((name for name, value in asked.items() if value), None)

    def for_shapes(self) -> Self:
        """Those that a result's shapes depend on."""
        static = self.static_argnums, self.static_argnames
        return type(self)(None, *static, convert=self.convert)

    def for_any_arguments(self) -> Self:
        """Those that still hold for a loop of this step over stacked batches."""
        return type(self)(
            self.memory_budget,
            compiler_options=self.compiler_options,
            interpret=self.interpret,
            find_nans=self.find_nans,
            parallel=self.parallel and self.parallel.for_stacked_batches(),
            target=self.target,
            fuse=self.fuse,
            offload=self.offload,
            convert=self.convert,
        )
