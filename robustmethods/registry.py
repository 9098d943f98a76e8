"""The registry of all rows and protocols. Imports no torch. docs/extending.md describes how to add a row."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from robustcore.jobs import JobSpec
from robustcore.protocol import BenchmarkProtocol, Trial
from robustmethods.certified import rows as certified
from robustmethods.certified.config import CertifiedSettings
from robustmethods.later.rows import load_later_spec
from robustmethods.ranges import ROW_RANGES
from robustmethods.spec import Access, MethodSpec
from robustmethods.tuned import rows as tuned
from robustmethods.tuned.config import TunedSettings
from sourcefree import rows as sourcefree
from sourcefree.config import SourceFreeSettings
from ucat import rows as ucat
from ucat.config import UcatSettings


@dataclass(frozen=True)
class ProtocolSpec:
    build: Callable[[Any, Trial], BenchmarkProtocol]  # The first argument is the protocol's block of params.yaml.
    source_held_out_fraction: float  # In `adapt`: the fraction of a user's source images reserved for calibration.


# Each key is also the name of the protocol's block in params.yaml.
PROTOCOLS = {"ucat": ProtocolSpec(ucat.build_protocol, 0.2), "sourcefree": ProtocolSpec(sourcefree.build_protocol, 0)}


def _make_ucat_spec(
    row_id: str,
    build: Callable[..., JobSpec],
    access: Access = "source-images",
    is_robust: bool = True,
    **arguments: Any,
) -> MethodSpec:
    note = "Source anchors and pseudo-labels are computed once, on centre crops."
    return MethodSpec(row_id, partial(build, **arguments), "ucat", UcatSettings, access, "ucat", is_robust, note)


def _make_sourcefree_spec(
    row_id: str,
    build: Callable[..., JobSpec],
    access: Access = "source-model",
    is_robust: bool = True,
    **arguments: Any,
) -> MethodSpec:
    return MethodSpec(
        row_id, partial(build, **arguments), "sourcefree", SourceFreeSettings, access, "sourcefree", is_robust
    )


# Rows that are also the teachers of other rows.
_SHOT = _make_sourcefree_spec("shot", sourcefree.build_teacher_job, is_robust=False, pairs=False)
_TUNED = MethodSpec(
    "tuned",
    tuned.build_student_job,
    "tuned",
    TunedSettings,
    default_protocol="sourcefree",
    propose_settings=tuned.propose_settings,
)
_DANN = load_later_spec("dann", "dann:Dann")
_MDD = load_later_spec("mdd", "mdd:Mdd")

_SPECS = [
    _make_ucat_spec("ucat-srdc", ucat.build_ucat_job, uda="srdc"),
    _make_ucat_spec("ucat-adda", ucat.build_ucat_job, uda="adda"),
    _make_ucat_spec("lfat-srdc", ucat.build_lfat_job, uda="srdc"),
    _make_ucat_spec("lfat-adda", ucat.build_lfat_job, uda="adda"),
    _make_ucat_spec("satft-0.8-srdc", ucat.build_satft_job, uda="srdc", threshold=0.8),
    _make_ucat_spec("satft-0.8-adda", ucat.build_satft_job, uda="adda", threshold=0.8),
    _make_ucat_spec("satft-quapl-srdc", ucat.build_satft_job, uda="srdc", threshold="quapl"),
    _make_ucat_spec("satft-quapl-adda", ucat.build_satft_job, uda="adda", threshold="quapl"),
    _make_ucat_spec("satft-quapl-srdc-src", ucat.build_satft_job, uda="srdc", threshold="quapl", with_source=True),
    _make_ucat_spec("satft-quapl-adda-src", ucat.build_satft_job, uda="adda", threshold="quapl", with_source=True),
    MethodSpec("ucat-released", ucat.build_released_job, "ucat", UcatSettings, "source-images"),
    _make_ucat_spec("standard-srdc", ucat.build_standard_uda_job, is_robust=False, uda="srdc"),
    _make_ucat_spec("standard-adda", ucat.build_standard_uda_job, is_robust=False, uda="adda"),
    _make_ucat_spec("supervised", ucat.build_supervised_job, "target-labels"),
    _make_ucat_spec("source", ucat.build_source_job, "source-model", is_robust=False),
    _make_sourcefree_spec("both", sourcefree.build_student_job, robust_start=True),
    _make_sourcefree_spec("standard-source", sourcefree.build_student_job, robust_start=False),
    _make_sourcefree_spec("robust-source", sourcefree.build_teacherless_job, labels="own"),
    _make_sourcefree_spec("no-pseudo-labels", sourcefree.build_teacherless_job, labels="none"),
    _make_sourcefree_spec("shot-robust", sourcefree.build_robust_shot_job),
    _make_sourcefree_spec("adda-robust", sourcefree.build_robust_adda_job, "source-images"),
    _make_sourcefree_spec("oracle-50", sourcefree.build_oracle_job, "target-labels", accuracy=0.5),
    _make_sourcefree_spec("oracle-70", sourcefree.build_oracle_job, "target-labels", accuracy=0.7),
    _make_sourcefree_spec("oracle-90", sourcefree.build_oracle_job, "target-labels", accuracy=0.9),
    _make_sourcefree_spec("source-only", sourcefree.build_source_job, is_robust=False, robust=False),
    _SHOT,
    _make_sourcefree_spec("teacher", sourcefree.build_teacher_job, is_robust=False),
    _TUNED,
    MethodSpec(
        "certified",
        certified.build_student_job,
        "certified",
        CertifiedSettings,
        default_protocol="sourcefree",
        teacher=_TUNED,
    ),
    _DANN,
    _MDD,
    load_later_spec("at-source", "adversarial_training:AdversarialTraining", _DANN, domains="source"),
    load_later_spec("trades-source", "trades:Trades", _DANN, domains="source"),
    load_later_spec("at-pseudo", "adversarial_training:AdversarialTraining", _DANN, domains="target"),
    load_later_spec("trades-pseudo", "trades:Trades", _DANN, domains="target"),
    load_later_spec("at-uda", "at_uda:AtUda", _DANN),
    load_later_spec("dart", "dart:Dart", _DANN),
    load_later_spec("srouda", "srouda:Srouda", load_later_spec("masked-mdd", "srouda:MaskedMdd", settings_of=_MDD)),
    load_later_spec("tarot", "tarot:Tarot", _MDD, is_new_student=True),
    load_later_spec("rat", "rat:Rat", _SHOT, domains="target", is_new_student=True),
]

# The display name and the description of each row.
_LABELS = {
    "ucat-srdc": ("UCAT (SRDC)", "A robust source model, adapted with SRDC, the KL term and source anchors."),
    "ucat-adda": ("UCAT (ADDA)", "A robust source model, adapted with ADDA, the KL term and source anchors."),
    "lfat-srdc": ("LFAT (SRDC)", "A standard source model, adapted with SRDC and the label-free KL term."),
    "lfat-adda": ("LFAT (ADDA)", "A standard source model, adapted with ADDA and the label-free KL term."),
    "satft-0.8-srdc": ("SATFT-0.8 (SRDC)", "SRDC, then PGD training on the pseudo-labels with confidence above 0.8."),
    "satft-0.8-adda": ("SATFT-0.8 (ADDA)", "ADDA, then PGD training on the pseudo-labels with confidence above 0.8."),
    "satft-quapl-srdc": ("SATFT-QUAPL (SRDC)", "SRDC, then PGD training on the pseudo-labels that QUAPL selects."),
    "satft-quapl-adda": ("SATFT-QUAPL (ADDA)", "ADDA, then PGD training on the pseudo-labels that QUAPL selects."),
    "satft-quapl-srdc-src": ("SATFT-QUAPL (SRDC) + source", "SATFT-QUAPL (SRDC), plus an attacked source batch."),
    "satft-quapl-adda-src": ("SATFT-QUAPL (ADDA) + source", "SATFT-QUAPL (ADDA), plus an attacked source batch."),
    "ucat-released": (
        "UCAT (released code)",
        "UCAT as its authors' code trains it, on a standard SRDC model's labels.",
    ),
    "standard-srdc": ("SRDC", "A standard source model, adapted with SRDC and no attack."),
    "standard-adda": ("ADDA", "A standard source model, adapted with ADDA and no attack."),
    "supervised": ("Supervised AT", "PGD training on the target's true labels."),
    "source": ("Robust source model", "UCAT's adversarially trained source model, without adaptation."),
    "both": (
        "Source-free (both)",
        "The robust source model, trained under attack on the adapted standard model's labels.",
    ),
    "standard-source": ("Standard source", "Like the row both, but the student starts from the standard source model."),
    "robust-source": ("Robust source", "The robust source model, trained under attack on its own pseudo-labels."),
    "no-pseudo-labels": ("No pseudo-labels", "The robust source model, adapted under attack without pseudo-labels."),
    "shot-robust": ("SHOT robust", "The robust source model, trained under attack on the labels of SHOT."),
    "adda-robust": ("ADDA robust", "The robust source model, trained under attack on the labels of ADDA."),
    "oracle-50": ("Oracle labels (50%)", "Like the row both, on true target labels of which 50% are kept correct."),
    "oracle-70": ("Oracle labels (70%)", "Like the row both, on true target labels of which 70% are kept correct."),
    "oracle-90": ("Oracle labels (90%)", "Like the row both, on true target labels of which 90% are kept correct."),
    "source-only": ("Source only", "The standard source model, without adaptation."),
    "shot": ("SHOT", "Standard source-free adaptation with entropy, diversity and centroid pseudo-labels."),
    "teacher": ("SHOT + contrastive", "SHOT with the pair loss: the teacher of the row both."),
    "tuned": ("Tuned", "This project's recipe: a self-trained teacher, then a student trained under attack."),
    "certified": ("Certified (IBP)", "A small network, trained with interval bounds on the tuned teacher's labels."),
    "dann": ("DANN", "Standard adaptation against a domain discriminator, through a gradient reversal."),
    "mdd": ("MDD", "Standard adaptation that minimises the margin disparity between two heads."),
    "at-source": ("AT (source)", "DANN's model, trained under PGD on the labelled source."),
    "trades-source": ("TRADES (source)", "DANN's model, trained with TRADES on the labelled source."),
    "at-pseudo": ("AT (pseudo-labels)", "DANN's model, trained under PGD on its own labels of the target."),
    "trades-pseudo": ("TRADES (pseudo-labels)", "DANN's model, trained with TRADES on its own labels of the target."),
    "at-uda": ("AT+UDA", "PGD training on the source, whose features are aligned with the clean target's."),
    "dart": ("DART", "Adversarial training on DANN's labels, which also aligns the attacked target with the source."),
    "srouda": ("SRoUDA", "Adversarial self-training, whose MDD teacher learns from the student's source loss."),
    "tarot": ("TAROT", "A new student, trained under PGD on an MDD teacher's labels and with MDD's own loss."),
    "rat": ("RAT", "A new student, distilled from SHOT on attacked target images."),
}
METHODS = {
    spec.id: replace(
        spec, display_name=_LABELS[spec.id][0], description=_LABELS[spec.id][1], row_ranges=ROW_RANGES.get(spec.id, {})
    )
    for spec in _SPECS
}
