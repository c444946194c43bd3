"""Tiny models of torchvision, timm and torch_geometric, with random weights and inputs of any batch size."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn

from dpaudit.virtual.gpus import VirtualGpus
from scripts.benchmarks.libraries.oracle import Example, Inputs

Builders = Iterator[tuple[str, Callable[[], Example]]]


def images(*shape: int) -> Callable[[int], Inputs]:
    """Return a function that makes a batch of images of this shape."""
    return lambda size: ((torch.randn(size, *shape),), {})


def _example(build: Callable[[], nn.Module], inputs: Callable[[int], Inputs], training: bool) -> Example:
    return Example(build().train(training), inputs)


def in_modes(name: str, build: Callable[[], nn.Module], inputs: Callable[[int], Inputs], *modes: str) -> Builders:
    """Yield a builder for the model in each of these modes, "train" or "eval"."""
    for mode in modes:
        yield f"{name}:{mode}", partial(_example, build, inputs, mode == "train")


def _backbone(channels: int = 8) -> nn.Module:
    backbone: Any = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, channels, 3, 2, 1))
    backbone.out_channels = channels
    return backbone


def _scenes(size: int, with_targets: bool) -> Inputs:
    """Return a list of images, and with it a list of their boxes, labels, masks and keypoints."""
    scenes, targets = [torch.rand(3, 32, 32) for _ in range(size)], []
    for index in range(size):
        corners = torch.rand(count := 1 + index % 3, 2) * 12
        boxes = torch.cat([corners, corners + 10 + torch.rand(count, 2) * 8], 1)
        labels, masks = torch.randint(1, 3, (count,)), torch.randint(2, (count, 32, 32), dtype=torch.uint8)
        targets.append({"boxes": boxes, "labels": labels, "masks": masks})
    return ((scenes, targets) if with_targets else (scenes,)), {}


def torchvision_models() -> Builders:
    from torchvision import models, ops
    from torchvision.models import detection, efficientnet, mobilenetv3, regnet, resnet, segmentation, video
    from torchvision.models.convnext import CNBlockConfig
    from torchvision.models.swin_transformer import PatchMergingV2, SwinTransformerBlockV2

    swin = partial(models.SwinTransformer, [4, 4], 8, [2, 1], [2, 2], [2, 2], num_classes=5)
    stages = regnet.BlockParams([1, 1], [8, 16], [8, 8], [1.0, 1.0], [2, 2], 0.25)
    inverted = [mobilenetv3.InvertedResidualConfig(8, 3, 16, 8, True, "HS", stride, 1, 1) for stride in (2, 1)]
    classifiers: dict[str, Callable[[], nn.Module]] = {
        "resnet": lambda: models.ResNet(resnet.Bottleneck, [1, 1, 1, 1], 5, width_per_group=2),
        "densenet": lambda: models.DenseNet(4, (2, 2), 8, drop_rate=0.1, num_classes=5),
        "mobilenet_v2": lambda: models.MobileNetV2(5, 0.25, [[1, 16, 1, 2], [2, 24, 2, 2]]),
        "mobilenet_v3": lambda: models.MobileNetV3(inverted, 16, 5),
        "shufflenet": lambda: models.ShuffleNetV2([1, 1, 1], [8, 8, 8, 8, 16], 5),
        "squeezenet": lambda: models.SqueezeNet("1_1", 5),
        "regnet": lambda: models.RegNet(stages, 5, 8),
        "efficientnet": lambda: models.EfficientNet([efficientnet.MBConvConfig(2, 3, 1, 8, 8, 2)], 0.2, num_classes=5),
        "efficientnet_v2": lambda: models.EfficientNet([efficientnet.FusedMBConvConfig(2, 3, 1, 8, 8, 2)], 0.2),
        "convnext": lambda: models.ConvNeXt([CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 2)], 0.2),
        "vit": lambda: models.VisionTransformer(32, 8, 1, 2, 16, 16, 0.1, 0.1, 5),
        "swin": swin,
        "swin_v2": partial(swin, block=SwinTransformerBlockV2, downsample_layer=PatchMergingV2),
        "fcn": lambda: segmentation.FCN(_Features(), segmentation.fcn.FCNHead(8, 3)),
        "lraspp": lambda: segmentation.LRASPP(_Features(), 8, 8, 3, 8),
    }
    for index, (name, build) in enumerate(classifiers.items()):
        yield from in_modes(f"torchvision/{name}", build, images(3, 32, 32), "train", *["eval"][: index % 4 == 0])
    shift = partial(video.swin_transformer.SwinTransformer3d, [2, 4, 4], 8, [2], [2], [2, 2, 2], num_classes=5)
    yield from in_modes("torchvision/swin3d", shift, images(3, 6, 8, 8), "train")

    def detector(model_class: Any, **options: Any) -> nn.Module:
        anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
        if issubclass(model_class, detection.FasterRCNN):
            options |= {
                "rpn_anchor_generator": anchors,
                "box_roi_pool": ops.MultiScaleRoIAlign(["0"], 2, 2),
                "box_head": detection.faster_rcnn.TwoMLPHead(32, 16),
                "box_predictor": detection.faster_rcnn.FastRCNNPredictor(16, 3),
                "box_detections_per_img": 3,
            }
        else:
            options |= {"num_classes": 3, "anchor_generator": anchors, "score_thresh": 0.0, "detections_per_img": 3}
        backbone = _backbone(32 if model_class is detection.FCOS else 8)  # for its 32 groups
        return model_class(backbone, min_size=32, max_size=32, **options)

    def mask_rcnn() -> nn.Module:
        return detector(
            detection.MaskRCNN,
            mask_roi_pool=ops.MultiScaleRoIAlign(["0"], 2, 2),
            mask_head=detection.mask_rcnn.MaskRCNNHeads(8, [8], 1),
            mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(8, 8, 3),
        )

    def ssd() -> nn.Module:
        backbone: Any = _backbone()
        backbone.out_channels, boxes = [8], detection.anchor_utils.DefaultBoxGenerator([[2]])
        return detection.ssd.SSD(backbone, boxes, (32, 32), 3, detections_per_img=3)

    detectors: dict[str, Callable[[], nn.Module]] = {
        "faster_rcnn": partial(detector, detection.FasterRCNN),
        "mask_rcnn": mask_rcnn,
        "retinanet": partial(detector, detection.RetinaNet),
        "fcos": partial(detector, detection.FCOS),
        "ssd": ssd,
    }
    for name, build in detectors.items():
        yield from in_modes(f"torchvision/{name}", build, partial(_scenes, with_targets=True), "train")
        yield from in_modes(f"torchvision/{name}", build, partial(_scenes, with_targets=False), "eval")


class _Features(nn.Module):
    """A backbone that returns its feature map under each name that a segmentation head asks for."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = _backbone()

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return dict.fromkeys(("out", "low", "high"), self.layers(x))


def timm_models() -> Builders:
    import timm

    flat = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
    staged = {"img_size": 32, "embed_dim": 8, "depths": (2, 1), "num_heads": (2, 2), "window_size": 2}
    four = {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)}
    options: dict[str, dict[str, Any]] = {
        **{f"test_{name}": {} for name in ("byobnet", "convnext", "efficientnet", "efficientnet_gn", "resnet")},
        **{f"test_{name}": {} for name in ("efficientnet_ln", "efficientnet_evos", "nfnet", "mambaout")},
        **{f"test_{name}": {"img_size": 32, "depth": 2} for name in ("vit", "vit2", "vit3")},
        **dict.fromkeys(("deit_tiny_distilled_patch16_224", "deit3_small_patch16_224", "beit_base_patch16_224"), flat),
        **dict.fromkeys(("eva02_tiny_patch14_224", "cait_xxs24_224", "xcit_nano_12_p8_224"), flat),
        **dict.fromkeys(("vit_relpos_small_patch16_224", "vit_base_patch16_siglip_224", "flexivit_small"), flat),
        "vit_tiny_patch16_224": {**flat, "patch_drop_rate": 0.25},
        **dict.fromkeys(("swin_tiny_patch4_window7_224", "swinv2_tiny_window8_256"), staged),
        **dict.fromkeys(("convnextv2_atto", "inception_next_atto"), four),
        "lcnet_035": {},
        "test_convnext2": {},
    }
    for index, (name, sizes) in enumerate(options.items()):
        build = partial(timm.create_model, name, num_classes=5, drop_rate=0.1, drop_path_rate=0.2, **sizes)
        yield from in_modes(f"timm/{name}", build, images(3, 32, 32), "eval" if index % 4 == 3 else "train")
    # The named variants of these have fixed sizes.
    classes: dict[str, Callable[..., nn.Module]] = {
        "mixer": partial(timm.models.MlpMixer, img_size=32, patch_size=8, embed_dim=16, num_blocks=2),
        "poolformer": partial(timm.models.MetaFormer, **four),
        "focalnet": partial(timm.models.FocalNet, embed_dim=8, depths=(1, 1, 1, 1)),
    }
    for name, build in classes.items():
        yield from in_modes(f"timm/{name}", partial(build, drop_path_rate=0.2), images(3, 32, 32), "train")


class GraphClassifier(nn.Module):
    """Message passing, a mean over each graph's nodes, and a linear head."""

    def __init__(self, layers: nn.Module, returns_loss: bool = False) -> None:
        super().__init__()
        self.layers, self.head, self.returns_loss = layers, nn.Linear(6, 3), returns_loss

    def forward(self, graphs: Any, edges: Any = None, graph_of_node: Any = None) -> torch.Tensor:
        from torch_geometric.nn import global_mean_pool

        parts = (graphs.x, graphs.edge_index, graphs.batch) if edges is None else (graphs, edges, graph_of_node)
        logits = self.head(global_mean_pool(self.layers(*parts[:2]).tanh(), parts[2]))
        return nn.functional.cross_entropy(logits, graphs.y) if self.returns_loss else logits


def graph_models() -> Builders:
    # It scripts two dataclasses as it is imported, and the newest torch has no TorchScript.
    with mock.patch.object(torch.jit, "script", lambda value: value, create=True):
        from torch_geometric import nn as geometric
        from torch_geometric.data import Batch, Data

    def graph_list(size: int) -> Inputs:
        graphs = [
            Data(torch.randn(nodes, 3), torch.randint(nodes, (2, 2 * nodes + 1)), y=torch.randint(3, (1,)))
            for nodes in (5 + 2 * (index % 3) for index in range(size))
        ]
        return (graphs,), {}

    def batch(size: int) -> Inputs:
        return (Batch.from_data_list(*graph_list(size)[0]),), {}

    def tensors(size: int) -> Inputs:
        (graphs,), _ = batch(size)
        return (graphs.x, graphs.edge_index, graphs.batch), {}

    def dense(size: int) -> Inputs:
        return (torch.randn(size, 7, 3), torch.rand(size, 7, 7).round()), {}

    def classifier(name: str, returns_loss: bool = False) -> nn.Module:
        sizes = (3, 6) if name.endswith("Conv") else (3, 6, 2)
        return GraphClassifier(getattr(geometric, name)(*sizes), returns_loss)

    def parallel(name: str, returns_loss: bool) -> Example:
        model = classifier(name, returns_loss)
        with VirtualGpus(2):  # its constructor needs a GPU
            wrapper = geometric.DataParallel(model)
        return Example(model, graph_list, wrapper, Batch.from_data_list)

    for name in ("GCN", "GAT", "GIN", "GraphSAGE", "EdgeCNN", "TransformerConv"):
        yield from in_modes(f"torch_geometric/{name}", partial(classifier, name), batch, "train")
    yield from in_modes("torch_geometric/GraphConv", partial(classifier, "GraphConv", True), batch, "train")
    for name in ("GATv2Conv", "SGConv"):
        yield from in_modes(f"torch_geometric/{name}", partial(classifier, name), tensors, "train")
    for name in ("GCNConv", "SAGEConv", "TAGConv", "ARMAConv", "LEConv"):
        yield f"torch_geometric/{name}:parallel", partial(parallel, name, name == "LEConv")
    for name in ("DenseGCNConv", "DenseSAGEConv", "DenseGraphConv", "DenseGATConv"):
        yield from in_modes(f"torch_geometric/{name}", partial(getattr(geometric, name), 3, 6), dense, "train")
