def heed_only_parent() -> None:
    """Have SIGTERM end this process if its parent sent it, and else do nothing."""
