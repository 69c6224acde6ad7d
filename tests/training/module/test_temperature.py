import pytest
import torch

from demur.training.backbones.backbone import Copies, Features
from demur.training.module.decomposition import mixture_nll
from demur.training.module.ood import EarlyLayers, fit_corruption_estimator
from demur.training.module.temperature import (
    CLEAN_ALLOWANCE,
    Scored,
    fit_mixture,
    fit_temperature,
    noise_draws,
)

N = 3000
EQUAL = torch.ones(5)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def honest():
    """Logits, and labels drawn from their softmax."""
    logits = 2 * torch.randn(N, 5)
    return logits, torch.multinomial(logits.softmax(1), 1)[:, 0]


def scored(heads, backbone, sign=0):
    """Two heads and a backbone, each with so much overconfidence. Zero is pure noise."""
    logits, labels = honest()
    members = [f * logits if f else 5 * torch.randn(N, 5) for f in (heads, heads, backbone)]
    return Scored(torch.stack(members, dim=1), sign + torch.randn(N, 1), labels, torch.ones(N))


def applied(mixture, images):
    """The median temperature and weight of each member."""
    logits, weights = mixture(images.members, images.shift_scores, images.ood_score)
    torch.testing.assert_close(weights.sum(dim=1), torch.ones(N))
    return (images.members / logits)[..., 0].median(dim=0)[0], weights.median(dim=0)[0]


def test_temperature_scaling_undoes_a_known_overconfidence():
    logits, labels = honest()
    assert fit_temperature(3 * logits, labels) == pytest.approx(3, rel=0.05)


def test_the_mixture_leans_on_the_member_that_knows():
    clean = scored(heads=0.5, backbone=0)
    temperatures, weights = applied(fit_mixture(clean, clean, EQUAL, 1)[0], clean)
    assert temperatures[0] == temperatures[1] == pytest.approx(0.5, rel=0.1)
    assert weights[2] < 0.05


def test_members_that_are_as_good_as_each_other_share_the_weight():
    logits, labels = honest()
    members = logits[:, None] + torch.tensor([[0.1], [0.1], [0.0]]) * torch.randn(N, 3, 5)
    clean = Scored(members, torch.randn(N, 1), labels, torch.ones(N))
    assert 0.2 < applied(fit_mixture(clean, clean, EQUAL, 1)[0], clean)[1][2] < 0.8


def test_the_temperature_grows_for_unusual_images_alone():
    clean, corrupted = scored(1, 1), scored(3, 3, sign=8)
    mixture, _ = fit_mixture(clean, corrupted, EQUAL, 1)
    assert applied(mixture, clean)[0][0] == pytest.approx(1, rel=0.1)
    assert applied(mixture, corrupted)[0][0] == pytest.approx(3, rel=0.15)


def test_the_backbone_yields_where_only_the_heads_hold_up():
    clean, corrupted = scored(heads=0, backbone=1), scored(heads=1, backbone=0, sign=8)
    mixture, _ = fit_mixture(clean, corrupted, EQUAL, 1)
    assert applied(mixture, clean)[1][2] > 0.9
    assert applied(mixture, corrupted)[1][2] < 0.2


def test_corruption_that_shows_no_sign_costs_clean_images_next_to_nothing():
    clean = scored(1, 1)
    mixture, _ = fit_mixture(clean, scored(0, 0), EQUAL, 1)
    plain = torch.nn.functional.cross_entropy(clean.members[:, -1], clean.labels)
    assert (
        mixture_nll(*mixture(*clean[:2], clean.ood_score), clean.labels) <= CLEAN_ALLOWANCE * plain
    )


def test_damage_is_read_from_the_layers_that_show_what_moves_the_features():
    def images(harm, tint):
        early = (0.1 * torch.randn(1000, 4) + torch.tensor([harm, tint, 0, 0])).exp()
        return Features(features + harm * 3 * torch.randn(1000, 16), early, early, early[:, 0])

    features = torch.randn(1000, 16)
    clean = images(0, 0)
    layers = EarlyLayers(clean.early, torch.zeros(1000, dtype=torch.long))
    damage = fit_corruption_estimator(
        layers, [Copies(clean, images(1, 0)), Copies(clean, images(0, 1))]
    )
    intact, tinted, harmed = (
        damage(layers.whiten(images(*change).early)).mean() for change in ((0, 0), (0, 1), (1, 0))
    )
    assert max(intact, tinted) < 0.05
    assert harmed == pytest.approx(1 - 10**-0.5, abs=0.1)


@pytest.mark.parametrize(("heads", "classes"), [(1, 2), (2, 2), (5, 2), (5, 40)])
def test_the_noise_favours_no_class_and_spares_the_backbone(heads, classes):
    draws = noise_draws(heads, classes)
    assert draws.shape == (heads + 1, classes)
    torch.testing.assert_close(draws.sum(dim=0), torch.zeros(classes))
    assert not draws[-1].any()
