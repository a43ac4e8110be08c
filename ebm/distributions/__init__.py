"""Distributions that can be sampled and normalised exactly, and how they are fitted."""
