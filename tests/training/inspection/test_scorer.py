import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch.nn import functional

from demur.data.samples import Sample
from demur.training.inspection.scorer import BANK_ROWS, Fold, fit_scorer

PATCHES, WIDTH = 64, 24


def image(seed, label="good", shift=0.0):
    """Good patches vary widely in eight directions. A defect moves three patches in a ninth."""
    patches = np.random.default_rng(seed).normal(size=(PATCHES, WIDTH)).astype(np.float32)
    patches[:, 8:] *= 0.2
    patches[:3, 10] += shift
    return Sample(patches, label, str(seed).encode(), frozenset())


def read(samples):
    return [functional.layer_norm(torch.from_numpy(each.source), [WIDTH]) for each in samples]


def fitted(good, defects, classes):
    torch.manual_seed(0)
    return fit_scorer([Fold(good[k::5], defects[k::5]) for k in range(5)], read, [WIDTH], classes)


def served(scorer, samples):
    return scorer(torch.stack(read(samples))).images[..., -1].mean(dim=0).numpy()


def test_a_good_part_scores_out_of_fold_as_a_new_one_will_and_the_bank_is_bounded():
    scorer, scores = fitted([*map(image, range(200))], [], ["good"])
    assert scorer.bank.layers[0].shape == (WIDTH, BANK_ROWS)
    new = served(scorer, [*map(image, range(1000, 1400))])
    assert 0.02 < np.mean(new > np.quantile(scores.images[:, -1], 0.9)) < 0.15


def test_defects_teach_what_the_distance_misses_and_never_lower_a_score():
    good, defects = [*map(image, range(100))], [image(s, "dent", 1.5) for s in range(100, 120)]
    plain, taught = fitted(good, [], ["good"])[0], fitted(good, defects, ["good", "dent"])[0]
    new = [image(seed, shift=1.5 * (seed % 2)) for seed in range(1000, 1200)]
    before, after = served(plain, new), served(taught, new)
    truth = np.arange(200) % 2
    assert roc_auc_score(truth, after) > roc_auc_score(truth, before) + 0.03
    assert (after >= before - 1e-4).all()
