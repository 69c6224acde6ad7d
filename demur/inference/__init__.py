"""A bundle on a device: from pixels to answers, with no HTTP and no asyncio."""
