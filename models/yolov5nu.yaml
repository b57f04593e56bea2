# YOLOv5u: YOLOv5's backbone and neck under YOLOv8's head. yolov5su.yaml is this file at scale s.
extends: yolov5n.yaml
anchors: null # with none, Detect is the head of towers
depth_multiple: null
width_multiple: null
scales: # depth, width, and the most channels before the width is applied
  n: [0.33, 0.25, 1024]
  s: [0.33, 0.5, 1024]
  m: [0.67, 0.75, 1024]
  l: [1.0, 1.0, 1024]
  x: [1.33, 1.25, 1024]
