"""The kinds of client in the mixed run. Each method makes one request and names how it went."""

import asyncio
import base64
import json
import random

from demur.service.runtime.admission import Limits
from tests.harness.chaos.models import Models
from tests.harness.files import damaged, header_bombs
from tests.harness.wire import Wire, head

RIGHT, WRONG = "right answer", "WRONG ANSWER"

_BOMBS = list(header_bombs().values())
_TOO_LARGE = Limits().max_body_bytes + 1
_FORM = {"content-type": "multipart/form-data; boundary=chaos-boundary"}


class Client:
    def __init__(self, wire: Wire, models: Models, seed: int) -> None:
        self._wire = wire
        self._models = models
        self._chance = random.Random(seed)

    async def good(self) -> str:
        file, identity = self._picture(), f"{self._chance.getrandbits(64):x}"
        body, headers = self._chance.choice(
            [(file, {}), (_json(image=_base64(file)), {}), (_form(file), _FORM)]
        )
        reply = await self._wire.ask("/predict", body, headers | {"x-request-id": identity})
        if reply.status != 200:
            return str(reply.status)
        own = reply.headers["x-request-id"] == identity
        return RIGHT if own and self._models.is_right(file, reply.json()) else WRONG

    async def good_batch(self) -> str:
        """Good pictures around a file that is no image."""
        files = [self._picture() for _ in range(self._chance.randint(1, 40))]
        bad = self._chance.randrange(len(files))
        sent = [*files[:bad], b"no image", *files[bad:]]
        reply = await self._wire.ask("/predict/batch", _json(images=list(map(_base64, sent))))
        if reply.status != 200:
            return str(reply.status)
        results = reply.json()["results"]
        refused = "error" in results.pop(bad)
        if errors := [result["error"] for result in results if "error" in result]:
            return str(errors[0]["status"])
        right = len(results) == len(files) and all(map(self._models.is_right, files, results))
        return RIGHT if refused and right else WRONG

    async def broken(self) -> str:
        file = self._picture()
        body, headers = self._chance.choice(
            [(file, {}), (file, {}), (_json(image=_base64(file)), {}), (_form(file), _FORM)]
        )
        return str((await self._wire.ask("/predict", damaged(body, self._chance), headers)).status)

    async def oversized(self) -> str:
        if self._chance.random() < 0.7:
            return str((await self._wire.ask("/predict", self._chance.choice(_BOMBS))).status)
        with self._wire:
            await self._wire.send(head("/predict", _TOO_LARGE), bytes(2**20))
            return str((await self._wire.reply()).status)

    async def vanishing(self) -> str:
        """Leaves during the headers, during the body, or while its answer is computed."""
        body = _json(images=[_base64(self._picture()) for _ in range(self._chance.randint(1, 20))])
        request = head("/predict/batch", len(body)) + body
        with self._wire:
            await self._wire.send(request[: self._chance.choice([20, len(request) // 2, None])])
            await asyncio.sleep(self._chance.uniform(0, 0.02))
        return "left"

    async def stalled(self) -> str:
        await self._wire.send(head("/predict", 50_000_000), bytes(100_000))
        return str((await self._wire.reply()).status)

    def _picture(self) -> bytes:
        return self._chance.choice(self._models.pictures)


def _base64(file: bytes) -> str:
    return base64.b64encode(file).decode()


def _json(**document: object) -> bytes:
    return json.dumps(document).encode()


def _form(file: bytes) -> bytes:
    disposition = b'content-disposition: form-data; name="image"; filename="a"'
    return b"--chaos-boundary\r\n%b\r\n\r\n%b\r\n--chaos-boundary--\r\n" % (disposition, file)
