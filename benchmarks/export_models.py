"""Export the networks that docs/onnx.md lists from timm and torchvision, as ONNX files.

    pip install torch==2.14.1 torchvision==0.29.1 timm onnxscript onnxruntime
    python benchmarks/export_models.py FOLDER [NAME ...] [--photos FOLDER]

A NAME is any network of timm or torchvision, with `@SIZE` for pictures of other than 224 pixels. One that ends in
`_qdq` is that network through ONNX Runtime's `quantize_static`. Networks without a pretrained tag get seeded random
weights, and batch-norm statistics measured on the calibration images.
"""

import argparse
from pathlib import Path

import numpy as np
import timm
import timm.utils
import torch
import torchvision
from onnxruntime import quantization
from PIL import Image

SIZE = 224
PRETRAINED = {
    "mobilenetv3_large_100": "ra_in1k",
    "efficientnet_b0": "ra_in1k",
    "resnet18": "a1_in1k",
    "mobilenetv2_100": "ra_in1k",
}
TIMM = ["regnetx_002", "ghostnet_100", "convnext_atto", "mobilevit_xxs", "vit_tiny_patch16_224"]
TORCHVISION = ["shufflenet_v2_x1_0", "squeezenet1_1", "densenet121", "lraspp_mobilenet_v3_large"]
QUANTISED = ["resnet18", "mobilenetv3_large_100", "efficientnet_b0", "shufflenet_v2_x1_0", "squeezenet1_1"]


def calibration_images(photos, size):
    if photos is None:
        return np.random.default_rng(0).standard_normal((8, 3, size, size), np.float32)
    pictures = [Image.open(path).convert("RGB").resize((size, size)) for path in sorted(photos.glob("*.jpg"))]
    pixels = (np.stack(pictures) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return np.concatenate([pixels, pixels[:, :, ::-1]]).transpose(0, 3, 1, 2).astype(np.float32, order="C")


def network(name, images):
    if name in PRETRAINED:
        return timm.create_model(f"{name}.{PRETRAINED[name]}", pretrained=True).eval()
    create = torchvision.models.get_model if name in TORCHVISION or not timm.is_model(name) else timm.create_model
    model = with_random_weights(create, name, images, **({"weights_backbone": None} if "lraspp" in name else {}))
    return timm.utils.reparameterize_model(model) if "mobileone" in name else model


def with_random_weights(create, name, images, **options):
    torch.manual_seed(0)
    model = create(name, **options)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            # Residual branches start switched off, which would hide any mistake in them.
            if parameter.ndim == 1 and key.endswith(("weight", "gamma")):
                parameter.uniform_(0.5, 1.0)
            elif parameter.ndim == 1:
                parameter.normal_(0, 0.1)
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        model.train()(torch.from_numpy(images))
    return model.eval()


class Feed(quantization.CalibrationDataReader):
    def __init__(self, images):
        self.batches = ({"input": image[None]} for image in images)

    def get_next(self):
        return next(self.batches, None)


def export(name, folder, photos):
    path = folder / f"{name}.onnx"
    if path.exists():
        return path
    architecture, _, size = name.removesuffix("_qdq").partition("@")
    images = calibration_images(photos, int(size or SIZE))
    if name.endswith("_qdq"):
        source = export(name.removesuffix("_qdq"), folder, photos)
        quantization.quantize_static(
            source, path, Feed(images), per_channel=True, activation_type=quantization.QuantType.QUInt8
        )
    else:
        example = (torch.from_numpy(images[:1]),)
        names = {"input_names": ["input"], "output_names": ["output"]}
        torch.onnx.export(network(architecture, images), example, path, external_data=False, verbose=False, **names)
    print(path, flush=True)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "names", nargs="*", default=[*PRETRAINED, *TIMM, *TORCHVISION, *(f"{n}_qdq" for n in QUANTISED)]
    )
    parser.add_argument("--photos", type=Path, help="a folder of .jpg files to calibrate on, instead of noise")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        export(name, arguments.folder, arguments.photos)


if __name__ == "__main__":
    main()
