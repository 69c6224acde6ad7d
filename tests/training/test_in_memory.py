import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder

import demur
from demur.data.cache import Cache
from demur.data.options import DataOptions
from demur.images.decoding import DecodeRule, to_pixels
from demur.training.backbones.checkpoints import with_weights
from demur.training.backbones.scratch import LeNet5
from demur.training.in_memory import _torch_state_kept, read_pairs
from tests.harness.lenet_onnx import MEAN, STD, WEIGHTS

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


class Digits(torch.utils.data.Dataset):
    classes = NAMES

    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return Image.fromarray(self.images[index]), self.labels[index]


@pytest.fixture
def network():
    return with_weights(lambda count: LeNet5((28, 28, 1), count), 10, WEIGHTS)


@pytest.fixture
def read(tmp_path):
    return lambda names=None, **parts: read_pairs(
        parts, names, DataOptions(), Cache(tmp_path / "c")
    )


@pytest.mark.slow
def test_a_live_network_is_fitted_in_its_own_class_order_and_left_alone(network, digits, tmp_path):
    data = Digits(*digits)
    network.double().train()
    weights = {name: value.clone() for name, value in network.state_dict().items()}
    random_state = torch.get_rng_state()
    with torch.no_grad():
        folder = demur.fit(
            network,
            Subset(data, range(200)),
            validation=Subset(data, range(200, 500)),
            out=tmp_path / "mine",
            mean=MEAN,
            std=(STD,),
            heads=1,
            corrupted_images=0,
        )
    assert all(module.training for module in network.modules())
    torch.testing.assert_close(dict(network.state_dict()), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    model = demur.load(folder, device="cpu")
    assert model.classes == NAMES
    answers = model.predict_many(digits[0][500:600])
    assert np.mean([answer.index for answer in answers] == digits[1][500:600]) > 0.9


def test_mistakes_are_explained_before_any_work(network, digits, tmp_path):
    images, labels = torch.tensor(digits[0][:20, None]) / 255, torch.tensor(digits[1][:20])
    plain = TensorDataset(images, labels)
    for data, words in [
        (TensorDataset((images - MEAN) / STD, labels), "Item 0 .*normalised.*Leave Normalize out"),
        (TensorDataset(images, labels / 2), "neither a whole number nor a name"),
        (TensorDataset(images), "not a pair"),
        (DataLoader(plain), "loader.dataset"),
        ([], "empty"),
        (tmp_path / "absent", "There is no"),
    ]:
        with pytest.raises(demur.DataError, match=words):
            demur.fit(network, data, out=tmp_path / "out")
    with pytest.raises(demur.BackboneError, match=r"not a torch\.nn\.Module"):
        demur.fit(network.state_dict(), plain, out=tmp_path / "out")
    with pytest.raises(demur.SettingError, match="divide yours by 255"):
        demur.fit(network, plain, out=tmp_path / "out", mean=128)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "LA", "P", "CMYK", "I;16"])
def test_a_data_sets_image_gives_the_pixels_that_the_service_would_see(read, mode):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 20, 4), np.uint8))
    image = (noise.convert("L") if mode == "I;16" else noise).convert(mode)
    image.getexif()[ExifTags.Base.Orientation] = 6
    rule = DecodeRule(width=12, height=20, channels=3, background="black")
    [sample] = read(train=iter([(image, "a")])).train
    np.testing.assert_array_equal(sample.pixels(rule), to_pixels(image, rule))


def test_image_folders_are_read_from_their_files_and_matched_by_name(read, digits, tmp_path):
    places = ["train/ant/0.png", "train/bee/1.png", "train/cat/2.png", "val/cat/3.png"]
    for place, image in zip(places, digits[0], strict=False):
        (tmp_path / place).parent.mkdir(parents=True)
        Image.fromarray(image).save(tmp_path / place)
    train, validation = ImageFolder(tmp_path / "train"), ImageFolder(tmp_path / "val")
    dataset = read(train.classes, train=Subset(train, [1, 2]), validation=validation)
    found = [(sample.source.name, sample.label) for sample in dataset.samples]
    assert found == [("1.png", "bee"), ("2.png", "cat"), ("3.png", "cat")]


def test_keeping_the_random_state_does_not_start_cuda(monkeypatch):
    def old_driver(_):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    seeds = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_rng_state", old_driver)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    torch.manual_seed(5)
    with _torch_state_kept(7):
        pass
    assert seeds == [5, 7, 5]
