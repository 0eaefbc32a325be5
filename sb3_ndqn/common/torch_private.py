"""All the names that we take from torch's insides. A test fails here when a release of torch moves one."""

import torch as th
from torch import Tensor, nn

DROPOUT = nn.modules.dropout._DropoutNd
copy_each = th._foreach_copy_
lerp_each = th._foreach_lerp_
norm_of_each = th._foreach_norm
cpu_has_bf16 = th.cpu._is_avx512_bf16_supported


def version(tensor: Tensor) -> int:
    """Rises with each write to the tensor, unless that goes through `.data` or NumPy."""
    return tensor._version
