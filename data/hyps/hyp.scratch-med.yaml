# YOLOv5's medium augmentation.
lrf: 0.1
cls: 0.3
obj: 0.7
scale: 0.9
mixup: 0.1
