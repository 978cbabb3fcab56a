"""What a user may choose about a pipeline."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PipelineOptions:
    blocks: str | None = None  # The path of the list to cut.
