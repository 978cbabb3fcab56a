"""A Trainer's checkpoints."""

__all__: list[str] = []
