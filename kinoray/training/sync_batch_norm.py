"""Batch normalization with statistics over all workers. Unlike `torch.nn.SyncBatchNorm`, it also runs on CPUs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class SyncBatchNormMode(TorchFunctionMode):
    """A context in which every batch norm in training mode computes its statistics over all workers."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and kwargs["training"]:
            return _SyncBatchNorm.apply(*args, kwargs["weight"], kwargs["bias"], kwargs["momentum"], kwargs["eps"])
        return func(*args, **(kwargs or {}))


class _SyncBatchNorm(torch.autograd.Function):
    """Runs torch's eval-mode kernels with the global statistics, and adds the gradient term that they omit."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        momentum: float,
        eps: float,
    ) -> Tensor:
        local_mean, local_variance = torch.batch_norm_update_stats(inputs, running_mean.clone(), running_var.clone(), 0)
        local_mean = local_mean.double()
        local_variance = local_variance.double()
        local_count = inputs.numel() / len(local_mean)
        moments = torch.stack([torch.ones_like(local_mean), local_mean, local_variance + local_mean**2]) * local_count
        dist.all_reduce(moments)

        count, value_sum, square_sum = moments
        mean = value_sum / count
        variance = square_sum / count - mean**2
        count = count.to(running_mean.dtype)
        mean = mean.to(running_mean.dtype)
        variance = variance.to(running_mean.dtype)

        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * count / (count - 1), momentum)
        ctx.save_for_backward(inputs, weight, count, mean, variance)
        ctx.eps = eps
        return F.batch_norm(inputs, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, count, mean, variance = ctx.saved_tensors
        inverse_std = (variance + ctx.eps).rsqrt()
        grad_input, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grad_outputs[0], inputs, weight, mean, variance, mean, inverse_std, False, ctx.eps, [True, True, True]
        )
        global_grads = torch.stack([grad_weight, grad_bias])
        dist.all_reduce(global_grads)
        # The gradient that reaches the inputs through the mean and the variance is linear in the normalized inputs.
        slope, intercept = global_grads * (weight * inverse_std / count)
        grad_input -= F.batch_norm(inputs, mean, variance, slope, intercept, eps=ctx.eps)
        return grad_input, None, None, grad_weight, grad_bias, None, None
