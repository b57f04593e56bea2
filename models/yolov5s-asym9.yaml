# Any head works at any size.
extends: yolov5n-asym9.yaml
width_multiple: 0.5
