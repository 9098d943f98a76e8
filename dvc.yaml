# One stage for each data set, table and comparison that `pipeline:` in params.yaml lists. See docs/dvc.md.
vars:
  - pipeline: {comparisons: {}}  # Merged with params.yaml, which may therefore omit it.

stages:
  data:
    foreach: ${pipeline.data}
    do:
      cmd: python -m reproduce data ${key} --profile ${item.profile} --workdir work
      deps:
        - robustcore/data
      params:
        - profiles
      outs:
        # Persistent, so that a changed setting only prepares the image sizes that are missing.
        - work/data/${key}:
            persist: true

  table:
    foreach: ${pipeline.tables}
    do:
      cmd: >-
        python -m reproduce table ${item.table} --paper ${item.paper} --profile ${item.profile}
        --workdir work --track ${key} ${pipeline.options}
      deps:
        - work/data/${item.data}
        - reproduce
        - robustcore
        - robustmethods
        - sourcefree
        - ucat
      params:
        - profiles
      outs: &outs
        # Links to finished jobs. If DVC cleared them first, jobs that were only pulled would train again.
        - work/steps/${key}:
            persist: true
        # Links to the --method files. Editing one changes this output, so the stage runs again.
        - metrics/${key}-methods:
            cache: false
            persist: true
      metrics: &metrics
        - metrics/${key}.json:
            cache: false
      plots: &plots
        - metrics/${key}-rows.json:
            cache: false
            template: bar_horizontal
            x: percent
            y: row
            title: ${key}, ${item.profile} profile

  compare:
    foreach: ${pipeline.comparisons}
    do:
      cmd: >-
        python -m reproduce compare "${item.benchmark}" --rows ${item.rows} --profile ${item.profile}
        --workdir work --track ${key} ${pipeline.options}
      deps:
        - ${item.data}
        - reproduce
        - robustcore
        - robustmethods
        - sourcefree
        - ucat
      params:
        - profiles
      outs: *outs
      metrics: *metrics
      plots: *plots
