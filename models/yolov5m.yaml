extends: yolov5n.yaml
depth_multiple: 0.67
width_multiple: 0.75
