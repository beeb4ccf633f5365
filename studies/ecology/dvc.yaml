# Narayanan et al. 2021: tissue, ducts, cells and their classes, then how lymphocytes and epithelium colocalise.
# Results are not cached, or a study that has not run would make `dvc pull` fail. To push them, delete each `cache: false`.
stages:
  tissue:
    cmd: lobule train --section tissue --inputs "${inputs}" out=results/tissue overwrite=true
    deps: ["${inputs}", ../../conf, ../../extensions]
    params: [common, tissue]
    outs: [results/tissue: {persist: true, cache: false}]

  ducts:
    cmd: lobule train --section ducts --inputs "${inputs}" out=results/ducts overwrite=true
    deps: ["${inputs}", ../../conf, ../../extensions]
    params: [common, ducts]
    outs: [results/ducts: {persist: true, cache: false}]

  cells:
    cmd: lobule train --section cells --inputs "${inputs}" out=results/cells overwrite=true
    deps: ["${inputs}", ../../conf, ../../extensions]
    params: [common, cells]
    outs: [results/cells: {persist: true, cache: false}]

  classes:
    cmd: lobule train --section classes --inputs "${inputs}" out=results/classes overwrite=true
    deps: ["${inputs}", ../../conf, ../../extensions]
    params: [common, classes]
    outs: [results/classes: {persist: true, cache: false}]

  predictions:
    cmd: lobule predict --section predictions --inputs "${inputs}" out=results/predictions
    deps: ["${inputs}", results/tissue, results/ducts, results/cells, results/classes]
    params: [common, predictions]
    outs: [results/predictions: {persist: true, cache: false}]

  ihc_cells:
    foreach: ${with_ihc}
    do:
      cmd: lobule train --section ihc_cells --inputs "${inputs}" out=results/ihc_cells overwrite=true
      deps: ["${inputs}", ../../conf, ../../extensions]
      params: [common, ihc_cells]
      outs: [results/ihc_cells: {persist: true, cache: false}]

  ihc_predictions:
    foreach: ${with_ihc}
    do:
      cmd: lobule predict --section ihc_predictions --inputs "${inputs}" out=results/ihc_predictions
      deps: ["${inputs}", results/ihc_cells]
      params: [common, ihc_predictions]
      outs: [results/ihc_predictions: {persist: true, cache: false}]

  analysis:
    cmd: lobule analyse --section analysis --inputs "${inputs}" out=results/analysis
    deps: ["${inputs}", results/predictions, "${analysis_reads}"]
    params: [common, analysis]
    outs: [results/analysis: {persist: true, cache: false}]
