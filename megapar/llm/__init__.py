"""A GPT and data to train it on, under the names of `nemo.collections.llm`."""

from megapar.llm.config import GPTConfig
from megapar.llm.model import GPTModel
from megapar.llm.text import ByteTokenizer, TextDataModule

__all__ = ["ByteTokenizer", "GPTConfig", "GPTModel", "TextDataModule"]
