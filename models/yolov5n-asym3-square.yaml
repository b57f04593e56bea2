# The 3-map model with only the square family.
extends: yolov5n.yaml
families: [square]
anchors:
  - [20, 20]
  - [60, 60]
  - [200, 200]
