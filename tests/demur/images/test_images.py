import errno

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from demur.errors import InputError
from demur.images.decoding import DecodeRule, decode
from tests.harness import files

RGB = DecodeRule(width=24, height=16, channels=3)
GREY = DecodeRule(width=24, height=16, channels=1)

_COARSE = np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)
PICTURE = Image.fromarray(_COARSE).resize((96, 64), Image.Resampling.BILINEAR)


def saved(image, kind="PNG", **options):
    return files.saved(image, kind, **options)


def gap(data, clean=PICTURE, rule=RGB):
    return np.abs(decode(data, rule).astype(int) - decode(saved(clean), rule)).mean()


def refusal(data, **limits):
    with pytest.raises(InputError) as caught:
        decode(data, RGB, **limits)
    return caught.value.code


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("BMP", {}),
        ("TIFF", {}),
        ("TIFF", {"compression": "tiff_lzw"}),
        ("PPM", {}),
        ("WEBP", {"lossless": True}),
    ],
)
def test_lossless_formats_give_the_same_pixels(kind, options):
    assert gap(saved(PICTURE, kind, **options)) == 0


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("JPEG", {"quality": 95}),
        ("JPEG", {"quality": 95, "progressive": True}),
        ("MPO", {"quality": 95, "save_all": True, "append_images": [PICTURE.rotate(180)]}),
        ("GIF", {"save_all": True, "append_images": [PICTURE.rotate(180)]}),
        ("WEBP", {"quality": 95}),
        ("AVIF", {"quality": 95}),
        ("HEIF", {"quality": 95}),
    ],
)
def test_lossy_formats_give_nearly_the_same_pixels_from_their_first_frame(kind, options):
    assert gap(saved(PICTURE, kind, **options)) < 2.5


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "JPEG"), ("P", "PNG"), ("RGBA", "PNG")])
def test_colour_modes_look_alike(mode, kind):
    assert gap(saved(PICTURE.convert(mode), kind, quality=95)) < 2.5


def test_one_bit_images_are_resized_with_antialiasing():
    dithered = PICTURE.convert("L").convert("1")
    assert gap(saved(dithered), PICTURE.convert("L"), GREY) < 8


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bit_grey_is_scaled_and_not_clipped(kind):
    grey = PICTURE.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert gap(saved(deep, kind), grey, GREY) == 0


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pixels_of_unknown_range_are_refused(dtype):
    assert refusal(saved(Image.fromarray(np.ones((8, 8), dtype)), "TIFF")) == "unsupported_image"


@pytest.mark.parametrize(("background", "level"), [("white", 255), ("black", 0)])
@pytest.mark.parametrize(
    "data",
    [
        saved(Image.new("RGBA", (8, 8), (90, 90, 90, 0))),
        saved(Image.new("LA", (8, 8), (90, 0))),
        saved(Image.new("L", (8, 8), 90).convert("P"), transparency=90),
        saved(Image.new("RGB", (8, 8), (9, 9, 9)), transparency=(9, 9, 9)),
        saved(Image.new("I;16", (8, 8), 9000), transparency=9000),
    ],
    ids=["RGBA", "LA", "palette", "colour key", "16-bit key"],
)
def test_transparency_shows_the_bundles_background(data, background, level):
    assert (decode(data, RGB.model_copy(update={"background": background})) == level).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize(("orientation", "angle"), [(3, 180), (6, 90), (8, 270)])
def test_exif_rotation_is_applied_once(kind, orientation, angle):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert gap(saved(PICTURE.rotate(angle, expand=True), kind, exif=exif.tobytes())) < 4


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_malformed_exif_or_profile_does_not_fail_good_pixels():
    assert gap(saved(PICTURE, exif=b"Exif\0\0MM\0*\xff\xff\xff\xffjunk")) == 0
    assert gap(saved(PICTURE, icc_profile=b"not a profile")) == 0


def test_an_embedded_profile_is_converted_to_srgb():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_for_blue = (
        srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    )
    swapped = Image.merge("RGB", PICTURE.split()[::-1])
    assert gap(saved(swapped)) > 20
    assert gap(saved(swapped, icc_profile=red_for_blue)) < 1


def test_a_crop_takes_the_centre_as_torchvision_does():
    from torchvision.transforms import functional

    rule = DecodeRule(width=28, height=28, channels=3, crop=28 / 32)
    expected = functional.center_crop(functional.resize(PICTURE, 32), 28)
    assert np.abs(decode(saved(PICTURE), rule).astype(int) - np.asarray(expected)).max() <= 1


def test_a_large_jpeg_decoded_at_reduced_size_looks_the_same():
    large = PICTURE.resize((2400, 1600))
    assert gap(saved(large, "JPEG", quality=95), large) < 1.5


def test_each_kind_of_bad_file_has_its_code():
    assert refusal(b"") == "missing_image"
    assert refusal(b"hello") == "unsupported_image"
    assert refusal(saved(PICTURE, "EPS")) == "unsupported_image"
    assert refusal(saved(PICTURE, "JPEG")[:-300]) == "damaged_image"
    assert refusal(saved(Image.new("L", (1, 60_000)))) == "unsupported_image"


def test_files_that_would_take_minutes_to_decode_are_refused():
    jpeg = saved(PICTURE, "JPEG", progressive=True, comment=b"\xff\xda" * 200)
    last_scan = jpeg[jpeg.rfind(b"\xff\xda") : -2]
    assert gap(jpeg + b"\xff\xda" * 200) < 5  # As a motion photo, with its video behind it.
    assert refusal(jpeg[:-2] + last_scan * 100 + jpeg[-2:]) == "unsupported_image"
    assert decode(b"P5 30 30 4095\n" + b"\x08\x00" * 900, GREY).mean() == 128
    assert refusal(b"P5 2000 2000 4095\n") == "unsupported_image"


def test_too_many_pixels_are_refused_from_the_header():
    assert refusal(saved(PICTURE)[:100], max_pixels=1000) == "too_many_pixels"


@pytest.mark.filterwarnings("ignore")
@given(
    kind=st.sampled_from(["PNG", "JPEG", "GIF", "TIFF", "BMP", "WEBP"]),
    edits=st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=8),
)
def test_a_mutated_file_gives_pixels_or_an_input_error(kind, edits):
    data = bytearray(saved(PICTURE, kind))
    for position, value in edits:
        data[position % len(data)] = value
    try:
        pixels = decode(bytes(data), RGB, max_pixels=1_000_000)
    except InputError:
        return
    assert (pixels.shape, pixels.dtype) == ((16, 24, 3), np.uint8)


def test_a_squashed_crop_stretches_first_as_deit_does():
    rule = DecodeRule(width=28, height=28, channels=3, crop=28 / 32, squash=True)
    expected = PICTURE.resize((32, 32), Image.Resampling.BILINEAR).crop((2, 2, 30, 30))
    assert np.abs(decode(saved(PICTURE), rule).astype(int) - np.asarray(expected)).max() <= 1


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (bytes(128) + b"DICM" + bytes(40), "DICOM"),
        (b"PAR1" + bytes(40), "Parquet"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (files.tiff([bytes(64)] * 3, 4, 32, 3, SampleFormat=3), r"3 channel.*32-bit floating"),
        (files.tiff([bytes(128)], 4, 64, 1, SampleFormat=3), "64-bit floating"),
        (files.tiff([bytes(32)] * 13, 4, 16, 13), "13 channel"),
        (files.tiff([bytes(16)], 4, 8, 1, SampleFormat=2), "signed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_valid_file_that_is_not_read_is_named(data, name):
    with pytest.raises(InputError, match=name) as caught:
        decode(data, RGB)
    assert caught.value.code == "unsupported_image"


def failing(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("step", [(Image, "init"), (Image.Image, "getexif")], ids=["open", "exif"])
@pytest.mark.parametrize(
    "fault",
    [MemoryError(), *(OSError(n, "Spent") for n in (errno.EMFILE, errno.ENFILE, errno.ENOMEM))],
    ids=repr,
)
def test_the_servers_own_fault_is_not_blamed_on_the_image(monkeypatch, step, fault):
    data = saved(PICTURE)
    monkeypatch.setattr(*step, failing(fault))
    with pytest.raises(type(fault)):
        decode(data, RGB)


def test_a_refusal_holds_no_path_of_the_server(monkeypatch):
    data = saved(PICTURE)
    monkeypatch.setattr(Image, "init", failing(OSError(errno.EIO, "I/O error", "/srv/PIL/x.py")))
    with pytest.raises(InputError, match=r"damaged: I/O error$"):
        decode(data, RGB)
