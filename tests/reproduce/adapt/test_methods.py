"""The methods and source models that `reproduce adapt` accepts."""

import pytest
import timm
import torch
import torchvision

from robustcore import load_model
from tests.reproduce.adapt.support import CLASS_NAMES, run_adapt
from tests.support import TINY, make_set_options

PAPER_METHODS = [
    "both",
    "standard-source",
    "robust-source",
    "no-pseudo-labels",
    "shot-robust",
    "adda-robust",
    "ucat-srdc",
    "ucat-adda",
    "lfat-srdc",
    "lfat-adda",
    "satft-0.8-srdc",
    "satft-0.8-adda",
    "satft-quapl-srdc",
    "satft-quapl-adda",
    "satft-quapl-srdc-src",
    "satft-quapl-adda-src",
]


def test_our_source_model_replaces_the_source_images(baseline, tmp_path):
    root, report = baseline
    given = ["--source-model", report["models"]["unadapted"]]
    assert run_adapt(root, tmp_path, *given, "--json").json["predicted"] == report["predicted"]
    assert "reads the source images" in run_adapt(root, tmp_path / "ucat", *given, "--method", "ucat-srdc").error_output


@pytest.mark.parametrize("method", PAPER_METHODS)
def test_every_method_of_both_papers_is_available(baseline, tmp_path, method):
    root, _ = baseline
    arguments = [
        "--source",
        root / "source",
        "--method",
        method,
        *TINY,
        *make_set_options("ucat.source.epochs=4"),
        "--json",
    ]
    report = run_adapt(root, tmp_path, *arguments).json
    model = load_model(report["models"]["student"])
    assert (model.classes, model.threat.eps) == (CLASS_NAMES, pytest.approx(8 / 255))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("resnet18", lambda: timm.create_model("resnet18", num_classes=3)),
        ("shufflenet_v2_x0_5", lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=3)),
    ],
)
def test_a_plain_state_dict_keeps_its_logits(baseline, tmp_path, name, make):
    root, plain = baseline[0], make().eval()
    torch.save(plain.state_dict(), tmp_path / "plain.pth")
    (tmp_path / "classes.txt").write_text("\r\n".join(CLASS_NAMES), encoding="utf-8-sig")
    short = make_set_options(*(f"tuned.{stage}={{epochs: 1, steps_per_epoch: 2}}" for stage in ("teacher", "student")))
    arguments = ["--source-model", tmp_path / "plain.pth", "--size", 32, "--eps", 0, *short]
    assert "--architecture" in run_adapt(root, tmp_path, *arguments).error_output
    arguments += ["--architecture", name, "--classes"]
    assert "3 outputs" in run_adapt(root, tmp_path, *arguments, "a,b").error_output

    report = run_adapt(root, tmp_path, *arguments, tmp_path / "classes.txt", "--json").json

    images, unadapted = torch.rand(2, 3, 32, 32), load_model(report["models"]["unadapted"])
    normalised = torchvision.transforms.functional.normalize(images, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(unadapted(images), plain(normalised), rtol=1e-3, atol=1e-4)
    assert load_model(report["models"]["student"]).classes == CLASS_NAMES
