import pytest

from reproduce.settings.params import SHIPPED, Params
from robustcore.errors import UserError
from tests.support import ROOT, make_set_options, run_cli


def resolve_settings(*assignments, task="digits/M:U", profile="paper", path=SHIPPED):
    return Params(path, list(assignments)).resolve(profile, task)


def write_edited_params(tmp_path, old, new):
    assert old in SHIPPED.read_text()
    (tmp_path / "params.yaml").write_text(SHIPPED.read_text().replace(old, new, 1))
    return tmp_path / "params.yaml"


@pytest.mark.parametrize(
    ("task", "backbone", "eps", "epochs", "switch", "margin"),
    [
        ("digits/M:U", "lenet", 0.3, 80, 20, 10),
        ("digits/M:M-m", "lenet", 0.031, 80, 20, 10),
        ("office31/A:W", "resnet50.tv_in1k", 0.031, 250, 100, 25),
        ("visda-ucat/S:R", "resnet101.tv_in1k", 0.031, 300, 200, 25),
        ("office-home/Ar:Cl", "resnet50.tv_in1k", 0.031, 200, 100, 25),
    ],
)
def test_the_paper_profile_is_section_iv_c(task, backbone, eps, epochs, switch, margin):
    ucat = resolve_settings(task=task).ucat
    assert (ucat.network.backbone, ucat.attack.eps, ucat.target.epochs, ucat.margin) == (backbone, eps, epochs, margin)
    assert (ucat.switch_at * epochs, ucat.attack.steps, ucat.optimizer.weight_decay) == (
        pytest.approx(switch),
        10,
        2e-4,
    )


@pytest.mark.parametrize("profile", ["paper", "quick"])
@pytest.mark.parametrize("task", ["digits/M:U", "digits/U:M", "digits/M:M-m", "own-small/source:target"])
def test_ucat_warms_epsilon_up_wherever_it_trains_from_scratch(profile, task):
    ucat = resolve_settings(task=task, profile=profile).ucat
    assert ucat.network.weights == "none"
    assert ucat.eps_warmup > 0


@pytest.mark.parametrize(("text", "value"), [("1e-3", 0.001), ("8/255", 8 / 255), ("0.031", 0.031), ("0", 0)])
def test_numbers_are_read_as_meant(tmp_path, text, value):
    assert resolve_settings(f"ucat.attack.eps={text}").ucat.attack.eps == value
    assert resolve_settings(path=write_edited_params(tmp_path, "eps: 0.3,", f"eps: {text},")).ucat.attack.eps == value


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("ucat.margn=5", "'ucat.margn'. Did you mean 'ucat.margin'"),
        ("kl_weight=5", "Did you mean 'ucat.kl_weight'"),
        ("ucat.attack.eps=8", "8/255"),
        ("ucat.attack.eps=0,031", "not a number"),
        ("ucat.margin=.nan", "ucat.margin"),
        ("ucat.margin=yes", "not a boolean"),
        ("ucat.target.epochs=0", "ucat.target.epochs"),
        ("ucat.margin", "key=value"),
    ],
)
def test_a_bad_override_is_named(assignment, message):
    with pytest.raises(UserError, match=message):
        resolve_settings(assignment)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("robust_weights: none", "robust_wieghts: none", "Did you mean 'sourcefree.robust_weights'"),
        ("digits/M:M-m", "digits/M:Mm", "Did you mean 'M:M-m'"),
        ("  quick:", "  qiuck:", "Did you mean 'quick'"),
        ("kl_weight: 1", "kl_weight: 1\n        kl_weight: 2", "given twice"),
        ("        margin: 25", "\tmargin: 25", "not valid YAML"),
    ],
)
def test_an_error_anywhere_in_the_file_is_named(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        resolve_settings(path=write_edited_params(tmp_path, old, new))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same(tmp_path, encoding):
    (tmp_path / "params.yaml").write_text(SHIPPED.read_text(), encoding=encoding, newline="\r\n")
    assert resolve_settings(path=tmp_path / "params.yaml") == resolve_settings()


@pytest.mark.parametrize(("reduction", "noted"), [("balanced", True), ("mean", False)])
def test_the_pair_loss_is_a_deviation_only_in_the_released_codes_form(tmp_path, reduction, noted):
    arguments = ["table", 1, "--tasks", "M:U", "--workdir", tmp_path, "--dry-run", "--json"]
    notes = run_cli(*arguments, "--set", f"ucat.pair_reduction={reduction}").json["deviations"]
    assert ("ucat.pair_reduction is balanced (paper profile: mean)" in notes) == noted


@pytest.mark.parametrize("profile", ["paper", "quick", "demo"])
@pytest.mark.parametrize("task", ["digits/M:U", "office31/A:W", "embedded/Hand:Blend"])
def test_every_profile_uses_equation_2_as_printed(profile, task):
    ucat = resolve_settings(task=task, profile=profile).ucat
    assert (ucat.pair_reduction, ucat.contrast_weight, ucat.sal_weight) == ("mean", 0.01, 0.01)


def test_deviations_are_whatever_differs_from_the_paper_profile():
    assert Params(SHIPPED).compare_with_shipped("paper", "digits/M:U", "paper") == {}
    assert Params(SHIPPED, ["ucat.margin=3"]).compare_with_shipped("paper", "digits/M:U", "paper") == {
        "ucat.margin": (3, 10)
    }
    quick = Params(SHIPPED).compare_with_shipped("quick", "office31/A:W", "paper")
    assert quick["sourcefree.robust_weights"][0] == "imagenet"


@pytest.mark.parametrize(
    ("text", "minutes"), [("90", 90), ("12:00:00", 720), ("0:30:01", 31), ("2-12", 3600), ("1-0:30", 1470)]
)
def test_a_slurm_time_is_read_as_slurm_reads_it(tmp_path, text, minutes):
    assert resolve_settings(f"slurm.time={text}").slurm.time == minutes
    assert resolve_settings(path=write_edited_params(tmp_path, "time: 240", f"time: {text}")).slurm.time == minutes


def test_an_ambiguous_time_is_refused_and_an_account_stays_as_written():
    with pytest.raises(UserError, match="H:MM:SS"):
        resolve_settings("slurm.time=12:00")
    assert resolve_settings("slurm.account=0123").slurm.account == "0123"
    assert resolve_settings("slurm.account=4711").slurm.account == "4711"


def test_a_setting_that_a_file_names_nowhere_has_its_shipped_values(tmp_path):
    (tmp_path / "params.yaml").write_text("profiles: {paper: {all: {ucat: {margin: 7}}}, quick: {}, demo: {}}")
    for profile in ("paper", "quick"):
        assert resolve_settings(path=tmp_path / "params.yaml", profile=profile) == resolve_settings(
            "ucat.margin=7", profile=profile
        )


def test_the_step_size_scales_with_epsilon_from_any_layer(tmp_path):
    (partial := tmp_path / "partial.yaml").write_text("profiles: {paper: {digits/M:U: {ucat.attack.eps: 0.15}}}")
    for settings in (
        resolve_settings("ucat.attack.eps=0.15"),
        resolve_settings(path=partial),
        resolve_settings(path=write_edited_params(tmp_path, "eps: 0.3,", "eps: 0.15,")),
    ):
        assert (settings.ucat.attack.eps, settings.ucat.attack.step_size) == pytest.approx((0.15, 0.035))
    assert resolve_settings("ucat.attack={eps: 0.15, step_size: 0.01}").ucat.attack.step_size == 0.01
    assert resolve_settings().ucat.attack.step_size == 0.07


def test_overrides_without_effect_are_named(tmp_path):
    unused = ["ucat.adda.hidden=7", "sourcefree.attack.eps=0.2", "tuned.neighbours=3"]
    options = make_set_options(*unused, "ucat.margin=3", "sourcefree.pairs.weight=1", "evaluation.steps=3")
    result = run_cli("table", 1, "--rows", "ucat-srdc,both", *options, "--dry-run", "--workdir", tmp_path)
    assert "--set ucat.adda.hidden, sourcefree.attack.eps, tuned.neighbours has no effect" in result.err


@pytest.mark.parametrize("profile", ["paper", "quick", "demo"])
@pytest.mark.parametrize("dataset", ["own-small", "own-photos"])
def test_no_default_flips_a_users_images(profile, dataset):
    settings = resolve_settings(task=f"{dataset}/source:target", profile=profile)
    assert "flip" not in settings.model_dump_json()


@pytest.mark.parametrize("profile", ["paper", "quick", "demo"])
@pytest.mark.parametrize("task", ["own-small/source:target", "own-photos/source:target"])
def test_a_copy_of_the_params_of_0_3_1_gives_a_users_images_the_shipped_settings_and_its_edits(tmp_path, profile, task):
    text = (ROOT / "reproduce/settings/params-0.3.1.yaml").read_text()
    (path := tmp_path / "params.yaml").write_text(text)
    assert resolve_settings(path=path, profile=profile, task=task) == resolve_settings(profile=profile, task=task)
    path.write_text(text.replace("bins: 100", "bins: 7").replace("eps: 0.3,", "eps: 0.2,"))
    expected = resolve_settings("ucat.pseudo_labels.bins=7", profile=profile, task=task)
    assert resolve_settings(path=path, profile=profile, task=task) == expected
    assert resolve_settings(path=path).ucat.pair_reduction == "balanced"  # The tables keep all values of the file.


def test_an_edited_copy_of_the_shipped_params_is_not_upgraded(tmp_path):
    path = write_edited_params(tmp_path, "pair_reduction: mean", "pair_reduction: balanced")
    assert resolve_settings(path=path, task="own-small/source:target").ucat.pair_reduction == "balanced"


def test_an_optional_block_takes_null_or_values_for_its_fields():
    shipped = resolve_settings(task="office31/A:W").tuned.clip
    assert resolve_settings("tuned.clip=null", task="office31/A:W").tuned.clip is None
    assert resolve_settings("tuned.clip.weights=x", task="office31/A:W").tuned.clip == shipped.copy_with(weights="x")
    assert resolve_settings("tuned.clip={model: a, weights: b}").tuned.clip.model == "a"
    changes = Params(SHIPPED, ["tuned.clip=null"]).compare_with_shipped("paper", "office31/A:W", "paper")
    assert changes == {"tuned.clip": (None, shipped)}
