import asyncio
import threading
from unittest.mock import Mock

import numpy as np
import pytest

from benchmarks.serving import png
from service.core.images import decode
from service.runtime.decoder import Decoder
from service.runtime.limits import Limits


@pytest.mark.parametrize(
    ("may_block", "side", "on_the_loop"), [(True, 28, True), (False, 28, False), (True, 900, False)]
)
def test_only_a_tiny_image_is_decoded_on_the_event_loop(bundle, may_block, side, on_the_loop):
    file, rule = png(np.eye(side, dtype=np.uint8) * 255), bundle.manifest.decode
    assert len(file) < 8192  # Its size in bytes does not give the large one away.
    threads = []
    observer = Mock(stage_took=lambda *_: threads.append(threading.current_thread()))
    decoder = Decoder(Limits(), observer, may_block)
    np.testing.assert_array_equal(asyncio.run(decoder.decode(file, rule)), decode(file, rule))
    decoder.close()
    assert (threads == [threading.current_thread()]) == on_the_loop
