extends: yolov5n.yaml
depth_multiple: 1.33
width_multiple: 1.25
