# The asymmetric head on YOLOv5u: at each level a square map, a wide one pooled (1, 2) and a tall one pooled (2, 1).
extends: yolov5nu.yaml
families: [square, wide, tall]
