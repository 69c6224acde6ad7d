import io

import numpy as np
import pytest
from PIL import Image

from demur.errors import InputError
from demur.images.bit_depth import highest_value, to_uint8
from demur.images.decoding import DecodeRule, identify, pixels_of
from tests.harness.files import keyed_png, saved, tiff

COLOUR = np.random.default_rng(0).integers(0, 256, (8, 8, 3)).astype(np.uint16)
GREY = COLOUR[..., 0]


def read(image, channels=1, **rule):
    return pixels_of(image, DecodeRule(width=8, height=8, channels=channels, **rule)).squeeze()


def little(values):
    return values.astype("<u2").tobytes()


def packed_in_12_bits(values):
    return int("".join(f"{value:012b}" for value in values.ravel()), 2).to_bytes(96)


def colour_files(values):
    return {
        "interleaved TIFF": tiff([little(values)], 8, 16, 3),
        "planar TIFF": tiff([little(plane) for plane in values.transpose(2, 0, 1)], 8, 16, 3),
        "PNG": keyed_png([row.astype(">u2").tobytes() for row in values], 8, 16, (1, 2, 3)),
    }


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_a_stated_depth_spans_the_grey_levels_in_every_form(bits):
    grey, colour = GREY << (bits - 8), COLOUR << (bits - 8)
    image = Image.fromarray(grey)
    lzw = saved(image, "TIFF", compression="tiff_lzw")
    for form in (grey, image, lzw, *(saved(image, kind) for kind in ("PNG", "TIFF", "PPM"))):
        np.testing.assert_array_equal(read(form, bit_depth=bits), GREY)
    for form in (colour, *colour_files(colour).values()):
        np.testing.assert_array_equal(read(form, 3, bit_depth=bits), COLOUR)


def test_a_file_that_states_its_own_range_keeps_it():
    packed = tiff([packed_in_12_bits(GREY * 16)], 8, 12, 1)
    pgm = b"P5 8 8 1020\n" + (GREY * 4).astype(">u2").tobytes()
    for bits in (8, 16):
        for form in (packed, pgm, GREY.astype(np.uint8)):
            np.testing.assert_array_equal(read(form, bit_depth=bits), GREY)
    assert highest_value(identify(packed)) is None


def test_a_value_past_the_stated_depth_is_refused():
    with pytest.raises(InputError, match=r"up to 4,096.*12 bits"):
        read(np.full((8, 8), 4096, np.uint16), bit_depth=12)


@pytest.mark.parametrize(
    "data",
    [
        tiff([little((255 - GREY) * 257)], 8, 16, 1, PhotometricInterpretation=0),
        tiff([little(GREY * 257)], 8, 16, 1, PlanarConfiguration=2),
    ],
    ids=["white is zero", "one plane"],
)
def test_rarer_grey_tiffs_give_their_pixels(data):
    np.testing.assert_array_equal(read(data), GREY)


@pytest.mark.parametrize(
    ("row", "bits", "key", "second"),
    [
        (b"\xf5" * 4, 4, (15,), 85),
        (b"\xdd" * 2, 2, (3,), 85),
        (b"\x20\x01" * 3 + b"\x20\x02" * 21, 16, (0x2001,) * 3, 32),
    ],
)
def test_a_colour_key_is_transparent_at_any_depth(row, bits, key, second):
    data = keyed_png([row] * 8, 8, bits, key)
    for form in (data, Image.open(io.BytesIO(data))):
        assert read(form, background="black")[0, :2].tolist() == [0, second]


def test_the_highest_value_is_known_only_for_16_bits():
    for data in colour_files(COLOUR * 3).values():
        assert highest_value(identify(data)) == 3 * COLOUR.max()
    assert highest_value(GREY) == GREY.max()
    assert highest_value(GREY.astype(np.uint8)) is None
    assert highest_value(identify(saved(Image.new("RGB", (8, 8)), "PNG"))) is None


def test_a_dark_frame_of_whole_numbers_stays_dark():
    assert to_uint8(np.eye(4, dtype=int)).max() == 1
    assert to_uint8(np.eye(4)).max() == 255
