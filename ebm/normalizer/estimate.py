"""The result of estimating a normaliser."""

from dataclasses import dataclass, field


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

    @property
    def interval(self) -> tuple[float, float]:
        """Three standard errors either side: estimated errors of skewed weights run low."""
        return self.value - 3 * self.stderr, self.value + 3 * self.stderr
