"""log Z with its uncertainty, by the cheapest method that can be trusted."""

from ebm.normalizer.binary import binary_log_z
from ebm.normalizer.choice import estimate_log_z, explored_log_z, guided_log_z
from ebm.normalizer.estimate import LogZ

__all__ = ["LogZ", "binary_log_z", "estimate_log_z", "explored_log_z", "guided_log_z"]
