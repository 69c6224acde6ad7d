"""From a file, a PIL image or an array to pixels."""
