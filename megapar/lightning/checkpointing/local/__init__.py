"""Checkpoints on each host's own disk, with copies on other hosts."""

__all__: list[str] = []
