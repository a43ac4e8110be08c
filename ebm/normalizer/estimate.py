"""The result of estimating a normaliser."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class LogZ:
    """log ∫ exp(−E). If `failure` is set, it says why `value` must not be trusted."""

    value: float
    stderr: float
    method: str
    failure: str | None = None
    diagnostics: dict[str, float] = field(default_factory=dict)

    @property
    def converged(self) -> bool:
        return self.failure is None

    def after(self, failed: "LogZ") -> "LogZ":
        """This estimate, with what is known of the attempt that it replaced."""
        failure = self.failure and f"{failed.failure}, and {self.failure}"
        return replace(self, failure=failure, diagnostics=failed.diagnostics | self.diagnostics)

    @property
    def interval(self) -> tuple[float, float]:
        """Three standard errors either side: estimated errors of skewed weights run low."""
        return self.value - 3 * self.stderr, self.value + 3 * self.stderr
