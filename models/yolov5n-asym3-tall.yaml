# The 3-map model with only the tall family.
extends: yolov5n.yaml
families: [tall]
anchors:
  - [20, 40]
  - [60, 120]
  - [200, 400]
