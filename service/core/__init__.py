"""From image bytes to a decision, with no HTTP and no asyncio."""
