extends: yolov5n6.yaml
depth_multiple: 1.33
width_multiple: 1.25
