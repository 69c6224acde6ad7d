import numpy as np
import pytest
import torch

from demur.data.cache import Cache
from demur.images.decoding import DecodeRule
from demur.training.backbones import scratch as schedule
from demur.training.backbones.scratch import Schedule, WideResNet, augment, train_network
from demur.training.graph.surgery import Preprocessing

SCHEDULE = Schedule(epochs=2, learning_rate=0.1, shift=1, flip=True, seed=0)


def test_a_killed_training_resumes_to_the_same_weights(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (256, 8, 8, 3), np.uint8)
    preprocessing = Preprocessing(DecodeRule(width=8, height=8, channels=3), [0.5], [0.25])
    steps = []

    def train(checkpoint, killed_after=None):
        def counting(*arguments):
            if len(steps) == killed_after:
                raise KeyboardInterrupt
            steps.append(1)
            return augment(*arguments)

        steps.clear()
        monkeypatch.setattr(schedule, "augment", counting)
        torch.manual_seed(0)
        network, labels = WideResNet(10, 1, 3, 2), np.arange(256) % 2
        train_network(
            network, lambda: pixels, labels, preprocessing, SCHEDULE, Cache(tmp_path), checkpoint
        )
        return network.state_dict()

    monkeypatch.setattr(schedule, "CHECKPOINT_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        train("killed", killed_after=3)
    resumed = train("killed")
    assert len(steps) == 1
    torch.testing.assert_close(resumed, train("undisturbed"), rtol=0, atol=0)


def test_augmentation_moves_a_dot_by_at_most_the_shift_or_mirrors_it():
    pixels = np.zeros((300, 9, 9, 1), np.uint8)
    pixels[:, 4, 2] = 255
    _, rows, columns, _ = augment(pixels, SCHEDULE, np.random.default_rng(0)).nonzero()
    assert (set(rows), set(columns)) == ({3, 4, 5}, {1, 2, 3, 5, 6, 7})
