"""How much one request may ask for, and how much one worker takes on."""

from typing import Annotated

from pydantic import BaseModel, Field, PositiveInt

from service.core.images import MAX_PIXELS

Seconds = Annotated[float, Field(gt=0, le=86_400)]


class Limits(BaseModel):
    max_body_bytes: PositiveInt = Field(64 * 2**20, description="largest request body")
    max_pixels: PositiveInt = Field(MAX_PIXELS, description="most pixels in one image")
    max_images: PositiveInt = Field(256, description="most images in one batch request")
    max_json_depth: int = Field(16, ge=2, le=256, description="deepest nesting in a JSON body")
    max_held_bytes: PositiveInt = Field(
        256 * 2**20, description="most bytes of request bodies that a worker holds at once"
    )
    max_decode_bytes: PositiveInt = Field(
        2**30, description="most memory that a worker spends on decoding large images"
    )
    max_wait: Seconds = Field(
        3, description="refuse a request that would queue for more seconds than this"
    )
    deadline: Seconds = Field(
        30, description="seconds from the end of its upload within which a request is answered"
    )
    upload_timeout: Seconds = Field(
        60, description="seconds that a client has to send its headers, and again for its body"
    )

    @property
    def acceptable_wait(self) -> float:
        """A wait is an estimate, so it must leave room before the deadline."""
        return min(self.max_wait, self.deadline / 2)

    @property
    def longest_request(self) -> float:
        return self.upload_timeout + self.deadline
