"""Weights in flat buckets that replicas share out, and gather as passes need them."""
