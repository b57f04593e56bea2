"""Speed against a YOLOv5 checkout: python -m benchmarks --help"""
