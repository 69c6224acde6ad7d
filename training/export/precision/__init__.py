"""An exposed backbone at a lower precision. Only its body changes: see `body`."""
