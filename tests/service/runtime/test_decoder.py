import asyncio
import io
import threading
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from demur.images.decoding import decode
from demur.service.runtime.admission import Limits
from demur.service.runtime.decoder import Decoder
from tests.harness.server import png


def decodes_on_the_loop(file, rule, may_block):
    threads = []
    observer = Mock(stage_took=lambda *_: threads.append(threading.current_thread()))
    decoder = Decoder(Limits(), observer, may_block)
    np.testing.assert_array_equal(asyncio.run(decoder.decode(file, rule)), decode(file, rule))
    decoder.close()
    return threads == [threading.current_thread()]


@pytest.mark.parametrize(
    ("may_block", "side", "on_the_loop"), [(True, 28, True), (False, 28, False), (True, 900, False)]
)
def test_only_a_tiny_image_is_decoded_on_the_event_loop(bundle, may_block, side, on_the_loop):
    file, rule = png(np.eye(side, dtype=np.uint8) * 255), bundle.manifest.decode
    assert len(file) < 8192  # Its size in bytes does not give the large one away.
    assert decodes_on_the_loop(file, rule, may_block) == on_the_loop


def test_a_tiny_png_with_deflated_text_is_not_decoded_on_the_event_loop(bundle):
    text, file = PngInfo(), io.BytesIO()
    text.add_text("comment", "a" * 1_000_000, zip=True)
    Image.new("L", (28, 28)).save(file, "PNG", pnginfo=text)
    assert len(file.getvalue()) < 8192
    assert not decodes_on_the_loop(file.getvalue(), bundle.manifest.decode, may_block=True)
