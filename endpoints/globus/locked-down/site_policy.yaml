# What this site allows. No task can loosen it, and an edit applies from the next task on.
# Paths are relative to this file. docs/security.md in flox describes each rule.

# EDIT: the folders that may be read.
data_roots:
  - /data/study

# EDIT: the trainers, clients and model functions that may run, as they are installed here.
allow_shipped_code: false
allowed_code:
  - flox.trainers:MLPTrainer

min_samples: 20
send_tracebacks: false
audit_log: audit.jsonl

# Let histograms of scores leave, for a pooled AUC. They come close to single rows' scores.
# allow_auc: true

# The fsspec URLs through which weights may travel. Without any, they travel in the tasks.
# stores:
#   - s3://our-bucket/flox

# Clip every update, and add noise, before it leaves.
# privacy: {clip_norm: 1.0, noise_multiplier: 0.01}
