extends: yolov5n6.yaml
depth_multiple: 0.67
width_multiple: 0.75
