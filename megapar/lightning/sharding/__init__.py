"""Data parallelism under a Trainer."""

from megapar.lightning.sharding.hooks import ShardingHooks

__all__ = ["ShardingHooks"]
