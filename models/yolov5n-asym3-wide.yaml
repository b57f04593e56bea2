# The 3-map model with only the wide family.
extends: yolov5n.yaml
families: [wide]
anchors:
  - [40, 20]
  - [120, 60]
  - [400, 200]
