"""A stand-in for a large model: 1,000 classes with awkward names, and cropped colour input."""

import copy

import numpy as np
from scipy.special import softmax

from demur.images.decoding import DecodeRule
from demur.inference.predictor import DecisionPolicy
from demur.promises.definitions import DecisionRule
from demur.promises.rates import Promise

CLASSES = [f"<img src=x onerror=alert({k})> Größe {'long' * 12}" for k in range(1000)]
RULE = DecodeRule(width=48, height=32, channels=3, crop=0.5)


def wide_model(predictor):
    """It always answers the last class, unsurely. `seen` holds every input."""
    wide = copy.copy(predictor)
    wide.id, wide.seen = "wide@00000000", []
    wide.manifest = predictor.manifest.model_copy(
        update={"name": "wide", "classes": CLASSES, "decode": RULE}
    )
    loose = Promise(rate=0.99, threshold=1e-4, certified=True)
    wide.promises = predictor.promises.model_copy(update={"coverage": loose})
    policy = DecisionPolicy(DecisionRule.of(wide.promises, CLASSES), predictor.familiar.ood_score)
    outputs = predictor.run(predictor.probes.pixels[:1])
    sharpness = np.linspace(100, 900, len(wide.manifest.members))
    members = softmax(np.outer(sharpness, np.linspace(0, 1, len(CLASSES))), axis=1)
    vars(outputs).update(
        probabilities=members.mean(axis=0)[None],
        member_probabilities=members[None],
        ood_score=np.ones(1),
    )

    def predict(pixels):
        wide.seen.extend(pixels)
        return policy.decide(outputs) * len(pixels)

    wide.predict = predict
    return wide
