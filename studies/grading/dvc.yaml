# Wetstein et al. 2021: a grade for each lesion and patient, set among the observers'.
# Results are not cached, or a study that has not run would make `dvc pull` fail. To push them, delete each `cache: false`.
stages:
  grader:
    cmd: lobule train --section grader --inputs "${inputs}" out=results/grader overwrite=true
    deps: ["${inputs}", ../../conf, ../../extensions]
    params: [common, grader]
    outs: [results/grader: {persist: true, cache: false}]

  analysis:
    cmd: lobule analyse --section analysis --inputs "${inputs}" out=results/analysis
    deps: ["${inputs}", results/grader]
    params: [common, analysis]
    outs: [results/analysis: {persist: true, cache: false}]
