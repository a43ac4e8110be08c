"""What a fitted density can be asked: gaps, noise, modes and outliers."""
