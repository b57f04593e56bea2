# The defaults: YOLOv5's recipe for long runs. Any other hyp file holds only what differs from this one.

# Optimiser
lr0: 0.01 # starting learning rate
lrf: 0.01 # the rate ends at lr0 * lrf
momentum: 0.937 # of SGD; Adam's first beta
weight_decay: 0.0005
warmup_epochs: 3.0
warmup_momentum: 0.8
warmup_bias_lr: 0.1

# Loss. Gains are stated for 3 levels, 80 classes and 640 px, and scaled to the run. A head with no anchors takes
# cls as it is, and box 150 times over (so 7.5), unless that is above 1 already.
box: 0.05
cls: 0.5
cls_pw: 1.0 # weight of positives in the class term
obj: 1.0
obj_pw: 1.0 # weight of positives in the objectness term
iou_t: 0.2 # accepted because YOLOv5's files hold it; it has no effect there either
anchor_t: 4.0 # an anchor matches boxes within this factor of its sides
fl_gamma: 0.0 # above 0, both cross-entropies are focal
label_smoothing: 0.0
anchors: 0 # above 0, fit this many anchors a level in place of the model's

# Augmentation
hsv_h: 0.015 # hue, saturation and value are multiplied by 1 +/- these
hsv_s: 0.7
hsv_v: 0.4
degrees: 0.0
translate: 0.1 # of the image's side
scale: 0.5 # zoom by 1 +/- this
shear: 0.0 # degrees
perspective: 0.0
flipud: 0.0 # this and the rest are probabilities
fliplr: 0.5
mosaic: 1.0
mixup: 0.0
copy_paste: 0.0 # needs polygon labels

# Not in YOLOv5's files. At these values training behaves as it does there.
optimizer: SGD # --optimizer overrides it
beta2: 0.999 # Adam's second beta
head_lr: 1.0 # the head's rate, as a multiple of the rest's
fresh_lr: 1.0 # the same for other layers that got no pretrained weights
backbone_lr: 1.0 # the same for the rest of the backbone
relative_lr: 0 # 1 steps each other convolution in proportion to the size of its first weights, and norms and biases faster
nominal_batch: 64 # gradients accumulate up to this many images; 0 steps on every batch
warmup_steps: 100 # the shortest warm-up, in batches
smooth_schedule: 0 # 1 lowers the rate on every batch, 0 on every epoch
ema_steps: 2000 # the weight average lengthens over about this many steps
ema_share: 0.0 # the average spans at least this part of the run, once the run has gone far enough
frozen_layers: 0 # freeze this many leading layers and their statistics, where they are pretrained
close_mosaic: 0.0 # the last part of the run that has no mosaic or mixup
stretch_anchors: 0 # 1 has autoanchor try to stretch the anchors before it replaces them
detail: 1.0 # above 1, images are kept up to this much larger than the input, so that zooming in shows more
balance: 0.0 # cached images join mosaics by their rarest class's rarity to this power, up to five times as often
angle: 0.15 # the scale s of the angle loss, for models that have it
dfl: 1.5 # the gain of the distribution loss, for a head with no anchors
