# Every table of both papers. A row's method is its id unless `method` names another; the methods are
# in robustmethods/registry.py. `set` fixes settings for the row. `oracle` marks cells that read the target's
# labels although their method does not. `extra` rows are not the paper's, and run only when --rows names
# them. --rows also takes any other registered method; `prune --unused` keeps those that are listed here.
# A benchmark under `tasks` stands for all its pairs of domains.
ucat:
  1:
    title: Clean and robust accuracy on digits
    tasks: [digits/M:U, digits/U:M, digits/M:M-m]
    metrics: [clean, robust]
    rows:
      satft-0.8-adda: {}
      satft-0.8-srdc: {}
      satft-quapl-adda: {}
      satft-quapl-srdc: {}
      lfat-adda: {}
      lfat-srdc: {}
      ucat-adda: {}
      ucat-srdc: {}
      supervised: {}
      ucat-released: {extra: true}
      # With the released code's evaluation.
      ucat-released-bim-10: {method: ucat-released, attack: bim-10, extra: true, display_name: UCAT (released code) under BIM-10}
      standard-srdc: {extra: true}
      standard-adda: {extra: true}
      tuned: {extra: true}
  2:
    title: Clean and robust accuracy on Office-31
    tasks: [office31/A:W, office31/W:D, office31/D:A, office31/A:D, office31/D:W, office31/W:A]
    metrics: [clean, robust]
    rows:
      satft-0.8-adda: {}
      satft-0.8-srdc: {}
      satft-quapl-adda: {}
      satft-quapl-srdc: {}
      satft-quapl-adda-src: {}
      satft-quapl-srdc-src: {}
      lfat-adda: {}
      lfat-srdc: {}
      ucat-adda: {}
      ucat-srdc: {}
      supervised: {}
      tuned: {extra: true}
  3:
    title: Clean and robust accuracy on VisDA-2017
    tasks: [visda-ucat/S:R]
    metrics: [clean, robust]
    rows: &ucat
      satft-0.8-adda: {}
      satft-0.8-srdc: {}
      satft-quapl-adda: {}
      satft-quapl-srdc: {}
      lfat-adda: {}
      lfat-srdc: {}
      ucat-adda: {}
      ucat-srdc: {}
      supervised: {}
      tuned: {extra: true}
  4:
    title: Clean and robust accuracy on Office-Home
    tasks: [office-home]
    metrics: [clean, robust]
    rows: *ucat
  5:
    title: Ablations
    tasks: [digits/M:U, office31/A:W, office31/D:A]
    metrics: [clean, robust]
    rows:
      ucat-adda-no-ctr: {method: ucat-adda, set: {ucat.contrast_weight: 0}, display_name: UCAT (ADDA) without the source pair loss}
      ucat-adda-no-sal: {method: ucat-adda, set: {ucat.sal_weight: 0}, display_name: UCAT (ADDA) without SAL}
      ucat-adda-no-lfat: {method: ucat-adda, set: {ucat.kl_weight: 0}, display_name: UCAT (ADDA) without the KL term}
      ucat-adda-no-uda: {method: ucat-adda, set: {ucat.adda.weight: 0}, display_name: UCAT (ADDA) without the UDA loss}
      ucat-adda-th-0.8: {method: ucat-adda, set: {ucat.pseudo_labels.threshold: 0.8}, display_name: UCAT (ADDA) with threshold 0.8}
      ucat-adda-th-0.9: {method: ucat-adda, set: {ucat.pseudo_labels.threshold: 0.9}, display_name: UCAT (ADDA) with threshold 0.9}
      ucat-adda-no-switch: {method: ucat-adda, set: {ucat.switch_at: 1}, display_name: UCAT (ADDA) without the switch}
      ucat-adda-standard-source: {method: ucat-adda, set: {ucat.robust_source: false}, display_name: UCAT (ADDA) from a standard source model}
      ucat-adda-adversarial-anchors: {method: ucat-adda, set: {ucat.anchors: adversarial}, display_name: UCAT (ADDA) with adversarial anchors}
      ucat-adda: {}
      ucat-srdc-no-ctr: {method: ucat-srdc, set: {ucat.contrast_weight: 0}, display_name: UCAT (SRDC) without the source pair loss}
      ucat-srdc-no-sal: {method: ucat-srdc, set: {ucat.sal_weight: 0}, display_name: UCAT (SRDC) without SAL}
      ucat-srdc-no-lfat: {method: ucat-srdc, set: {ucat.kl_weight: 0}, display_name: UCAT (SRDC) without the KL term}
      # The same run as above. It keeps the source classifier, which the KL term alone would train to a constant.
      ucat-srdc-no-uda: {method: ucat-adda, set: {ucat.adda.weight: 0}, display_name: UCAT (SRDC) without the UDA loss}
      ucat-srdc-th-0.8: {method: ucat-srdc, set: {ucat.pseudo_labels.threshold: 0.8}, display_name: UCAT (SRDC) with threshold 0.8}
      ucat-srdc-th-0.9: {method: ucat-srdc, set: {ucat.pseudo_labels.threshold: 0.9}, display_name: UCAT (SRDC) with threshold 0.9}
      ucat-srdc-no-switch: {method: ucat-srdc, set: {ucat.switch_at: 1}, display_name: UCAT (SRDC) without the switch}
      ucat-srdc-standard-source: {method: ucat-srdc, set: {ucat.robust_source: false}, display_name: UCAT (SRDC) from a standard source model}
      ucat-srdc-adversarial-anchors: {method: ucat-srdc, set: {ucat.anchors: adversarial}, display_name: UCAT (SRDC) with adversarial anchors}
      ucat-srdc: {}
  6:
    title: Share and accuracy of the source model's valid pseudo-labels
    tasks: [digits/M:U]
    columns: pseudo-labels
    average: true
    rows:
      ratio-0.8: {method: source, oracle: true, display_name: Ratio at 0.8}
      ratio-0.9: {method: source, oracle: true, display_name: Ratio at 0.9}
      ratio-quapl: {method: source, oracle: true, display_name: Ratio with QUAPL}
      accuracy-0.8: {method: source, oracle: true, display_name: Accuracy at 0.8}
      accuracy-0.9: {method: source, oracle: true, display_name: Accuracy at 0.9}
      accuracy-quapl: {method: source, oracle: true, display_name: Accuracy with QUAPL}
      threshold-quapl: {method: source, display_name: Threshold with QUAPL}
  7:
    title: Robust accuracy of ucat-srdc under untargeted attacks
    tasks: &attacked [digits/M:U, digits/U:M, office31/A:W, office31/W:A, visda-ucat/S:R]
    rows: &attacks
      bim-40: {method: ucat-srdc, attack: bim-40, display_name: BIM-40}
      pgd-40: {method: ucat-srdc, attack: pgd-40, display_name: PGD-40}
      pgd-100: {method: ucat-srdc, attack: pgd-100, display_name: PGD-100}
      fab-100: {method: ucat-srdc, attack: fab-100, display_name: FAB-100}
      cw-100: {method: ucat-srdc, attack: cw-100, display_name: CW-100}
  8:
    title: Accuracy of ucat-srdc under targeted attacks, over five draws of targets
    tasks: *attacked
    target_draws: 5
    rows: *attacks
  9:
    title: Robust accuracy of ucat-srdc by the attack of its source training
    tasks: [office31/A:W]
    columns: attacks
    attacks: [bim-40, pgd-40, pgd-100, fab-100, cw-100]
    rows:
      bim-10: {method: ucat-srdc, set: {ucat.attack.name: bim}, display_name: BIM-10}
      cw-10: {method: ucat-srdc, set: {ucat.attack.name: cw}, display_name: CW-10}

sourcefree:
  1:
    title: Robust accuracy by the pair loss's weight on Office-31
    tasks: [office31]
    average: true
    rows:
      gamma-0: {method: both, set: {sourcefree.pairs.weight: 0}, extra: true, display_name: Pair weight 0}
      gamma-0.1: {method: both, set: {sourcefree.pairs.weight: 0.1}, display_name: Pair weight 0.1}
      gamma-0.2: {method: both, set: {sourcefree.pairs.weight: 0.2}, display_name: Pair weight 0.2}
      gamma-0.3: {method: both, set: {sourcefree.pairs.weight: 0.3}, display_name: Pair weight 0.3}
  2:
    title: Robust accuracy by the pair loss's weight on PACS
    tasks: [pacs]
    average: true
    rows:
      gamma-0.2: {method: both, set: {sourcefree.pairs.weight: 0.2}, display_name: Pair weight 0.2}
      gamma-0.3: {method: both, set: {sourcefree.pairs.weight: 0.3}, display_name: Pair weight 0.3}
      gamma-0.5: {method: both, set: {sourcefree.pairs.weight: 0.5}, display_name: Pair weight 0.5}
  3:
    title: Robust accuracy by the accuracy of the pseudo-labels on Office-31
    tasks: [office31]
    average: true
    rows:
      oracle-50: {}
      oracle-70: {}
      oracle-90: {}
  4:
    title: Robust accuracy on Office-Home
    tasks: [office-home]
    average: true
    rows: &sourcefree
      adda-robust: {}
      shot-robust: {}
      robust-source: {}
      standard-source: {}
      both: {}
      source-only: {extra: true}
      shot: {extra: true}
      teacher: {extra: true}
      no-pseudo-labels: {extra: true}
      tuned: {extra: true}
  5:
    title: Robust accuracy on Office-31
    tasks: [office31]
    average: true
    rows: *sourcefree
  6:
    title: Robust accuracy on PACS
    tasks: [pacs]
    average: true
    rows: *sourcefree
  7:
    title: Robust accuracy on VisDA-2017
    tasks: [visda/S:R]
    columns: classes
    average: true
    rows: *sourcefree
  8:
    title: Robust accuracy on ten classes of Office-Home
    tasks: [office-home-10]
    average: true
    rows: *sourcefree
  9:
    title: Clean accuracy on Office-Home
    tasks: [office-home]
    metrics: [clean]
    average: true
    rows: *sourcefree
  10:
    title: Clean accuracy on Office-31
    tasks: [office31]
    metrics: [clean]
    average: true
    rows: *sourcefree
  11:
    title: Clean accuracy on PACS
    tasks: [pacs]
    metrics: [clean]
    average: true
    rows: *sourcefree
  12:
    title: Clean accuracy on VisDA-2017
    tasks: [visda/S:R]
    metrics: [clean]
    columns: classes
    average: true
    rows: *sourcefree
