"""A fit from a network and data that the caller holds."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack

from demur._importing import import_part
from demur._keywords import AnyPath, FitKeywords, refuse_unknown

if TYPE_CHECKING:
    from torch import nn
    from torch.utils.data import Dataset

Pairs: TypeAlias = "Dataset[Any] | Iterable[tuple[Any, Any]]"


def fit(
    network: "nn.Module",
    data: "AnyPath | Pairs",
    *,
    out: AnyPath,
    validation: "Pairs | None" = None,
    test: "Pairs | None" = None,
    **options: Unpack[FitKeywords],
) -> Path:
    """Write a bundle for a trained classifier, and return its folder. It needs `demur[train]`.

    The fit works on a copy: the network keeps its weights, mode, device and precision.

    Args:
        network: Takes normalised (N, channels, height, width) images and gives logits.
        data: What `--data` takes, or a data set of (image, label) pairs. An image is a PIL image
            or an array, not normalised. A label is a class's index or its name.
        out: The bundle's folder.
        validation: Pairs that the network was not trained on. The promises rest on them.
        test: More such pairs, for the figures that the fit prints.
        **options: The flags of `demur fit`, with underscores. Give the `mean`, `std` and `size`
            that the network was trained with.

    Raises:
        DataError: The images or their labels are unusable.
        BackboneError: The network does not run, or does not fit the data.
        ExportError: It cannot be turned into ONNX that computes the same.
        DemurError: Any other mistake, such as a rate that cannot be certified.
    """
    refuse_unknown("fit", options, FitKeywords)
    held_out = {"validation": validation, "test": test}
    parts = {"train": data} | {name: part for name, part in held_out.items() if part is not None}
    folder: Path = import_part("training.live").fit_live(network, parts, Path(out), options)
    return folder
