"""Failures that a user can put right; the command line prints them without a traceback."""


class EBMError(ValueError):
    """Bad input or a failed run, with a message that names the cause."""


class NormalizerError(EBMError):
    """log Z did not converge, so there is no normalised density to report."""
