extends: yolov5n6.yaml
depth_multiple: 1.0
width_multiple: 1.0
