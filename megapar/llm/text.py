"""Any file as training data, one token to a byte. It is mapped, so its size does not matter."""

import codecs
import os
import stat
from collections.abc import Iterable

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from megapar import notices
from megapar.errors import ConfigError
from megapar.llm.config import require_count

__all__ = ["ByteTokenizer", "TextDataModule"]

Sample = dict[str, Tensor]

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_GZIP = b"\x1f\x8b"


class ByteTokenizer:
    """The tokens of a text are its bytes in UTF-8."""

    vocab_size = 256
    eod = 255  # Ends a document. UTF-8 has no such byte.

    def text_to_ids(self, text: str) -> list[int]:
        return list(text.encode(errors="surrogateescape"))

    def ids_to_text(self, ids: Iterable[int]) -> str:
        """Bytes that are not UTF-8 become the replacement character."""
        return bytes(list(ids)).decode(errors="replace")


class TextDataModule(LightningDataModule):
    """Cuts a text into windows: the first ones, shuffled, to train on, and the rest to validate.

    The loaders know nothing of ranks. The strategy deals their batches out to the replicas.

    Args:
        source: The path of a file, or the text itself as bytes.
        seq_length: Tokens in a window.
        batch_size: Windows that one replica takes in a step.
        val_fraction: The share of the windows that is held out. At least one always is.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes,
        *,
        seq_length: int,
        batch_size: int,
        val_fraction: float = 0.05,
    ) -> None:
        super().__init__()
        require_count("seq_length", seq_length)
        require_count("batch_size", batch_size)
        if not 0 < val_fraction < 1:
            raise ConfigError(f"val_fraction={val_fraction!r} must lie between 0 and 1.")
        self.tokenizer = ByteTokenizer()
        self.seq_length = seq_length
        self.batch_size = batch_size
        self._source = source
        nbytes = len(source) if isinstance(source, bytes) else _file_size(source)
        self._windows = max(0, nbytes - 1) // seq_length  # The last label needs one more byte.
        self._train_windows = self._windows - max(1, int(self._windows * val_fraction))
        if self._train_windows < batch_size:
            name = "The text" if isinstance(source, bytes) else f"The data file {source}"
            raise ConfigError(
                f"{name} is too short: its {nbytes} bytes make {self._windows} sequences of "
                f"{seq_length}, not enough for a batch of {batch_size} and for validation. "
                "Use more text, a smaller batch or shorter sequences."
            )

    def train_dataloader(self) -> DataLoader[Sample]:
        windows = self._dataset(0, self._train_windows)
        return DataLoader(windows, self.batch_size, shuffle=True, drop_last=True)

    def val_dataloader(self) -> DataLoader[Sample]:
        return DataLoader(self._dataset(self._train_windows, self._windows), self.batch_size)

    def _dataset(self, first: int, stop: int) -> "_Windows":
        # Mapped here and not kept, because pickling this module would copy the whole file.
        if isinstance(self._source, bytes):
            text = np.frombuffer(self._source, np.uint8)
        else:
            text = np.memmap(self._source, np.uint8, mode="r")
        return _Windows(text[first * self.seq_length : stop * self.seq_length + 1], self.seq_length)


class _Windows(Dataset[Sample]):
    def __init__(self, text: NDArray[np.uint8], length: int) -> None:
        self._text = text
        self._length = length

    def __len__(self) -> int:
        return (len(self._text) - 1) // self._length

    def __getitem__(self, index: int) -> Sample:
        start = range(len(self))[index] * self._length
        window = torch.from_numpy(np.array(self._text[start : start + self._length + 1], np.int64))
        return {"tokens": window[:-1], "labels": window[1:]}


def _file_size(path: str | os.PathLike[str]) -> int:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise ConfigError(f"The data file {path} is {kind}. Put the text in one regular file.")
        with open(path, "rb") as file:
            first_line = file.readline(1 << 16)
    except OSError as error:
        raise ConfigError(f"Cannot read the data file {path}: {error.strerror}.") from None
    if status.st_size == 0:
        raise ConfigError(f"The data file {path} is empty.")
    if first_line.startswith(_MARKS) or first_line.endswith(b"\r\n"):
        notices.warn(
            f"The data file {path}, line 1, has a byte-order mark or a Windows line end. It is "
            "taken byte for byte, so the model will learn its encoding. Save it as UTF-8 with "
            "plain line ends, or make token files of it with `megapar data`."
        )
    elif first_line.startswith((_GZIP, b'{"')) or b"\0" in first_line or b"\r" in first_line:
        notices.warn(
            f"The data file {path}, line 1, is not plain text: it looks compressed, binary, like "
            "JSON, or has other line ends. It is taken byte for byte, so the model will learn "
            "that form. `megapar data` reads gzip, JSON Lines and other encodings."
        )
    return status.st_size
