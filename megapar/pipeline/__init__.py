"""Pipeline parallelism: cutting an ordinary model into stages, and running a schedule on them."""
