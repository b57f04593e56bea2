extends: yolov5n.yaml
depth_multiple: 0.33
width_multiple: 0.5
