"""The search ranges of the rows that share a block of settings, and of `tuned`. All of them are our choice."""

from robustmethods.spec import SearchRange

_SGD_RATE = SearchRange(1e-3, 0.3, log=True)
_SUPERVISED = {"supervised_learning_rate": _SGD_RATE}
_STANDARD_UDA = {"optimizer.learning_rate": _SGD_RATE}
_LFAT = _STANDARD_UDA | {"kl_weight": SearchRange(0.3, 10, log=True)}
_RELEASED = _LFAT | {"switch_at": SearchRange(0.1, 0.9)}
_UCAT = _RELEASED | {"sal_weight": SearchRange(1e-3, 0.1, log=True)}

_SOURCE_ONLY = {"optimizer.learning_rate": SearchRange(1e-4, 1e-2, log=True)}
_LABEL_FREE = _SOURCE_ONLY | {"weights.entropy": SearchRange(0.1, 3, log=True)}
_SHOT = _LABEL_FREE | {"weights.pseudo_label": SearchRange(0.1, 3, log=True)}
_PAIRS = _SHOT | {"pairs.weight": SearchRange(0.02, 2, log=True)}

_TUNED = {
    "student.learning_rate": SearchRange(1e-4, 1e-2, log=True),
    "student.weight_decay": SearchRange(0.01, 1, log=True),
    "label_smoothing": SearchRange(0, 0.3),
    "search.eps_scale": SearchRange(1, 1.3),
}

# By row id, and then by the key within the row's block.
ROW_RANGES = {
    row: ranges
    for ranges, rows in [
        (_UCAT, "ucat-srdc ucat-adda"),
        (_RELEASED, "ucat-released"),
        (_LFAT, "lfat-srdc lfat-adda"),
        (_STANDARD_UDA, "standard-srdc standard-adda"),
        (_SUPERVISED, "supervised source satft-0.8-srdc satft-0.8-adda satft-quapl-srdc satft-quapl-adda"),
        (_SUPERVISED, "satft-quapl-srdc-src satft-quapl-adda-src"),
        (_PAIRS, "both standard-source robust-source teacher oracle-50 oracle-70 oracle-90"),
        (_SHOT, "shot shot-robust adda-robust"),
        (_LABEL_FREE, "no-pseudo-labels"),
        (_SOURCE_ONLY, "source-only"),
        (_TUNED, "tuned"),
    ]
    for row in rows.split()
}
