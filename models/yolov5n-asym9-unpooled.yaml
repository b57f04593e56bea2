# The control: the paper's anchors and NMS, with no pooling.
extends: yolov5n-asym9.yaml
pooling: none
