# A BiFPN in place of the PANet. Its args are the finest level's channels and the bottlenecks in a node.
extends: yolov5n.yaml
head:
  - [[4, 6, 9], 1, BiFPN, [256, 1]]
  - [-1, 1, Detect, [nc, anchors]]
