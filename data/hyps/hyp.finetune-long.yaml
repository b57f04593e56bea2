# What hyp.finetune.yaml grows into, between 30 and 100 epochs, on a small dataset that such a run would overfit.
lr0: 0.0008
lrf: 0.1
head_lr: 4
backbone_lr: 0.4
relative_lr: 1
weight_decay: 0.05
ema_share: 0.3
box: 0.11
scale: 0.4
hsv_s: 0.4
hsv_v: 0.25
mixup: 0.3
balance: 0.5
close_mosaic: 0.0
detail: 1.6
