name: local
jobs: null             # at once; null is one per GPU, or as many as suit the cores and memory
threads: null          # of each job; null divides the cores evenly
devices: 1             # GPUs, or processes on a CPU, that share one fold's batches
