# Li et al. 2019: the nuclei inside DCIS, their 241 features, and the Oncotype DX risk that those predict.
# Results are not cached, or a study that has not run would make `dvc pull` fail. To push them, delete each `cache: false`.
stages:
  ducts:
    cmd: lobule train --section ducts --inputs "${inputs}" out=results/ducts overwrite=true
    deps: ["${inputs}", ../../conf, ../../extensions]
    params: [common, ducts]
    outs: [results/ducts: {persist: true, cache: false}]

  nuclei:
    cmd: lobule train --section nuclei --inputs "${inputs}" out=results/nuclei overwrite=true
    deps: ["${inputs}", ../../conf, ../../extensions]
    params: [common, nuclei]
    outs: [results/nuclei: {persist: true, cache: false}]

  predictions:
    cmd: lobule predict --section predictions --inputs "${inputs}" out=results/predictions
    deps: ["${inputs}", results/ducts, results/nuclei]
    params: [common, predictions]
    outs: [results/predictions: {persist: true, cache: false}]

  analysis:
    cmd: lobule analyse --section analysis --inputs "${inputs}" out=results/analysis
    deps: ["${inputs}", results/predictions]
    params: [common, analysis]
    outs: [results/analysis: {persist: true, cache: false}]

  classifier:
    foreach: ${with_scores}
    do:
      cmd: lobule train --section classifier --inputs "${inputs}" out=results/classifier overwrite=true
      deps: ["${inputs}", ../../conf, ../../extensions, results/analysis, results/predictions]
      params: [common, classifier]
      outs: [results/classifier: {persist: true, cache: false}]
