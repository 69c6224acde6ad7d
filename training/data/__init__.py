"""The labelled images that go into a fit."""
