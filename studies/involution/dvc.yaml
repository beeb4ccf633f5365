# de Bel et al. 2022: the tissues of each lobule, its nine measures, and its level of involution.
# Results are not cached, or a study that has not run would make `dvc pull` fail. To push them, delete each `cache: false`.
stages:
  tissues:
    cmd: lobule train --section tissues --inputs "${inputs}" out=results/tissues overwrite=true
    deps: ["${inputs}", ../../conf, ../../extensions]
    params: [common, tissues]
    outs: [results/tissues: {persist: true, cache: false}]

  predictions:
    cmd: lobule predict --section predictions --inputs "${inputs}" out=results/predictions
    deps: ["${inputs}", results/tissues]
    params: [common, predictions]
    outs: [results/predictions: {persist: true, cache: false}]

  analysis:
    cmd: lobule analyse --section analysis --inputs "${inputs}" out=results/analysis
    deps: ["${inputs}", results/predictions]
    params: [common, analysis]
    outs: [results/analysis: {persist: true, cache: false}]

  forest:
    foreach: ${with_levels}
    do:
      cmd: lobule train --section forest --inputs "${inputs}" out=results/forest overwrite=true
      deps: ["${inputs}", ../../conf, ../../extensions, results/analysis, results/predictions]
      params: [common, forest]
      outs: [results/forest: {persist: true, cache: false}]
