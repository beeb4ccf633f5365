# Mittal et al. 2019: a map of epithelium and stroma, then the colour inertia of each.
# Results are not cached, or a study that has not run would make `dvc pull` fail. To push them, delete each `cache: false`.
stages:
  compartments:
    cmd: lobule train --section compartments --inputs "${inputs}" out=results/compartments overwrite=true
    deps: ["${inputs}", ../../conf, ../../extensions]
    params: [common, compartments]
    outs: [results/compartments: {persist: true, cache: false}]

  predictions:
    cmd: lobule predict --section predictions --inputs "${inputs}" out=results/predictions
    deps: ["${inputs}", results/compartments]
    params: [common, predictions]
    outs: [results/predictions: {persist: true, cache: false}]

  analysis:
    cmd: lobule analyse --section analysis --inputs "${inputs}" out=results/analysis
    deps: ["${inputs}", results/predictions]
    params: [common, analysis]
    outs: [results/analysis: {persist: true, cache: false}]
