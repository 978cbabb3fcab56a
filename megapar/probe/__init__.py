"""Forward passes that show, before anything is trained, that dividing the work changes nothing."""

from megapar.probe.prober import Prober

__all__ = ["Prober"]
