"""torchvision, as far as it needs no native operator."""

import struct
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from probes.values import filled, numbers, photograph, report_values

# isort: split
from torchvision import datasets, models, ops, transforms, tv_tensors, utils
from torchvision.transforms import v2

BOXES = [[1.0, 2, 10, 12], [4, 3, 20, 18]]
CORNERS = [[0, 0], [23, 0], [23, 19], [0, 19]], [[2, 1], [21, 3], [22, 17], [1, 18]]
BILINEAR, BICUBIC = transforms.InterpolationMode.BILINEAR, transforms.InterpolationMode.BICUBIC
GEOMETRY = {
    "hflip": lambda F, x: F.hflip(x),
    "crop": lambda F, x: F.crop(x, -1, 3, 12, 14),
    "pad": lambda F, x: F.pad(x, [1, 2], 3),
    "resize": lambda F, x: F.resize(x, [9, 11]),
    "enlarge": lambda F, x: F.resized_crop(x, 1, 2, 8, 9, [13, 17], BICUBIC),
    "rotate": lambda F, x: F.rotate(x, 25, BILINEAR, expand=True),
    "affine": lambda F, x: F.affine(x, 10, [1, 2], 1.1, [5.0, 0.0], fill=[0.0]),
    "perspective": lambda F, x: F.perspective(x, *CORNERS),
    "elastic": lambda F, x: F.elastic_transform(x, numbers(1, 20, 24, 2) / 20),
}
COLOUR = {
    "reflect": lambda F, x: F.pad(x, [1, 2], padding_mode="reflect"),
    "symmetric": lambda F, x: F.pad(x, [1, 2], padding_mode="symmetric"),
    "brightness": lambda F, x: F.adjust_brightness(x, 1.3),
    "contrast": lambda F, x: F.adjust_contrast(x, 0.6),
    "saturation": lambda F, x: F.adjust_saturation(x, 1.4),
    "hue": lambda F, x: F.adjust_hue(x, 0.2),
    "gamma": lambda F, x: F.adjust_gamma(x, 0.7),
    "sharpness": lambda F, x: F.adjust_sharpness(x, 1.7),
    "grey": lambda F, x: F.rgb_to_grayscale(x, 3),
    "blur": lambda F, x: F.gaussian_blur(x, [3, 5]),
    "invert": lambda F, x: F.invert(x),
    "solarize": lambda F, x: F.solarize(x, 0.5),
    "autocontrast": lambda F, x: F.autocontrast(x),
    "equalize": lambda F, x: F.equalize(F.convert_image_dtype(x, torch.uint8)),
    "posterize": lambda F, x: F.posterize(F.convert_image_dtype(x, torch.uint8), 3),
    "to PIL": lambda F, x: F.to_pil_image(x),
}


def annotated():
    return {
        "image": v2.functional.to_image(photograph()),
        "boxes": tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(20, 24)),
        "mask": tv_tensors.Mask(numbers(2, 20, 24) > 0, dtype=torch.uint8),
        "labels": torch.tensor([1, 2]),
    }


def probe_datasets():
    digits = np.random.default_rng(0).integers(0, 256, (6, 28, 28), np.uint8)
    (raw := Path("MNIST/raw")).mkdir(parents=True)
    for part in ("train", "t10k"):
        header = struct.pack(">4i", 0x803, *digits.shape)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(header + digits.tobytes())
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i6B", 0x801, 6, *range(6)))
    for seed in range(4):
        (folder := Path(f"photos/{seed % 2}")).mkdir(parents=True, exist_ok=True)
        photograph(seed).save(folder / f"{seed}.png")
    steps = transforms.Compose(
        [transforms.Resize(4), transforms.ToTensor(), transforms.Normalize([0.5], [0.2])]
    )
    for dataset in (datasets.MNIST(".", transform=steps), datasets.ImageFolder("photos", steps)):
        yield type(dataset).__name__, (found := list(DataLoader(dataset, 3, num_workers=2)))
    utils.save_image(found[0][0], "grid.png", normalize=True)
    yield "grid", Image.open("grid.png")
    yield "fake", datasets.FakeData(1, (3, 4, 4), transform=steps)[0][0].shape


def probe_detection_sample():
    steps = [
        v2.RandomHorizontalFlip(1),
        v2.CenterCrop((18, 20)),
        v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True),
        v2.Resize((9, 12)),
        v2.SanitizeBoundingBoxes(),
        v2.Normalize([0.5, 0.4, 0.3], [0.2, 0.3, 0.4]),
    ]
    yield "sample", (sample := v2.Compose(steps)(annotated()))
    loaded = next(iter(DataLoader([sample], None, num_workers=1)))
    yield "from a worker", [loaded, loaded["boxes"].canvas_size, loaded["boxes"].format]
    yield "kinds", [sample["image"] + 1, sample["boxes"].clone(), sample["mask"].to(torch.int64)]


def full_functions():
    pixels = transforms.functional.pil_to_tensor(photograph())
    for version, F in (("v1", transforms.functional), ("v2", v2.functional)):
        for name, change in (GEOMETRY | COLOUR).items():
            yield f"{version} {name}", change(F, pixels / 255)
            yield f"{version} {name} of bytes", change(F, pixels)
    points = tv_tensors.KeyPoints([[3.0, 4], [9, 9]], canvas_size=(20, 24))
    for name, change in GEOMETRY.items():
        yield f"{name} of boxes", change(v2.functional, annotated()["boxes"])
        yield f"{name} of points", change(v2.functional, points)


def full_random_transforms():
    """The random streams differ, so only the kind of result can be compared."""
    choices = {
        "RandomResizedCrop": [8],
        "RandomCrop": [8, 2],
        "RandomRotation": [20],
        "RandomAffine": [10, (0.1, 0.1), (0.9, 1.1), 5],
        "RandomPerspective": [0.5, 1],
        "ColorJitter": [0.2, 0.2, 0.2, 0.1],
        "GaussianBlur": [3],
        "RandomErasing": [1, (0.1, 0.3), (0.5, 2), "random"],
        "RandomGrayscale": [1],
        "ElasticTransform": [5.0, 1.0],
        **{name: [] for name in ("AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix")},
    }
    pixels = transforms.functional.pil_to_tensor(photograph())
    for module in (transforms, v2):
        for name, arguments in choices.items():
            torch.manual_seed(0)
            found = [getattr(module, name)(*arguments)(pixels) for _ in range(8)]
            is_changed = any(not torch.equal(x, pixels) for x in found)
            yield f"{module.__name__}.{name}", [found[0].shape, found[0].dtype, is_changed]
    for step in (v2.RandomIoUCrop(), v2.RandomZoomOut(p=1), v2.RandomPhotometricDistort(p=1)):
        yield type(step).__name__, [type(x).__name__ for x in step(annotated()).values()]
    for mix in (v2.MixUp, v2.CutMix):
        images, labels = mix(num_classes=3)(numbers(4, 3, 8, 8), torch.arange(4) % 3)
        yield mix.__name__, [images.shape, labels.sum(1)]


def full_boxes_and_drawing():
    sample, boxes = annotated(), torch.tensor(BOXES)
    image, masks = sample["image"], sample["mask"].bool()
    yield "boxes", utils.draw_bounding_boxes(image, boxes, ["a", "b"])
    yield "masks", utils.draw_segmentation_masks(image, masks, 0.5)
    yield "points", utils.draw_keypoints(image, boxes.view(2, 2, 2), connectivity=[(0, 1)])
    yield "flow", utils.flow_to_image(numbers(2, 4, 4))
    yield "overlap", [ops.box_iou(boxes, boxes + 1), ops.complete_box_iou_loss(boxes, boxes + 1)]
    yield "converted", [ops.box_convert(boxes, "xyxy", "cxcywh"), ops.masks_to_boxes(masks)]
    yield "focal", ops.sigmoid_focal_loss(numbers(4, 3), torch.eye(4, 3))


def full_models():
    names = ("resnet18", "mobilenet_v3_small", "efficientnet_b0", "shufflenet_v2_x0_5")
    names += (
        "squeezenet1_1",
        "regnet_y_400mf",
        "convnext_tiny",
        "swin_t",
        "lraspp_mobilenet_v3_large",
    )
    for name in names:
        options = {"weights_backbone": None} if name.startswith("lraspp") else {}
        model = filled(models.get_model(name, num_classes=4, **options)).eval()
        x = numbers(2, 3, 32, 32).requires_grad_()
        y = found["out"] if isinstance(found := model(x), dict) else found
        yield name, [y, *torch.autograd.grad(y, x, numbers(*y.shape))]
    model = filled(models.VisionTransformer(32, 16, 2, 2, 16, 32, num_classes=4))
    yield "vit", model(numbers(2, 3, 32, 32))
    yield "preset", models.ResNet18_Weights.DEFAULT.transforms()(photograph())


if __name__ == "__main__":
    report_values(globals())
