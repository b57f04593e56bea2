# The asymmetric head: at each level a square map, a wide one pooled (1, 2) and a tall one pooled (2, 1).
extends: yolov5n.yaml
families: [square, wide, tall]
anchors:
  - [20, 20, 40, 20, 20, 40]
  - [60, 60, 120, 60, 60, 120]
  - [200, 200, 400, 200, 200, 400]
