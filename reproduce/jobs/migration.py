"""Finding the jobs of store format 1 (version 0.3.1), whose identities contain an import path instead of a stage id."""

import hashlib

from reproduce.jobs.scripts import Script
from robustcore.jobs import Stage

_FORMAT_1_FUNCTIONS = {
    "core/evaluation": "robustcore.evaluation:evaluate",
    "core/imported-model": "robustcore.model_file:given",
    "core/predictions": "robustcore.diagnosis:predictions",
    "core/stability": "robustcore.diagnosis:stability",
    "core/supervised": "robustcore.supervised:Supervised",
    "figures/projection": "reproduce.figures.projection:project",
    "sourcefree/adaptation": "sourcefree.adaptation:Adaptation",
    "sourcefree/adda": "sourcefree.adda:AddaAdaptation",
    "tuned/self-training": "sourcefree.tuned.self_training:SelfTraining",
    "tuned/source": "sourcefree.tuned.self_training:SourceTraining",
    "tuned/source-prototypes": "sourcefree.tuned.prototypes:source_model",
    "tuned/student": "sourcefree.tuned.student:Student",
    "tuned/target-prototypes": "sourcefree.tuned.prototypes:teacher",
    "ucat/pseudo-label-analysis": "ucat.analysis:pseudo_labels",
    "ucat/satft": "ucat.satft:Finetuning",
    "ucat/source": "ucat.source:SourceTraining",
    "ucat/target": "ucat.target:TargetTraining",
}


def get_format_1_function(stage: Stage, script: Script | None) -> str | None:
    """Return the `function` that format 1 hashed for this stage, or None for a newer stage."""
    if script is None:
        return _FORMAT_1_FUNCTIONS.get(stage.id)
    digest = hashlib.sha256(repr(sorted(script.digests.values())).encode()).hexdigest()
    return f"sha256:{digest}:{stage.entry_point.rpartition(':')[2]}"
