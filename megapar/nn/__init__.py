"""Tensor parallelism: parallel layers, and the plans that put them into an ordinary model."""

__all__: list[str] = []
