# A BiFPN in place of YOLOv5u's PANet.
extends: yolov5nu.yaml
head:
  - [[4, 6, 9], 1, BiFPN, [256, 1]]
  - [-1, 1, Detect, [nc]]
