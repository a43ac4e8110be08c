"""Toys and tables, turned into training, validation and test rows."""
