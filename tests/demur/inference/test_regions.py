import io

import numpy as np
from PIL import ExifTags, Image

from demur.images.decoding import DecodeRule, frame_size, pixels_of
from demur.inference.regions import find_regions

RULE = DecodeRule(width=40, height=40, channels=1, pad=True)


def boxes(anomaly_map, level, rule, frame):
    return [(r.x, r.y, r.width, r.height) for r in find_regions(anomaly_map, level, rule, frame)]


def test_boxes_are_in_the_frames_pixels_and_the_strongest_comes_first():
    anomaly_map = np.zeros((4, 4))
    anomaly_map[1, 0], anomaly_map[2, 2:], anomaly_map[0, 3] = 5, 9, 2.5
    assert boxes(anomaly_map, 4, RULE, (400, 200)) == [(200, 100, 200, 100), (0, 0, 100, 100)]
    within = RULE.model_copy(update={"region": (50, 30, 400, 200), "frame": (1000, 1000)})
    assert boxes(anomaly_map, 6, within, (1000, 1000)) == [(250, 130, 200, 100)]


def test_a_faint_peak_beside_a_glaring_defect_gets_no_box():
    anomaly_map = np.zeros((4, 4))
    anomaly_map[0, 0], anomaly_map[3, 3] = 6, 30
    assert boxes(anomaly_map, 4, RULE, (400, 400)) == [(300, 300, 100, 100)]


def test_a_peak_in_the_padding_gets_a_box_on_the_frames_edge():
    anomaly_map = np.zeros((4, 4))
    anomaly_map[3, 1] = 5
    assert boxes(anomaly_map, 4, RULE, (400, 200)) == [(100, 199, 100, 1)]


def test_a_turned_photo_is_inspected_upright_and_in_its_own_shape():
    stored = np.zeros((200, 400), np.uint8)
    stored[:, :100] = 255
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(stored).save(file, "JPEG", exif=exif)
    assert frame_size(file.getvalue()) == (200, 400)
    top_half = RULE.model_copy(update={"region": (0, 0, 200, 200), "frame": (200, 400)})
    for rule, white_rows in ((RULE, 10), (top_half, 20)):
        white = pixels_of(file.getvalue(), rule)[..., 0] > 128
        assert white[:white_rows].all()
        assert not white[white_rows:].any()
