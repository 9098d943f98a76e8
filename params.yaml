# All settings. docs/settings.md explains each key; `--set ucat.margin=5` overrides one for a command.

# What `dvc repro` builds. docs/dvc.md has the block for real data and the papers' protocol.
pipeline:
  options: --jobs 2  # added to each table's command: more jobs, --device, --slurm, or --yes to consent to long runs
  data:
    embedded: {profile: demo}
  tables:
    ucat-1: {paper: ucat, table: 1, profile: demo, data: embedded}
    ucat-2: {paper: ucat, table: 2, profile: demo, data: embedded}
    ucat-3: {paper: ucat, table: 3, profile: demo, data: embedded}
    ucat-4: {paper: ucat, table: 4, profile: demo, data: embedded}
    ucat-5: {paper: ucat, table: 5, profile: demo, data: embedded}
    ucat-6: {paper: ucat, table: 6, profile: demo, data: embedded}
    ucat-7: {paper: ucat, table: 7, profile: demo, data: embedded}
    ucat-8: {paper: ucat, table: 8, profile: demo, data: embedded}
    ucat-9: {paper: ucat, table: 9, profile: demo, data: embedded}
    sourcefree-1: {paper: sourcefree, table: 1, profile: demo, data: embedded}
    sourcefree-2: {paper: sourcefree, table: 2, profile: demo, data: embedded}
    sourcefree-3: {paper: sourcefree, table: 3, profile: demo, data: embedded}
    sourcefree-4: {paper: sourcefree, table: 4, profile: demo, data: embedded}
    sourcefree-5: {paper: sourcefree, table: 5, profile: demo, data: embedded}
    sourcefree-6: {paper: sourcefree, table: 6, profile: demo, data: embedded}
    sourcefree-7: {paper: sourcefree, table: 7, profile: demo, data: embedded}
    sourcefree-8: {paper: sourcefree, table: 8, profile: demo, data: embedded}
    sourcefree-9: {paper: sourcefree, table: 9, profile: demo, data: embedded}
    sourcefree-10: {paper: sourcefree, table: 10, profile: demo, data: embedded}
    sourcefree-11: {paper: sourcefree, table: 11, profile: demo, data: embedded}
    sourcefree-12: {paper: sourcefree, table: 12, profile: demo, data: embedded}
  comparisons:
    compare-embedded: {benchmark: embedded, rows: "ucat-srdc,both,tuned", profile: demo, data: work/data/embedded}

# A profile is a set of blocks, applied from the most general to the most specific: `all`, then
# `photos`, then the benchmark, then the task. `quick` and `demo` are applied on top of `paper`.
# `step_size: 0.07 at 0.3` is 0.07 at epsilon 0.3, and scales with `eps`.
profiles:
  paper:
    all:
      seeds: [0, 1, 2]
      evaluate_on: test
      mnist_m: auto
      usps_resize: nearest  # The filter with which the oracle matches the paper's: see docs/what-reproduces.md.
      compute: {precision: auto, checkpoint_activations: false, deterministic: true}
      evaluation:
        {steps: 20, audit_attack: apgd, audit_images: 1000, attack_images: null, curve_images: 200, figure_images: 1000}
      slurm: {partition: null, account: null, time: 240, gpus: 1, cpus: 4, memory_gb: 32, options: []}
      ucat:
        network: {backbone: resnet50.tv_in1k, weights: imagenet, size: 224}
        attack: {name: pgd, norm: linf, eps: 0.031, step_size: 0.007 at 0.031, steps: 10}
        optimizer:
          {name: sgd, learning_rate: 0.01, pretrained_scale: 0.1, decay_power: 0.75, momentum: 0.9, weight_decay: 2.0e-4}
        supervised_learning_rate: 0.01
        source: {epochs: 250, steps_per_epoch: null, batch_size: 93}
        target: {epochs: 250, steps_per_epoch: null, batch_size: 93}
        source_augmentation: crop-flip
        target_augmentation: crop-flip
        eps_warmup: 0
        pair_reduction: mean
        margin: 25
        contrast_weight: 0.01
        sal_weight: 0.01
        kl_weight: 1
        pseudo_labels: {threshold: quapl, bins: 100, batch_statistics: false}
        first_generator: source
        switch_at: 100/250
        relabel_every: null
        anchors: clean
        robust_source: true
        srdc: {kmeans_rounds: 5, centres_from: both, kmeans_share: 0, normalize_similarity: false}
        adda: {weight: 0.1, hidden: 500}
      sourcefree:
        network: {backbone: resnet50.tv_in1k, weights: imagenet, size: 224}
        robust_weights: hf:madrylab/robust-imagenet-models/resnet50_linf_eps4.0.ckpt
        attack: {name: pgd, norm: linf, eps: 4/255, step_size: 1/255 at 4/255, steps: 20}
        optimizer:
          {name: adam, learning_rate: 0.001, pretrained_scale: 0.01, decay_power: 0, momentum: 0.9, weight_decay: 0}
        robust_pretrained_scale: 0.01
        source: {epochs: 20, steps_per_epoch: null, batch_size: 64}
        robust_source: {epochs: 20, steps_per_epoch: null, batch_size: 64}
        target: {epochs: 15, steps_per_epoch: null, batch_size: 64}
        robust_target: {epochs: 15, steps_per_epoch: null, batch_size: 64}
        augmentation: crop-flip
        eps_warmup: 0
        label_smoothing: 0.1
        weights: {entropy: 1, diversity: 1, pseudo_label: 0.3}
        pairs: {weight: 0.2, margin: 1, reduction: balanced}
        adda: {weight: 1, hidden: 500}
        uneven_classes: false
      # Ours, not a paper's. This is the recipe for digits; the one for photos follows.
      tuned:
        network: {backbone: convnet, weights: none, size: 28}
        frozen: false
        clip: null
        input_size: null
        fixed_prior: false
        pretrained_scale: 0.3
        source:
          {epochs: 20, steps_per_epoch: 100, batch_size: 128, learning_rate: 0.003, weight_decay: 0.05, augmentation: affine-restyle}
        teacher:
          {epochs: 40, steps_per_epoch: 50, batch_size: 64, learning_rate: 0.001, weight_decay: 0.05, augmentation: affine-restyle}
        student:
          {epochs: 160, steps_per_epoch: 100, batch_size: 128, learning_rate: 0.002, weight_decay: 0.3, augmentation: elastic}
        entropy_weight: 1
        neighbours: 10
        prior_images: 4
        label_smoothing: 0.2
        search:
          {eps_scale: 1.1, warmup: 0.1, step_scale: 0.6, step_spread: 6, momentum: 0.7, jitter: 0.25,
           first_steps: 5, steps: 3, visits: 8, pool: 48}
      certified: {epochs: 250, batch_size: 128}
    photos:
      tuned:
        network: {backbone: vit_small_patch14_dinov2.lvd142m, weights: imagenet, size: 224}
        frozen: true
        clip: {model: ViT-B-32-quickgelu, weights: openai}
        pretrained_scale: 1
        student: {epochs: 100, batch_size: 64, learning_rate: 0.0005, weight_decay: 0.05, augmentation: crop-flip-affine}
        label_smoothing: 0.1
        search: {eps_scale: 1, step_scale: 0.5, step_spread: 1, momentum: 0, jitter: 0, first_steps: 4, visits: 1, pool: 1, warmup: 0.2}
    digits:
      ucat:
        network: {backbone: lenet, weights: none, size: 28}
        attack: {eps: 0.3, step_size: 0.07 at 0.3}
        source: {epochs: 80, batch_size: 128}
        target: {epochs: 80, batch_size: 128}
        source_augmentation: affine
        target_augmentation: affine
        eps_warmup: 0.1  # Without it the source model stays at chance: see docs/methods.md.
        margin: 10
        switch_at: 20/80
    digits/M:U:
      ucat: {target_augmentation: none}
    digits/M:M-m:
      ucat: {attack: {eps: 0.031, step_size: 0.007 at 0.031}, source_augmentation: affine-colour-invert, target_augmentation: none}
    office31/D:A:
      ucat: {srdc: {centres_from: target}}
    office31/W:A:
      ucat: {srdc: {centres_from: target, kmeans_share: 0.5}}
    office-home:
      ucat: {source: {epochs: 200}, target: {epochs: 200}, switch_at: 100/200}
    visda-ucat:
      ucat: {network: {backbone: resnet101.tv_in1k}, source: {epochs: 300}, target: {epochs: 300}, switch_at: 200/300}
    # A user's own images, in `adapt` and `compare DIR`. own-small is applied after digits, and own-photos after photos.
    # Neither flips, because a user's classes may be mirror images of each other.
    own-small:
      ucat: {network: {backbone: convnet}, attack: {eps: 8/255}, source_augmentation: affine-colour}
      sourcefree:
        network: {backbone: convnet, weights: none}
        robust_weights: none
        uneven_classes: true
        augmentation: affine
        attack: {eps: 8/255, step_size: 0.007 at 0.031, steps: 10}
      tuned: {fixed_prior: true}
    own-photos:
      ucat: {attack: {eps: 4/255}, source_augmentation: crop, target_augmentation: crop}
      sourcefree: {attack: {eps: 4/255}, augmentation: crop, uneven_classes: true}
      tuned: {student: {augmentation: crop-affine}}

  quick:
    all:
      seeds: [0]
      usps_resize: bilinear  # The harder form, on which our own methods are reported.
      evaluation: {audit_images: 200, attack_images: 500, curve_images: 100, figure_images: 500}
      certified: {epochs: 60, batch_size: 64}
    digits:
      ucat:
        supervised_learning_rate: 0.1
        optimizer: {learning_rate: 0.05}
        source: {epochs: 10, steps_per_epoch: 100}
        target: {epochs: 6, steps_per_epoch: 100}
        eps_warmup: 0.5
        adda: {weight: 0.02}
      tuned: {source: {epochs: 12}, teacher: {epochs: 24}, student: {epochs: 80}}
    digits/M:M-m:
      ucat: {supervised_learning_rate: 0.05}
    photos:
      evaluation: {audit_images: 40, attack_images: 100, curve_images: 10}
      ucat:
        network: {backbone: resnet18.tv_in1k, size: 64}
        attack: {steps: 3, step_size: 0.0155 at 0.031}
        optimizer: {pretrained_scale: 1}
        supervised_learning_rate: 0.02
        source: {epochs: 6, steps_per_epoch: 80, batch_size: 31}
        target: {epochs: 5, steps_per_epoch: 50, batch_size: 31}
        eps_warmup: 0.5
        kl_weight: 6
      sourcefree:
        network: {backbone: resnet18.tv_in1k, size: 64}
        robust_weights: imagenet
        attack: {steps: 3, step_size: 2/255 at 4/255}
        optimizer: {pretrained_scale: 0.1}
        robust_pretrained_scale: 0.3
        eps_warmup: 0.3
        source: {epochs: 4, steps_per_epoch: 60, batch_size: 32}
        robust_source: {epochs: 5, steps_per_epoch: 60, batch_size: 32}
        target: {epochs: 5, steps_per_epoch: 10, batch_size: 64}
        robust_target: {epochs: 8, steps_per_epoch: 20, batch_size: 32}
      tuned:
        network: {size: 168}
        input_size: 224
        student: {epochs: 8, batch_size: 32, learning_rate: 0.001}
        search: {step_scale: 0.7, first_steps: 2}
    own-small:
      sourcefree:
        eps_warmup: 0.3
        source: {epochs: 10, steps_per_epoch: 100}
        robust_source: {epochs: 10, steps_per_epoch: 100}
        target: {epochs: 10, steps_per_epoch: 50}
        robust_target: {epochs: 10, steps_per_epoch: 100}
      tuned: {student: {epochs: 60}}
    own-photos:
      tuned: {input_size: null}

  demo:
    all:
      seeds: [0]
      evaluation: {audit_images: 20, attack_images: 40, curve_images: 20, figure_images: 200}
      ucat:
        network: {backbone: lenet, weights: none, size: 20}
        attack: {eps: 0.1, step_size: 0.04 at 0.1, steps: 3}
        optimizer: {learning_rate: 0.05}
        supervised_learning_rate: 0.05
        source: {epochs: 4, steps_per_epoch: 25, batch_size: 40}
        target: {epochs: 4, steps_per_epoch: 20, batch_size: 40}
        source_augmentation: none
        target_augmentation: none
        margin: 10
        switch_at: 0.25
      sourcefree:
        network: {backbone: lenet, weights: none, size: 20}
        robust_weights: none
        attack: {eps: 0.1, step_size: 0.04 at 0.1, steps: 3}
        source: {epochs: 4, steps_per_epoch: 25, batch_size: 40}
        robust_source: {epochs: 4, steps_per_epoch: 25, batch_size: 40}
        target: {epochs: 3, steps_per_epoch: 20, batch_size: 40}
        robust_target: {epochs: 3, steps_per_epoch: 20, batch_size: 40}
        augmentation: none
      tuned:
        network: {backbone: convnet, weights: none, size: 20}
        frozen: false
        clip: null
        source: {epochs: 4, steps_per_epoch: 50, batch_size: 40}
        teacher: {epochs: 4, steps_per_epoch: 25, batch_size: 40}
        student: {epochs: 4, steps_per_epoch: 50, batch_size: 40}
        search: {pool: 8, visits: 4, first_steps: 3, steps: 2}
      certified: {backbone: lenet, epochs: 8, steps_per_epoch: 50, batch_size: 40}
    own-small:
      ucat: {network: {backbone: convnet}, attack: {eps: 8/255}}
      sourcefree: {network: {backbone: convnet}, attack: {eps: 8/255}}
    own-photos:
      ucat: {attack: {eps: 4/255}}
      sourcefree: {attack: {eps: 4/255}}
    embedded/Hand:Blend:
      ucat:
        attack: {eps: 0.031, step_size: 0.0125 at 0.031}
        source: {epochs: 16}
        source_augmentation: affine-colour-invert
      sourcefree: {attack: {eps: 0.031, step_size: 0.0125 at 0.031}}
