"""The real HTTP server on the test's own event loop, with a model that the test can hold up."""

import asyncio
import copy
import socket
import threading
from contextlib import ExitStack, asynccontextmanager
from types import SimpleNamespace

from demur.service.server.protocol import HttpServer
from demur.service.settings import Settings
from tests.harness.apps import create_app, switch
from tests.harness.scraping import Scrape
from tests.harness.wire import Wire, head


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


class Live:
    def __init__(self, predictor, settings, balancer):
        self.gate = threading.Event()
        self.gate.set()
        self.batches = []
        self.predictor = copy.copy(predictor)
        self.predictor.predict = lambda pixels: self._predict(predictor, pixels)
        self.app = app = create_app(self.predictor, settings)
        self.batches.clear()
        self.pipeline, self.admission = app.state.pipeline, app.state.pipeline.admission
        self.load = self.admission.loads[""]
        self.metrics = app.state.metrics
        self.server = HttpServer(app, settings, balancer)
        self.server.config.timeout_lame_duck = 0
        self.wires = ExitStack()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]

    def _predict(self, predictor, pixels):
        self.batches.append(len(pixels))
        self.gate.wait(60)
        return predictor.predict(pixels)

    def pace(self, seconds_per_image):
        switch(self.app, self.predictor, seconds_per_image)

    def wire(self):
        return self.wires.enter_context(Wire(self.port))

    async def ask(self, *request):
        return await self.wire().ask(*request)

    async def post(self, path, body, size=None):
        """Sends a request, or the start of one of `size` bytes, and does not wait for the reply."""
        wire = self.wire()
        await wire.send(head(path, size or len(body)), body)
        return wire

    async def occupy_model(self, image):
        """Closes the gate, and gives the connection of a request that is stuck at it."""
        self.gate.clear()
        before = len(self.batches)
        wire = await self.post("/predict", image)
        await until(lambda: len(self.batches) > before)
        return wire

    def metric(self, name, **labels):
        page = SimpleNamespace(text=self.metrics.render().decode())
        return Scrape(SimpleNamespace(get=lambda _: page))(name, **labels)


@asynccontextmanager
async def live(predictor, balancer=None, **settings):
    service = Live(predictor, Settings(**settings), balancer)
    serving = asyncio.create_task(service.server.serve([service.listener]))
    await until(lambda: service.server.started)
    try:
        async with asyncio.timeout(60):
            yield service
    finally:
        service.gate.set()
        service.server.should_exit = True
        service.wires.close()
        await serving
