"""anomalib's PatchCore with a coreset of 1%, for `benchmarks.inspection`. It imports no Demur.

`fit LIST MODEL` and `score LIST MODEL` take a text file with one image's path on each line.
"""

import json
import sys
import time
from pathlib import Path

import torch
from anomalib.models import Patchcore
from PIL import Image
from torchvision.transforms.functional import to_tensor

CORESET = 0.01


def main(step: str, listing: str, saved: str) -> None:
    torch.manual_seed(0)
    module = Patchcore(backbone="wide_resnet50_2", coreset_sampling_ratio=CORESET)
    model, paths = module.model, Path(listing).read_text().splitlines()

    def read(path: str) -> torch.Tensor:
        image: torch.Tensor = module.pre_processor.transform(
            to_tensor(Image.open(path).convert("RGB"))
        )
        return image[None]

    if step == "fit":
        model.train().feature_extractor.eval()
        for path in paths:
            model(read(path))
        model.subsample_embedding(CORESET)
        torch.save(model.memory_bank, saved)
        return
    model.eval().memory_bank = torch.load(saved)
    started = time.process_time()
    scores = [float(model(read(path)).pred_score) for path in paths]
    print(json.dumps({"scores": scores, "seconds": (time.process_time() - started) / len(paths)}))


if __name__ == "__main__":
    with torch.no_grad():
        main(*sys.argv[1:])
