"""What the runtime tells whoever monitors it."""

from typing import Literal, Protocol

Stage = Literal["decode", "queue", "inference"]


class Observer(Protocol):
    def stage_took(self, stage: Stage, seconds: float) -> None: ...

    def batch_ran(self, size: int) -> None: ...
