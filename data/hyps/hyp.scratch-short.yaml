# The default for short runs with no pretrained weights.
optimizer: AdamW
lr0: 0.003
momentum: 0.9
beta2: 0.99
weight_decay: 0.02
head_lr: 3
nominal_batch: 0
warmup_epochs: 0.0
warmup_steps: 30
warmup_bias_lr: 0.0
smooth_schedule: 1
obj: 2.0
close_mosaic: 0.25
