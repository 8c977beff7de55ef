"""Run an encoder's linear layers in 8-bit integers, on a processor with AVX2."""

import torch
from torch import Tensor, nn

_ZERO_POINT = 128  # the uint8 value that represents 0


class Int8Linear(nn.Module):
    """A linear layer for inference, with one scale per output channel and one per token.

    Torch's dynamic quantization uses one scale per batch, so outlier tokens reduce the precision of
    all others, and a text's vector depends on its batch. `torch.ops.onednn` is private, but torch's
    only public int8 matrix product for CPUs is that deprecated one.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        self.scales = _compute_row_scales(weight, 63)[:, 0]  # 2 * 255 * 63 fits AVX2's int16 sums
        quantized = (weight / self.scales[:, None]).round().to(torch.int8)
        self.packed_weight = torch.ops.onednn.qlinear_prepack(quantized, None)
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        self.bias = torch.zeros(()) if linear.bias is None else linear.bias.detach()

    def forward(self, inputs: Tensor) -> Tensor:
        scales = _compute_row_scales(inputs, 127)
        quantized = (inputs / scales).add_(_ZERO_POINT + 0.5).int().byte()  # faster in two steps
        weights = self.packed_weight, self.scales, self.zero_points
        outputs = torch.ops.onednn.qlinear_pointwise(
            quantized, 1.0, _ZERO_POINT, *weights, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self.bias, outputs, scales, out=outputs)


def supports_int8() -> bool:
    """Return whether the CPU has AVX2, where int8 products are faster than float32 ones."""
    return bool(torch.cpu.get_capabilities().get("avx2"))


def quantize_linear_layers(network: nn.Module) -> None:
    """Replace every linear layer of a float32 `network`, in place."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.Linear):
            network.set_submodule(name, Int8Linear(layer))


def _compute_row_scales(rows: Tensor, max_level: int) -> Tensor:
    return rows.abs().amax(dim=-1, keepdim=True).clamp_(min=1e-12).div_(max_level)
