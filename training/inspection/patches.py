"""A backbone that gives a feature for each patch of a frame, and those features on disk."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from demur.data.cache import Cache, fingerprint
from demur.data.samples import Dataset, Sample, load_pixels
from demur.errors import BackboneError
from demur.inference.devices import DeviceChoice
from demur.terminal import say, track
from demur.training.backbones.backbone import Backbone, Pretrained, on_each_core
from demur.training.backbones.normalisation import candidates_for
from demur.training.backbones.pretrained import is_published, load_pretrained
from demur.training.graph.editing import dimensions
from demur.training.graph.export import check_classifier, to_onnx
from demur.training.graph.surgery import Preprocessing, expose_patches
from demur.training.inspection.frames import BUDGET, Tiling, plan_tiles, usual_frame
from demur.training.options import FitOptions
from demur.training.splits import Exposure

DEPTHS = (1 / 3, 3 / 4, 1)  # Of a transformer's blocks, from texture to meaning.
MAX_STRIDE = 16  # A coarser map averages a small defect away.
MAX_BATCH = 8  # Of frames within the usual budget.


class PatchNetwork(nn.Module):
    """(N, channels, height, width) → (N, rows, columns, D), tile by tile, by a model of timm's."""

    def __init__(self, network: Any, layers: Sequence[int], tiling: Tiling) -> None:
        super().__init__()
        self.network, self.layers, self.tiling = network, list(layers), tiling
        if hasattr(network, "set_input_size"):
            network.set_input_size(img_size=(tiling.down.tile, tiling.across.tile))

    def forward(self, frames: Tensor) -> Tensor:
        (down, height), (across, width), channels = *self.tiling, frames.shape[1]
        tiles = frames.reshape(-1, channels, down, height, across, width).permute(0, 2, 4, 1, 3, 5)
        maps = self.network.forward_intermediates(
            tiles.reshape(-1, channels, height, width),
            indices=self.layers,
            stop_early=True,
            intermediates_only=True,
        )
        rows, columns = maps[-1].shape[2:]
        patches = torch.cat([_normalised(each, each.shape[2] // rows) for each in maps], dim=3)
        patches = patches.reshape(-1, down, across, rows, columns, patches.shape[3])
        return patches.transpose(2, 3).reshape(-1, down * rows, across * columns, patches.shape[5])


def _normalised(maps: Tensor, pooling: int) -> Tensor:
    """(N, C, H, W) → (N, H / pooling, W / pooling, C), of one length however faint they are."""
    maps = functional.avg_pool2d(maps, pooling) if pooling > 1 else maps
    return functional.layer_norm(maps.permute(0, 2, 3, 1), maps.shape[1:2], eps=1e-12)


def plan_network(
    options: FitOptions, dataset: Dataset, given: Pretrained | None
) -> tuple[PatchNetwork, Preprocessing, Exposure]:
    pretrained = load_pretrained(options.model_copy(update={"size": None}), dataset, given)
    network: Any = pretrained.model
    if not hasattr(network, "forward_intermediates"):
        raise BackboneError(
            f"An inspection needs the inner maps of a model of timm's, and {options.backbone} has "
            "none. Leave --backbone out, or give timm:NAME."
        )
    strides = [each["reduction"] for each in network.feature_info]
    layers = [at for at, stride in enumerate(strides) if stride <= MAX_STRIDE][-2:] or [0]
    if len(set(strides)) == 1:
        layers = sorted({max(0, round(depth * len(strides)) - 1) for depth in DEPTHS})
    good = [each for each in dataset.train or dataset.samples if each.label == dataset.good]
    frame = usual_frame(good or dataset.samples, options.region)
    width, height = options.region[2:] if options.region else frame
    tiling = plan_tiles((width, height), options.size, strides[layers[-1]])
    what = "The region of" if options.region else "A frame of about"
    say(f"{what} {width} × {height} is inspected at {tiling}. See --size.")
    size = {"height": tiling.down.pixels, "width": tiling.across.pixels}
    whole = {"crop": None, "squash": False, "pad": True}
    region = {"region": options.region, "frame": frame} if options.region else {}
    stated = candidates_for(pretrained, dataset.samples)[0]
    rule = stated.rule.model_copy(update={**size, **whole, **region})
    preprocessing = Preprocessing(rule, stated.mean, stated.std, stated.channel_order)
    exposure: Exposure = "unseen" if options.unseen or is_published(options) else "probably_seen"
    return PatchNetwork(network.cpu().float(), layers, tiling).eval(), preprocessing, exposure


def patch_backbone(
    network: PatchNetwork,
    preprocessing: Preprocessing,
    dataset: Dataset,
    exposure: Exposure,
    device: DeviceChoice,
) -> tuple[Backbone, list[int]]:
    """And the width of each of its layers."""
    say("Exporting the backbone…")
    rule = preprocessing.rule
    frame = preprocessing.normalise(load_pixels(dataset.samples[:1], rule))
    graph = to_onnx(network, {"images": torch.from_numpy(frame)}, ["patches"])
    with torch.no_grad():
        check_classifier(graph, frame, network(torch.from_numpy(frame)).numpy(), largest=1)
    backbone = Backbone(
        expose_patches(graph, preprocessing),
        preprocessing,
        classes=[],
        weights={},
        exposure=exposure,
        max_batch=int(
            np.clip(round(MAX_BATCH * BUDGET**2 / (rule.width * rule.height)), 1, MAX_BATCH)
        ),
        asked_device=device,
    )
    return backbone, [network.network.feature_info[at]["num_chs"] for at in network.layers]


class PatchStore:
    """The patches of each image, in eight bits. Memory holds only those of an earlier fit."""

    def __init__(self, backbone: Backbone, cache: Cache, earlier: Mapping[bytes, Any]) -> None:
        graph, self._rule = backbone.graph.SerializeToString(), backbone.preprocessing.rule
        self.engine = backbone.engine(graph, 1, threads=1)
        _, rows, columns, width = (side or 0 for side in dimensions(backbone.graph.graph.output[0]))
        self.shape = rows, columns, width
        self.record = np.dtype([("scale", "<f4", width), ("values", "i1", (rows * columns, width))])
        self._cache, self._earlier = cache, earlier
        self._table = "patches-" + fingerprint([graph, repr(self._rule), self.engine.device])

    def extract(self, samples: Sequence[Sample]) -> None:
        with self._cache.table(self._table) as table:
            new = [s for s in samples if s.digest not in self._earlier and not table.get(s.digest)]
            if not new:
                return
            done = track(
                on_each_core(self._compute, new), f"Patches of {len(new):,} images", len(new)
            )
            for sample, record in zip(new, done, strict=True):
                table.update({sample.digest: record})

    def _compute(self, sample: Sample) -> bytes:
        """Each column is scaled to its largest value in the image."""
        features = self.engine.run(sample.pixels(self._rule)[np.newaxis])["features"]
        if not np.isfinite(patches := features.reshape(-1, self.shape[2])).all():
            raise BackboneError("The backbone gives NaN or infinity. Check its weights.")
        scale = np.abs(patches).max(axis=0, initial=1e-20) / 127
        return np.array((scale, (patches / scale).round()), self.record).tobytes()

    def records(self, samples: Sequence[Sample]) -> Iterator[Any]:
        with self._cache.table(self._table) as table:
            for sample in samples:
                cached = None if sample.digest in self._earlier else table.get(sample.digest)
                yield (
                    np.frombuffer(cached, self.record)[0]
                    if cached
                    else self._earlier[sample.digest]
                )

    def __call__(self, samples: Sequence[Sample]) -> Iterator[Tensor]:
        """(P, D) for each of the `samples`, which have been extracted."""
        return (torch.from_numpy(each["values"] * each["scale"]) for each in self.records(samples))
