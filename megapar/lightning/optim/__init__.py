"""Optimizers and precision under a Trainer."""

__all__: list[str] = []
