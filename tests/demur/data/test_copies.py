import numpy as np
from PIL import Image

from demur.data.samples import group_shots
from tests.harness.files import picture


def test_parts_under_a_fixed_camera_stay_apart_and_a_copy_or_a_second_shot_does_not(load, tmp_path):
    scene, random = np.asarray(picture((256, 256), 0)) // 2, np.random.default_rng(0)
    (tmp_path / "good").mkdir()
    for name in "abc":
        part = Image.fromarray(scene + random.integers(0, 60, (256, 256, 1), np.uint8))
        part.save(tmp_path / f"good/{name}.png")
    part.resize((160, 160)).save(tmp_path / "good/c-small.jpg")
    Image.fromarray(np.roll(part, 2, axis=1)).save(tmp_path / "good/c-again.png")
    objects, _, _ = group_shots(load(tmp_path))
    assert sorted("".join(s.source.name[0] for s in shots) for shots in objects) == [
        "a",
        "b",
        "ccc",
    ]
