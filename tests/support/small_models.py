"""A small seeded model of each transformers family that has deformable attention."""

import torch
import transformers
from detectors import randomise


def resnet(stages):
    return transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 32, 64], depths=[1] * 4, out_indices=stages
    )


def _swin(stages=(2, 3, 4)):
    return transformers.SwinConfig(
        image_size=96,
        embed_dim=8,
        depths=[1] * 4,
        num_heads=[1] * 4,
        window_size=3,
        out_indices=list(stages),
    )


_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_DECODER = {"decoder_layers": 2, "decoder_ffn_dim": 32, "num_queries": 10}
_DETR = {**_DECODER, "encoder_layers": 1, "encoder_ffn_dim": 32, "d_model": 64}
_VIT = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 96,
    "patch_size": 8,
    "out_indices": [1, 2],
}


def _tokens(*ids):
    return torch.tensor([ids, ids])


def _grounding():
    return {**_DETR, "backbone_config": _swin(), "text_config": {"model_type": "bert", **_TEXT}}


def _real_time():
    return {
        **_DECODER,
        "backbone_config": resnet([2, 3, 4]),
        "encoder_in_channels": [16, 32, 64],
        "encoder_hidden_dim": 64,
        "encoder_ffn_dim": 32,
        "decoder_in_channels": [64] * 3,
        "d_model": 64,
    }


def _segmenter():
    return {
        "backbone_config": _swin([1, 2, 3, 4]),
        "encoder_layers": 2,
        "decoder_layers": 2,
        "num_queries": 20,
        "hidden_dim": 32,
        "feature_size": 32,
        "mask_feature_size": 32,
        "dim_feedforward": 32,
        "encoder_feedforward_dim": 32,
    }


def _omdet_inputs():
    words = _tokens(49406, 320, 49407)
    return {
        "classes_input_ids": words,
        "classes_attention_mask": torch.ones_like(words),
        "tasks_input_ids": words,
        "tasks_attention_mask": torch.ones_like(words),
        "classes_structure": torch.tensor([1, 1]),
    }


# The prefix of the classes' names: the configuration, and any inputs beside the images.
FAMILIES = {
    "DeformableDetr": lambda: ({**_DETR, "backbone_config": resnet([2, 3, 4])}, {}),
    "RTDetr": lambda: (_real_time(), {}),
    "GroundingDino": lambda: (_grounding(), {"input_ids": _tokens(101, 4937, 1012, 102)}),
    "MMGroundingDino": lambda: (_grounding(), {"input_ids": _tokens(101, 4937, 1012, 102)}),
    "OmDetTurbo": lambda: (
        {
            "backbone_config": _swin(),
            "apply_layernorm_after_vision_backbone": False,
            "text_config": {"model_type": "clip_text_model", **_TEXT},
            "encoder_in_channels": [16, 32, 64],
            "text_projection_in_dim": 32,
            "text_projection_out_dim": 32,
            "class_embed_dim": 32,
            "decoder_num_layers": 2,
            "num_queries": 10,
            "cache_size": 1,
        },
        _omdet_inputs(),
    ),
    "LwDetr": lambda: (
        {
            **_DECODER,
            "backbone_config": transformers.LwDetrViTConfig(**_VIT, num_windows=4),
            "projector_scale_factors": [2.0, 0.5],
        },
        {},
    ),
    "RfDetr": lambda: (
        {**_DECODER, "backbone_config": transformers.RfDetrDinov2Config(**_VIT)},
        {},
    ),
    "PPDocLayoutV2": lambda: (
        {**_DECODER, "class_thresholds": [0.0, 0.0], "class_order": [0, 1]},
        {},
    ),
    "PPDocLayoutV3": lambda: (_DECODER, {}),
    "PPDocLayoutV4": lambda: (_DECODER, {}),
    "Mask2Former": lambda: (_segmenter(), {}),
    "OneFormer": lambda: (
        {**_segmenter(), "conv_dim": 32, "mask_dim": 32, "text_encoder_width": 32},
        {"task_inputs": torch.ones(2, 77)},
    ),
    "RTDetrV2": lambda: (_real_time(), {}),
    "DFine": lambda: ({**_real_time(), "decoder_n_points": [3, 6, 3]}, {}),
    "Deimv2": lambda: ({**_real_time(), "decoder_n_points": [3, 6, 3]}, {}),
}
SEGMENTERS = ("Mask2Former", "OneFormer")


def small_model(family, device="cpu", dtype=torch.float32, **changes):
    """The model, in evaluation mode, and its keyword inputs."""
    torch.manual_seed(0)
    settings, inputs = FAMILIES[family]()
    config = getattr(transformers, f"{family}Config")(**settings | changes)
    task = "UniversalSegmentation" if family in SEGMENTERS else "ObjectDetection"
    model = getattr(transformers, f"{family}For{task}")(config)
    randomise(model)
    inputs = {"pixel_values": torch.randn(2, 3, 96, 96, dtype=dtype), **inputs}
    for name, item in inputs.items():
        inputs[name] = item.to(device, dtype if item.is_floating_point() else item.dtype)
    return model.to(device, dtype).eval(), inputs


def logits(outputs):
    names = ("logits", "decoder_class_logits", "class_queries_logits")
    return next(outputs[name] for name in names if name in outputs)


def scores(outputs):
    found = logits(outputs)
    return found[found.isfinite()]


def attention_gradients(model, result):
    """The result, and the gradients of a function of it for the weights around each sampler."""
    names = ("sampling_offsets", "attention_weights", "value_proj")
    layers = (layer for name, layer in model.named_modules() if name.endswith(names))
    weights = [layer.weight for layer in layers if getattr(layer, "weight", None) is not None]
    found = torch.autograd.grad(result.sin().sum(), weights, allow_unused=True)
    gradients = [gradient for gradient in found if gradient is not None]
    assert gradients
    assert all(gradient.any() for gradient in gradients)
    return [result.detach(), *gradients]


class Scores(torch.nn.Module):
    """A family's model as a function from images to one tensor."""

    def __init__(self, family):
        super().__init__()
        self.model, self.others = small_model(family)
        del self.others["pixel_values"]

    def forward(self, images):
        others = {name: item.to(images.device) for name, item in self.others.items()}
        others = {n: x.to(images.dtype) if x.is_floating_point() else x for n, x in others.items()}
        outputs = self.model(pixel_values=images, **others)
        return logits(outputs).clamp(min=-100)
