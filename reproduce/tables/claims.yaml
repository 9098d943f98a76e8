# The papers' claims, which `reproduce report` tests on every finished table in `tables`, task by task.
# Each pair is [row, baseline], and the claim is that row minus baseline exceeds -margin points in each of `metrics`
# (robust by default). The baseline `published` is the row's value in the paper.
- id: ucat-accuracy
  text: UCAT is within 2 points of its published accuracy, or above it
  paper: ucat
  tables: [1, 2, 3, 4]
  metrics: [clean, robust]
  margin: 2
  pairs: [[ucat-srdc, published], [ucat-adda, published]]
- id: ucat-beats-satft
  text: UCAT is more robust than SATFT
  paper: ucat
  tables: [1, 2, 3, 4]
  pairs: [[ucat-srdc, satft-quapl-srdc], [ucat-adda, satft-quapl-adda]]
- id: ucat-beats-lfat
  text: UCAT is more robust than LFAT
  paper: ucat
  tables: [1, 2, 3, 4]
  pairs: [[ucat-srdc, lfat-srdc], [ucat-adda, lfat-adda]]
- id: srdc-beats-adda
  text: UCAT is more robust with SRDC than with ADDA
  paper: ucat
  tables: [1, 2, 3, 4]
  pairs: [[ucat-srdc, ucat-adda]]
- id: quapl-helps-satft
  text: QUAPL beats a fixed threshold in SATFT
  paper: ucat
  tables: [1, 2, 3, 4]
  pairs: [[satft-quapl-srdc, satft-0.8-srdc], [satft-quapl-adda, satft-0.8-adda]]
- id: quapl-helps-ucat
  text: QUAPL beats fixed thresholds in UCAT
  paper: ucat
  tables: [5]
  pairs: [[ucat-srdc, ucat-srdc-th-0.8], [ucat-srdc, ucat-srdc-th-0.9], [ucat-adda, ucat-adda-th-0.8], [ucat-adda, ucat-adda-th-0.9]]
- id: source-pair-loss-helps
  text: The source pair loss helps
  paper: ucat
  tables: [5]
  pairs: [[ucat-srdc, ucat-srdc-no-ctr], [ucat-adda, ucat-adda-no-ctr]]
- id: sal-helps
  text: SAL helps
  paper: ucat
  tables: [5]
  pairs: [[ucat-srdc, ucat-srdc-no-sal], [ucat-adda, ucat-adda-no-sal]]
- id: kl-term-helps
  text: The KL term helps
  paper: ucat
  tables: [5]
  pairs: [[ucat-srdc, ucat-srdc-no-lfat], [ucat-adda, ucat-adda-no-lfat]]
- id: uda-loss-helps
  text: The UDA loss helps
  paper: ucat
  tables: [5]
  pairs: [[ucat-srdc, ucat-srdc-no-uda], [ucat-adda, ucat-adda-no-uda]]
- id: switch-helps
  text: Switching the label generator helps
  paper: ucat
  tables: [5]
  pairs: [[ucat-srdc, ucat-srdc-no-switch], [ucat-adda, ucat-adda-no-switch]]
- id: robust-source-helps-ucat
  text: A robust source model helps UCAT
  paper: ucat
  tables: [5]
  pairs: [[ucat-srdc, ucat-srdc-standard-source], [ucat-adda, ucat-adda-standard-source]]
- id: clean-anchors-help
  text: Clean anchors beat adversarial ones
  paper: ucat
  tables: [5]
  pairs: [[ucat-srdc, ucat-srdc-adversarial-anchors], [ucat-adda, ucat-adda-adversarial-anchors]]
- id: stronger-attacks
  text: Stronger attacks take less than 2 points more than PGD-40
  paper: ucat
  tables: [7]
  margin: 2
  pairs: [[bim-40, pgd-40], [pgd-100, pgd-40], [fab-100, pgd-40], [cw-100, pgd-40]]
- id: sourcefree-accuracy
  text: The source-free method is within 2 points of its published accuracy, or above it
  paper: sourcefree
  tables: [4, 5, 6, 8, 9, 10, 11]
  metrics: [clean, robust]
  margin: 2
  pairs: [[both, published]]
- id: standard-pseudo-labels-help
  text: Pseudo-labels from a standard model help the source-free method
  paper: sourcefree
  tables: [4, 5, 6, 8]
  pairs: [[both, robust-source], [both, no-pseudo-labels]]
- id: robust-source-helps-sourcefree
  text: A robust source model helps the source-free method
  paper: sourcefree
  tables: [4, 5, 6, 8]
  pairs: [[both, standard-source]]
- id: sourcefree-beats-baselines
  text: The source-free method is more robust than robust SHOT and ADDA
  paper: sourcefree
  tables: [4, 5, 6, 8]
  pairs: [[both, shot-robust], [both, adda-robust]]
- id: pair-loss-helps
  text: The pair loss helps the source-free method
  paper: sourcefree
  tables: [1]
  pairs: [[gamma-0.2, gamma-0]]
