name: slurm
jobs: null             # at once; null leaves it to the scheduler
threads: 8             # cores of each job
devices: 1             # GPUs of each job, on one node; none are asked for with device=cpu
partition: null
account: null
minutes: 240           # a job that needs longer is requeued, and carries on from its checkpoint
memory_gb: 32
setup: []              # shell lines to run first, such as `module load cuda`
sbatch: {}             # any other option, as in +launcher.sbatch.qos=long
