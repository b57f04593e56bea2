"""Small datasets, laid out as labelling tools save them."""

import json

import cv2
import numpy as np

BOXES = {"cat": (10, 20, 50, 60), "dog": (60, 10, 90, 40)}  # in images of 100 x 80


def voc(names):
    corners = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    return "<annotation>{}</annotation>".format(
        "".join(f"<object><name>{name}</name>{corners.format(*BOXES[name])}</object>" for name in names)
    )


def labelme(*shapes):
    return json.dumps({"shapes": shapes, "imageWidth": 100, "imageHeight": 80})


def coco(*files):
    images = [{"id": at, "file_name": file, "width": 100, "height": 80} for at, file in enumerate(files)]
    annotations = [{"image_id": at, "category_id": 7, "bbox": [10, 20, 40, 40]} for at in range(len(files))]
    return json.dumps({"images": images, "annotations": annotations, "categories": [{"id": 7, "name": "cat"}]})


def cvat(*images):
    box = '<box label="cat" xtl="10" ytl="20" xbr="50" ybr="60"/>'
    each = (f'<image name="{name}" subset="{subset}" width="100" height="80">{box}</image>' for name, subset in images)
    return f"<annotations>{''.join(each)}</annotations>"


YOLO, VOC = "0 0.3 0.5 0.4 0.5\n", voc(["cat"])
LABELME = labelme({"label": "cat", "shape_type": "rectangle", "points": [[50, 60], [10, 20]]})


def lay_out(folder, content):
    """A name with None is an image, unlike any other."""
    for name, text in content.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            blobs = np.random.default_rng(list(name.encode())).integers(0, 256, (4, 5, 3), np.uint8)
            cv2.imwrite(str(path), cv2.resize(blobs, (100, 80)))
        else:
            path.write_text(text, encoding="utf-8")
    return folder


def images(*names):
    return dict.fromkeys(names)


def names_in(split, folder):
    return sorted(path.removeprefix(f"{folder}/") for path in split.paths)


def pets(folder, numbers):
    content = images(*(f"{at}.jpg" for at in numbers))
    return lay_out(folder, content | {f"{at}.xml": voc(["cat", "dog"] if at in (0, 1) else ["cat"]) for at in numbers})
