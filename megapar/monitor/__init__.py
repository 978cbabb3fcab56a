"""Ends a job whose rank has failed, and says once why. It works beside any transport."""

from megapar.monitor.process import enter, is_on, last_words, start, stop, watched
from megapar.monitor.whereabouts import landmark, waiting

__all__ = ["enter", "is_on", "landmark", "last_words", "start", "stop", "waiting", "watched"]
