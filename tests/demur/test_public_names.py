"""What is pinned here has been promised for ever: add to it, and change nothing."""

import inspect
import subprocess
import sys

import pytest

import demur
from demur.model import AppKeywords, FitKeywords, RateKeywords
from demur.promises.rates import Rates
from demur.service.settings import Settings
from demur.training.options import FitOptions
from tests.conftest import ROOT

OF_THE_BACKBONE = "backbone weights epochs no_flip max_latency"
ERRORS = """DemurError BackboneError BundleError DataError DeviceError ExportError InferenceError
InputError PromiseError SettingError"""
RATES = "ood_rate max_error max_defer max_miss max_escape accept_only coverage class_coverage"
APP = """device api_key max_sources capture audit_rate max_capture_bytes max_body_bytes max_pixels
max_images max_json_depth max_held_bytes max_decode_bytes max_wait deadline upload_timeout
review_key review_database cors_origins batch_size threads"""
SERVER = "keep_alive root_path trusted_proxies"
FIT = """classes mean std size crop whole_frame interpolation new_last_layer features heads recipe
precision corrupted_images image_root label_column group_column group_pattern seed cache
no_corrupted_copies thumbnails scores channel_order bit_depth dry_run exclude encoding path_column
split_column device unseen review_database good region"""
ANSWER = """label index confidence probabilities prediction_set uncertainty ood ood_score
ood_p_value defer reasons model members capture_id explanation"""


def python(code, folder=ROOT):
    command = [sys.executable, "-c", f"import sys; sys.path.insert(1, {str(ROOT)!r})\n{code}"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_names():
    assert set(demur.__all__) == set(f"{ERRORS} Answer ImageLike Model create_app fit load".split())
    assert all(issubclass(getattr(demur, name), demur.DemurError) for name in ERRORS.split())
    assert all(getattr(demur, name).__doc__ for name in set(demur.__all__) - {"ImageLike"})
    public = {name for name in vars(demur.Model) if not name.startswith("_")}
    assert public == {"id", "classes", "device", "caveats", "predict", "predict_many"}
    assert set(demur.Answer.model_fields) == set(ANSWER.split())
    parts = demur.Answer.model_json_schema()["$defs"].values()
    assert sorted(" ".join(part["properties"]) for part in parts) == [
        "label index probability",
        "label probability neighbours",
        "label similarity name thumbnail",
        "name score fired meaning",
        "name weight probabilities",
        "summary ood_components neighbours candidates heat_map regions",
        "total mean_entropy mean_kl variance",
        "values image",
        "x y width height score",
    ]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (demur.load, "(model, *, device='auto', **rates)"),
        (demur.Model.predict, "(self, image, *, top_k=None, members=False, explain=False)"),
        (demur.Model.predict_many, "(self, images, *, top_k=None, members=False)"),
        (demur.create_app, "(model=None, **settings)"),
        (demur.fit, "(network, data, *, out, validation=None, test=None, **options)"),
    ],
)
def test_the_signatures(function, expected):
    parameters = inspect.signature(function).parameters.values()
    assert str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters])) == expected


@pytest.mark.parametrize(
    ("keywords", "pinned", "flags", "left_out"),
    [
        (RateKeywords, RATES, Rates, ""),
        (
            AppKeywords,
            f"{RATES} {APP} models record evict_unlabelled",
            Settings,
            f"model host port workers log_level {SERVER}",
        ),
        (FitKeywords, f"{RATES} {FIT}", FitOptions, f"data out {OF_THE_BACKBONE}"),
    ],
)
def test_every_flag_that_applies_is_a_keyword(keywords, pinned, flags, left_out):
    assert set(keywords.__annotations__) == set(pinned.split())
    assert set(flags.model_fields) - set(left_out.split()) == set(pinned.split())


def test_the_import_is_light_and_only_a_fit_needs_torch():
    result = python("""
sys.modules["torch"] = None
import demur
assert not {"numpy", "pydantic", "demur.service", "demur.training"} & set(sys.modules)
assert demur.load("mnist", device="cpu").predict("examples/seven.png").label == "7"
assert "fastapi" not in sys.modules
demur.fit(None, [], out="unused")
""")
    assert result.stderr.endswith(
        "torch is not installed. It comes with: pip install 'demur[train]'\n"
    )


@pytest.mark.parametrize("command", ["training.fit", "training.evaluate"])
def test_a_command_without_its_extra_says_so_in_one_line(command):
    bare = [sys.executable, "-S", "-m", command, "--seed", "1"]  # With no installed packages.
    error = subprocess.run(bare, cwd=ROOT, capture_output=True, text=True).stderr
    assert error.count("\n") == 1
    assert "pip install 'demur[train]'" in error
