# From slides and a spreadsheet to each patient's risk of an event: bags of features, attention, and survival curves.
# Results are not cached, or a study that has not run would make `dvc pull` fail. To push them, delete each `cache: false`.
stages:
  bags:
    cmd: lobule embed --section bags --inputs "${inputs}" out=results/bags
    deps: ["${inputs}"]
    params: [common, bags]
    outs: [results/bags: {persist: true, cache: false}]

  risk:
    cmd: lobule train --section risk --inputs "${inputs}" out=results/risk overwrite=true
    deps: ["${inputs}", ../../conf, ../../extensions, results/bags]
    params: [common, risk]
    outs: [results/risk: {persist: true, cache: false}]

  analysis:
    cmd: lobule analyse --section analysis --inputs "${inputs}" out=results/analysis
    deps: ["${inputs}", results/risk]
    params: [common, analysis]
    outs: [results/analysis: {persist: true, cache: false}]
