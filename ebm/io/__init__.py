"""Bytes to frames and pictures, and back. Nothing here knows of models."""
