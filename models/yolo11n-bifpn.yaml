# A BiFPN in place of YOLO11's neck. Its args are the finest level's channels and the bottlenecks in a node.
extends: yolo11n.yaml
head:
  - [[4, 6, 10], 1, BiFPN, [256, 1]]
  - [-1, 1, Detect, [nc]]
