# The asymmetric head on YOLO11: at each level a square map, a wide one pooled (1, 2) and a tall one pooled (2, 1).
extends: yolo11n.yaml
families: [square, wide, tall]
