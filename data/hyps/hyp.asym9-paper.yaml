# The asymmetric-head paper changes none of YOLOv5's values. docs/asymmetric-head.md has its command.
optimizer: SGD
lr0: 0.01
