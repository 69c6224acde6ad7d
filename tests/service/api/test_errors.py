import errno

import pytest

from demur.errors import InferenceError

PATH = "/opt/demur/lib/PIL/WebPImagePlugin.py"


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (MemoryError(PATH), 503),
        (OSError(errno.EMFILE, "Too many open files", PATH), 503),
        (OSError(errno.ENFILE, "Too many open files in system", PATH), 503),
        (OSError(errno.ENOMEM, "Cannot allocate memory", PATH), 503),
        (RuntimeError("can't start new thread"), 503),
        (InferenceError(f"The model failed: {PATH}:358 Failed to allocate memory for"), 503),
        (OSError(errno.EIO, "Input/output error", PATH), 500),
    ],
)
def test_a_lack_of_resources_is_a_503_without_a_path(client, seven, monkeypatch, error, status):
    async def fail(*_):
        raise error

    monkeypatch.setattr(client.app.state.pipeline, "predict", fail)
    alone = client.post("/predict", content=seven)
    in_a_batch = client.post("/predict/batch", files={"images": seven})
    assert alone.status_code == in_a_batch.json()["results"][0]["error"]["status"] == status
    assert ("retry-after" in alone.headers) == (status == 503)
    assert "/opt" not in alone.text + in_a_batch.text
