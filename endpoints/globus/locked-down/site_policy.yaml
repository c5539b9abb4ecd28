# What this site allows. No task can loosen it, and an edit applies from the next task on.
# Paths are relative to this file. docs/site-policy.md in flox describes each rule.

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

# The study's last day. After it, every task is refused.
# expires: 2030-12-31

# What the controller is told in place of this machine's name.
# alias: our-hospital

# The only losses and metrics that may leave. Without this line all do, or under privacy none.
# metrics: [loss, accuracy]

# The only columns of a table that a study may use. Without this line it may use all.
# columns: [age, sex, outcome]
# No statistic of a table leaves from fewer rows.
# min_cell_count: 5

# Let histograms of scores leave, for a pooled AUC. They come close to single rows' scores.
# allow_auc: true

# The fsspec URLs through which weights may travel. Without any, they travel in the tasks.
# stores:
#   - s3://our-bucket/flox

# A privacy budget for all runs together. Choose one of these two lines.
# This one hides each row. It takes a TorchTrainer with DPSGD, and suits a study with few sites.
# privacy: {level: record, max_epsilon: 3, delta: 1e-5}
# This one hides the whole site, with any trainer. It allows 61 updates, and its noise needs many
# sites to average out.
# privacy: {clip_norm: 1.0, noise_multiplier: 5, max_epsilon: 8, delta: 1e-5}
