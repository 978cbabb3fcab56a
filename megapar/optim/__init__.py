"""The distributed optimizer: flat buffers, their reduction, and a step on this rank's shard."""
