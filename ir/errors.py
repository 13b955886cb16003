"""The errors that users see. Each gives the user's line, the cause and the next step."""

from typing import NoReturn

from anfgrad.ir.source import here


class CompileError(TypeError):
    """The user's program cannot be compiled as it is written."""

    def __init__(self, cause: str, next_step: str, where: str | None = None) -> None:
        super().__init__(f"{where}: {cause} {next_step}" if where else f"{cause} {next_step}")
        self.cause, self.next_step, self.where = cause, next_step, where

    def __reduce__(self) -> tuple[type, tuple[str, str, str | None]]:
        return type(self), (self.cause, self.next_step, self.where)


def refuse(cause: str, next_step: str) -> NoReturn:
    """For what the user's running line asks."""
    raise CompileError(cause, next_step, here())


def leaked_tracer() -> CompileError:
    return CompileError(
        "this call uses a tracer that has leaked from a function that was traced earlier.",
        "Return values from compiled functions, or keep them in an ag.Parameter; "
        "jax.checking_leaks() shows where it escaped.",
        here(),
    )


class InvalidGraphError(AssertionError):
    """A pass built an ill-formed graph. This is a fault in anfgrad, never in the user's program."""


class MemoryBudgetError(MemoryError):
    """No plan that was found fits the budget. `minimum_bytes` is a budget that does compile."""

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message)
        self.minimum_bytes = minimum_bytes

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (str(self), self.minimum_bytes)
