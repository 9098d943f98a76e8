# The profiles that version 0.3.1 shipped. upgrade.py compares a user's file with them. Do not edit.
profiles:
  paper:
    all:
      seeds: [0, 1, 2]
      evaluate_on: test
      mnist_m: auto
      usps_resize: bilinear
      compute: {precision: auto, checkpoint_activations: false}
      evaluation:
        {steps: 20, audit_attack: apgd, audit_images: 1000, attack_images: null, curve_images: 200, figure_images: 1000}
      slurm: {partition: null, account: null, time: 240, gpus: 1, cpus: 4, memory_gb: 32, options: []}
      ucat:
        network: {backbone: resnet50.tv_in1k, weights: imagenet, size: 224}
        attack: {name: pgd, eps: 0.031, step_size: 0.007, steps: 10}
        optimizer:
          {name: sgd, learning_rate: 0.01, pretrained_scale: 0.1, decay_power: 0.75, momentum: 0.9, weight_decay: 2.0e-4}
        supervised_learning_rate: 0.01
        source: {epochs: 250, steps_per_epoch: null, batch_size: 93}
        target: {epochs: 250, steps_per_epoch: null, batch_size: 93}
        source_augmentation: crop-flip
        target_augmentation: crop-flip
        eps_warmup: 0
        pair_reduction: balanced
        margin: 25
        contrast_weight: 0.1
        sal_weight: 0.1
        kl_weight: 1
        pseudo_labels: {threshold: quapl, bins: 100}
        switch_at: 100/250
        relabel_every: null
        anchors: clean
        robust_source: true
        srdc: {kmeans_rounds: 5, centres_from: both, kmeans_share: 0}
        adda: {weight: 0.1, hidden: 500}
      sourcefree:
        network: {backbone: resnet50.tv_in1k, weights: imagenet, size: 224}
        robust_weights: hf:madrylab/robust-imagenet-models/resnet50_linf_eps4.0.ckpt
        attack: {name: pgd, eps: 4/255, step_size: 1/255, steps: 20}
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
      tuned:
        network: {backbone: convnet, weights: none, size: 28}
        frozen: false
        pretrained_scale: 0.3
        source:
          {epochs: 20, steps_per_epoch: 100, batch_size: 128, learning_rate: 0.003, weight_decay: 0.05, augmentation: affine-restyle}
        teacher:
          {epochs: 40, steps_per_epoch: 50, batch_size: 64, learning_rate: 0.001, weight_decay: 0.05, augmentation: affine-restyle}
        student:
          {epochs: 160, steps_per_epoch: 100, batch_size: 128, learning_rate: 0.002, weight_decay: 0.3, augmentation: elastic}
        entropy_weight: 1
        neighbours: 10
        prior_images: 10
        label_smoothing: 0.2
        search:
          {eps_scale: 1.1, warmup: 0.1, step_scale: 0.6, step_spread: 6, momentum: 0.7, jitter: 0.25,
           first_steps: 5, steps: 3, visits: 8, pool: 48}
    photos:
      tuned:
        network: {backbone: vit_small_patch14_dinov2.lvd142m, weights: imagenet, size: 224}
        frozen: true
        pretrained_scale: 1
        student: {epochs: 100, batch_size: 64, learning_rate: 0.0005, weight_decay: 0.05, augmentation: crop-flip-affine}
        label_smoothing: 0.1
        search: {eps_scale: 1, step_scale: 0.5, step_spread: 1, momentum: 0, jitter: 0, first_steps: 4, visits: 1, pool: 1, warmup: 0.2}
    digits:
      ucat:
        network: {backbone: lenet, weights: none, size: 28}
        attack: {eps: 0.3, step_size: 0.07}
        source: {epochs: 80, batch_size: 128}
        target: {epochs: 80, batch_size: 128}
        source_augmentation: affine
        target_augmentation: affine
        eps_warmup: 0.1
        margin: 10
        switch_at: 20/80
    digits/M:U:
      ucat: {target_augmentation: none}
    digits/M:M-m:
      ucat: {attack: {eps: 0.031, step_size: 0.007}, source_augmentation: affine-colour-invert, target_augmentation: none}
    office31/D:A:
      ucat: {srdc: {centres_from: target}}
    office31/W:A:
      ucat: {srdc: {centres_from: target, kmeans_share: 0.5}}
    office-home:
      ucat: {source: {epochs: 200}, target: {epochs: 200}, switch_at: 100/200}
    visda-ucat:
      ucat: {network: {backbone: resnet101.tv_in1k}, source: {epochs: 300}, target: {epochs: 300}, switch_at: 200/300}
    own-small:
      ucat: {source_augmentation: affine-colour}
      sourcefree:
        uneven_classes: true
        augmentation: affine
        attack: {eps: 0.031, step_size: 0.007, steps: 10}
    own-photos:
      sourcefree: {uneven_classes: true}

  quick:
    all:
      seeds: [0]
      evaluation: {audit_images: 200, attack_images: 500, curve_images: 100, figure_images: 500}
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
        attack: {steps: 3, step_size: 0.0155}
        optimizer: {pretrained_scale: 1}
        supervised_learning_rate: 0.02
        source: {epochs: 6, steps_per_epoch: 80, batch_size: 31}
        target: {epochs: 5, steps_per_epoch: 50, batch_size: 31}
        eps_warmup: 0.5
        contrast_weight: 0.003
        sal_weight: 0.02
        kl_weight: 6
      sourcefree:
        network: {backbone: resnet18.tv_in1k, size: 64}
        robust_weights: imagenet
        attack: {steps: 3, step_size: 2/255}
        optimizer: {pretrained_scale: 0.1}
        robust_pretrained_scale: 0.3
        eps_warmup: 0.3
        source: {epochs: 4, steps_per_epoch: 60, batch_size: 32}
        robust_source: {epochs: 5, steps_per_epoch: 60, batch_size: 32}
        target: {epochs: 5, steps_per_epoch: 10, batch_size: 64}
        robust_target: {epochs: 8, steps_per_epoch: 20, batch_size: 32}
      tuned:
        network: {size: 168}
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

  demo:
    all:
      seeds: [0]
      evaluation: {audit_images: 20, attack_images: 40, curve_images: 20, figure_images: 200}
      ucat:
        network: {backbone: lenet, weights: none, size: 20}
        attack: {eps: 0.1, step_size: 0.04, steps: 3}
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
        attack: {eps: 0.1, step_size: 0.04, steps: 3}
        source: {epochs: 4, steps_per_epoch: 25, batch_size: 40}
        robust_source: {epochs: 4, steps_per_epoch: 25, batch_size: 40}
        target: {epochs: 3, steps_per_epoch: 20, batch_size: 40}
        robust_target: {epochs: 3, steps_per_epoch: 20, batch_size: 40}
        augmentation: none
      tuned:
        network: {backbone: convnet, weights: none, size: 20}
        frozen: false
        source: {epochs: 4, steps_per_epoch: 50, batch_size: 40}
        teacher: {epochs: 4, steps_per_epoch: 25, batch_size: 40}
        student: {epochs: 4, steps_per_epoch: 50, batch_size: 40}
        search: {pool: 8, visits: 4, first_steps: 3, steps: 2}
    embedded/Hand:Blend:
      ucat:
        attack: {eps: 0.031, step_size: 0.0125}
        source: {epochs: 16}
        source_augmentation: affine-colour-invert
      sourcefree: {attack: {eps: 0.031, step_size: 0.0125}}
