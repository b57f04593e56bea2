extends: yolov5n.yaml
depth_multiple: 1.0
width_multiple: 1.0
