# KR-AL-YOLO in full (Table 1, +KR +AL +BiFPN).
extends: yolov4-kr-bifpn.yaml
angle_loss: true
