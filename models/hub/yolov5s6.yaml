extends: yolov5n6.yaml
depth_multiple: 0.33
width_multiple: 0.5
