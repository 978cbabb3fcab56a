"""Optimizers and precision under a Trainer."""
