"""From recorded values to the coordinates that a network sees, and back."""
