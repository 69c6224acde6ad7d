"""A GPU played by the CPU: real sessions and buffers, with CUDA's ways of failing."""

import threading
from types import SimpleNamespace

import numpy as np

from demur.inference import devices, engine


class PretendGpu:
    def __init__(self, monkeypatch):
        self.fault = lambda _size, _captured: None  # "open", "run", "stale", "skewed" or "stray"
        self.events = []  # (what, batch size, thread)
        self.tf32 = set()  # Each value that a session was opened with.
        self.dropped = threading.Semaphore(0)
        ort = devices.ort
        self.open_on_cpu, allocate = ort.InferenceSession, ort.OrtValue.ortvalue_from_shape_and_type
        monkeypatch.setattr(engine, "load_cuda", lambda: None)
        monkeypatch.setattr(ort, "InferenceSession", self._open)
        monkeypatch.setattr(
            ort.OrtValue, "ortvalue_from_shape_and_type", lambda *spec: allocate(*spec[:2])
        )

    def sizes(self, what):
        return [size for event, size, _ in self.events if event == what]

    def _open(self, graph, sess_options, providers, **_):
        session = self.open_on_cpu(graph, sess_options, providers=["CPUExecutionProvider"])
        if providers == ["CPUExecutionProvider"]:
            return session
        self.tf32.add(providers[0][1]["use_tf32"])
        return _Session(self, session, providers[0][1]["enable_cuda_graph"] == "1")


class _Session:
    def __init__(self, gpu, session, captured):
        self._gpu, self._session, self._runs = gpu, session, 0
        self._size = session.get_inputs()[0].shape[0]
        self._fault = gpu.fault(self._size, captured)
        self._note("open")
        if self._fault == "open":
            raise RuntimeError("the model has control flow nodes")

    def __getattr__(self, name):
        return getattr(self._session, name)

    def __del__(self):
        self._note("drop")
        self._gpu.dropped.release()

    def get_providers(self):
        return ["CUDAExecutionProvider", "CPUExecutionProvider"]

    def get_provider_graph_assignment_info(self):
        provider = "CPUExecutionProvider" if self._fault == "stray" else "CUDAExecutionProvider"
        nodes = [SimpleNamespace(op_type="Det")]
        return [SimpleNamespace(ep_name=provider, get_nodes=lambda: nodes)]

    def run(self, names, feeds, options=None):
        values = self._session.run(names, feeds, options)
        return [value / 2 for value in values] if self._fault == "skewed" else values

    def run_with_iobinding(self, binding):
        self._note("run")
        self._runs += 1
        if self._fault == "run":
            raise RuntimeError("CUDA failure 900")
        if self._fault != "stale" or self._runs == 1:
            self._session.run_with_iobinding(binding)
        if self._fault == "skewed":
            for buffer in binding.get_outputs():
                buffer.update_inplace(np.asarray(buffer.numpy() / 2))

    def _note(self, what):
        self._gpu.events.append((what, self._size, threading.get_ident()))
