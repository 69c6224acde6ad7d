import pytest
import torch

from demur.training.diagnosis import LISTED, near_duplicates


@pytest.mark.parametrize("twins", [0, 20, 200])
def test_twins_among_the_training_images_are_found_however_many_there_are(twins):
    torch.manual_seed(0)
    held_out = torch.randn(200, 64)
    train = torch.cat([held_out[:twins] + 0.1 * torch.randn(twins, 64), torch.randn(50, 64)])
    pairs = near_duplicates(torch.cat([held_out, train]), held_out=200)
    assert [second - first for first, second in pairs] == [200] * min(twins, LISTED)
