"""A training-step compiler for jax.numpy, Flax, Equinox and optax code."""

from anfgrad.backend_xla.absent import target_devices
from anfgrad.compiled import compile
from anfgrad.exemption import never_convert
from anfgrad.gradients import grad, value_and_grad, vjp
from anfgrad.ir.errors import CompileError, MemoryBudgetError
from anfgrad.marks import cell, no_recompute, recompute
from anfgrad.optimizer import Optimizer
from anfgrad.padding import Pad
from anfgrad.parallel import Parallel
from anfgrad.rng import Rng
from anfgrad.sinking import sink
from anfgrad.tracer.parameter import Parameter
from anfgrad.tracer.printing import print

__all__ = [
    "CompileError",
    "MemoryBudgetError",
    "Optimizer",
    "Pad",
    "Parallel",
    "Parameter",
    "Rng",
    "cell",
    "compile",
    "grad",
    "never_convert",
    "no_recompute",
    "print",
    "recompute",
    "sink",
    "target_devices",
    "value_and_grad",
    "vjp",
]
