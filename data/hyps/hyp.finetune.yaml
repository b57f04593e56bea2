# The default for pretrained weights. docs/training.md says how a run adapts it to its length.
optimizer: AdamW
lr0: 0.0005
momentum: 0.9
beta2: 0.99
head_lr: 15
fresh_lr: 4
nominal_batch: 0
warmup_epochs: 0.0
warmup_steps: 10
warmup_bias_lr: 0.0
smooth_schedule: 1
frozen_layers: 5
obj: 2.0
close_mosaic: 0.25
stretch_anchors: 1
