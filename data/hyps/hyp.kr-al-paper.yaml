# KR-AL-YOLO states the rate and defers to YOLOv4 for the rest. docs/kr-al-yolo.md has its command.
optimizer: SGD
lr0: 0.01
momentum: 0.949 # this and the decay are from Darknet's yolov4.cfg
weight_decay: 0.0005
