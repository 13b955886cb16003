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
    "keep_unused": "Leave it out: unused arguments are never sent to the device.",
    "inline": "Leave it out: nested calls are always inlined, unless they are an ag.cell.",
    "abstracted_axes": "Leave it out: each shape gets its own compilation.",
}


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

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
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
        # The interpreter runs one primitive at a time, wherever its operands are.
        return dataclasses.replace(options, parallel=None) if options.is_interpreted else options

    @property
    def is_interpreted(self) -> bool:
        return self.interpret or self.find_nans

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
        )
