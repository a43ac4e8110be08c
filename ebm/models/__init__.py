"""What a checkpoint holds and users call."""
