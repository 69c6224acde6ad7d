"""The service around one predictor that a test has made, as `--model` would serve it."""

from demur.service.api import app
from demur.service.api.models import Staged


def create_app(predictor, settings, **more):
    return app.create_app({"": predictor}, settings, **more)


def sole_model(served):
    return served.state.models.served[""]


def switch(served, predictor, seconds_per_image=0.001):
    """As a reload does."""
    served.state.models.switch({"": Staged(sole_model(served), predictor, seconds_per_image)}, [""])
