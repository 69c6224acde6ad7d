"""The flags that say where the data is, and how to read it."""

import errno
import re
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, field_validator

from demur.bundle.folder import BundlePath, read_manifest
from demur.data.cache import Cache, default_folder
from demur.data.captures import DatabaseOptions
from demur.errors import DataError
from demur.inference.devices import DeviceChoice
from demur.options import Positional, Repeated, flag

# By their names in torchvision.
PUBLIC_DATASETS = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
}

_TABLE_FLAGS = ("image_root", "path_column", "label_column", "split_column", "group_column")
_PATH_FLAGS = (
    "data", "image_root", "cache", "backbone", "weights", "out", "model", "cifar_c", "json_file",
    "html",
)  # fmt: skip


class DataOptions(DatabaseOptions):
    data: str = Field(
        "mnist",
        description="class folders, a table of paths and labels, a capture folder, a .npz, or "
        + ", ".join(PUBLIC_DATASETS),
    )
    exclude: Annotated[list[str] | None, Repeated] = Field(
        None, description="leave out the files or folders that match this glob; it may be repeated"
    )
    image_root: Path | None = Field(
        None, description="the folder that holds a table's images (default: its own)"
    )
    encoding: str | None = Field(
        None, description="of a table or a file of classes (default: UTF-8, else Windows-1252)"
    )
    path_column: str | None = Field(None, description="the table's column of image files")
    label_column: str | None = Field(
        None, description="the table's column of labels, or an export's question"
    )
    split_column: str | None = Field(
        None, description="the table's column of train, val and test, or one such as is_valid"
    )
    group_column: str | None = Field(
        None,
        description="the table's column that is equal for shots of one object (default: group)",
    )
    group_pattern: re.Pattern[str] | None = Field(
        None,
        description="a regular expression whose match in a file's name, or its first bracket, "
        "is equal for shots of one object",
    )
    device: DeviceChoice = Field(
        "auto", description="auto takes CUDA when it works; cuda stops without it"
    )
    seed: int = Field(0, ge=0, lt=2**32, description="the same seed gives the same bundle")
    cache: Path | None = Field(
        None, description="for features, checkpoints and downloads (default: ~/.cache/demur)"
    )

    @field_validator(*_PATH_FLAGS, mode="before", check_fields=False)
    @classmethod
    def _can_be_followed(cls, value: object) -> object:
        """pathlib meets these with exceptions of several kinds, wherever the path is first used."""
        try:
            if isinstance(value, str | Path):
                Path(value).expanduser().stat()
        except RuntimeError:
            raise ValueError("there is no such home folder") from None
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise ValueError("it is a loop of links") from None
            if error.errno in (errno.ENAMETOOLONG, errno.EACCES):
                raise ValueError(error.strerror) from None
        return value

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError("give one of Python's names, such as cp1251 or shift_jis") from None
        return encoding

    def open_cache(self) -> Cache:
        return Cache(self.cache or default_folder())

    def stated_bit_depth(self) -> int | None:
        return None

    def stated_good(self) -> str | None:
        return None

    def bundle_in_use(self) -> Path | None:
        return None

    def refuse_table_flags(self) -> None:
        """For data that is no table."""
        if given := [name for name in _TABLE_FLAGS if getattr(self, name)]:
            raise DataError(f"{flag(given[0])} needs a CSV or another table as the data.")

    def refuse_file_flags(self) -> None:
        """For data that has no files."""
        if given := [name for name in ("group_pattern", "exclude") if getattr(self, name)]:
            raise DataError(f"{flag(given[0])} needs file names, and {self.data} has none.")


class UnseenOptions(BaseModel):
    unseen: bool = Field(
        False, description="your backbone was trained on none of these images, so all may certify"
    )


class BundleDataOptions(DataOptions):
    """Data that is read as a bundle would read it."""

    model: Annotated[BundlePath, Positional] = Field(description="the bundle's folder")

    def stated_bit_depth(self) -> int:
        return read_manifest(self.model).decode.bit_depth

    def stated_good(self) -> str | None:
        return read_manifest(self.model).good

    def bundle_in_use(self) -> Path:
        return self.model
