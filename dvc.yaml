vars:
  # To keep tiles on scratch, name a folder there, and set `cache: false` in the stage `tiles`.
  - tile_folder: results/tiles

# Every output persists, or DVC would delete it before its stage, along with anything that you added or corrected.
# Lobule replaces its own files, and keeps what still holds: the split, unchanged patients' tiles, finished folds.
stages:
  data:
    foreach: ${generate}
    do:
      cmd: lobule import source=${item} out=data/${item}
      outs:
        - data/${item}: {persist: true}

  split:
    cmd: lobule split --params params.yaml --inputs "${inputs}" out=results/split
    deps: ["${inputs}", conf, extensions]
    params: [common, split]
    outs:
      - splits: {persist: true, cache: false}
      - results/split/.records: {persist: true, cache: false}
      - results/split/splits.csv: {persist: true, cache: false}

  tiles:
    cmd: lobule tiles -m --params params.yaml out="${tile_folder}"
    deps: ["${inputs}", conf, extensions, results/split/splits.csv]
    params: [models, common, split, tiles]
    outs:
      - ${tile_folder}:
          persist: true
          cache: true

  train:
    foreach: ${models}
    do:
      cmd: lobule train --params params.yaml model=${item} tiles="${tile_folder}" out=results/${item} overwrite=true
      deps: ["${inputs}", conf, extensions, results/split/splits.csv, "${tile_folder}"]
      params: [common, split, tiles, train]
      outs:
        - results/${item}/.records: {persist: true}
        - results/${item}/models: {persist: true}
        - results/${item}/predictions: {persist: true}
        - results/${item}/overlays: {persist: true}
        - results/${item}/tallies: {persist: true}
        - results/${item}/figures: {persist: true}
        - results/${item}/tables: {persist: true}
        - results/${item}/report.html: {persist: true}
        - results/${item}/run.json: {persist: true}
        - results/${item}/config.yaml: {persist: true}
        - results/${item}/experiment.yaml: {persist: true}
        - results/${item}/splits.csv: {persist: true}
        - results/${item}/tallies.npz: {persist: true}
        - results/${item}/truth.json: {persist: true}
        - results/${item}/folds.csv: {persist: true}
        - results/${item}/patients.csv: {persist: true}
        - results/${item}/metrics.json: {persist: true, cache: false}
      metrics:
        - results/${item}/headline.json: {persist: true, cache: false}
      plots:
        - results/${item}/curves.csv: {x: step, y: loss, template: scatter, persist: true, cache: false}
        - results/${item}/headline.csv: {x: value, y: metric, template: bar_horizontal, persist: true, cache: false}
