"""Pipeline parallelism: cutting an ordinary model into stages, and running a schedule on them."""

__all__: list[str] = []
