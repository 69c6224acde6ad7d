"""Times a fit, then serves its bundle and asks about the test images. Takes the flags of a fit."""

import os
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.scoring import print_figures, score
from demur.bundle.folder import read_manifest
from tests.harness.server import png, serve


def timed_fit(flags: list[str]) -> dict[str, str]:
    started = time.perf_counter()
    command = [sys.executable, "-m", "training.fit", *flags]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if status:
        sys.exit("The fit failed.")
    return {
        "fit": f"{time.perf_counter() - started:.0f} s",
        "fit's peak memory": f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB",
    }


def ask_about_test_images(flags: list[str]) -> dict[str, str]:
    # Imported only now, so that the fit's peak memory does not start at this process's size.
    from demur.data.cache import Cache, default_folder
    from demur.data.sources import load_dataset
    from demur.options import parse_flags
    from demur.training.options import FitOptions
    from demur.training.splits import split

    options = parse_flags("fit_and_serve", FitOptions, flags)
    assert options.out is not None
    exposure: Any = read_manifest(options.out).provenance["exposure"]
    dataset = load_dataset(options, Cache(options.cache or default_folder()))
    test = split(dataset, exposure, options.seed).test
    if not test:
        return {"test images": "none, as every label was cross-fitted: give a test part"}
    files = [s.source.read_bytes() if isinstance(s.source, Path) else png(s.source) for s in test]
    with serve(options.out) as server:
        model = server.client.get("/model").json()
        answers = server.answers(files, batch=10)  # Few, so that a heavy model meets the deadline.
        figures = score(answers, [sample.label for sample in test], model)
    sizes = [f"{p.name} {p.stat().st_size / 1e6:.1f} MB" for p in sorted(options.out.iterdir())]
    return figures | {"files": ", ".join(sizes)}


if __name__ == "__main__":
    if "--out" not in sys.argv:
        sys.exit(f"{__doc__} --out is required.")
    print_figures(timed_fit(sys.argv[1:]) | ask_about_test_images(sys.argv[1:]))
