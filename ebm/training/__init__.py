"""Training. Only `recipe` is imported here, since Lightning takes seconds to load."""

from ebm.training import recipe

__all__ = ["recipe"]
