"""`loss_parallel`: a miss listens to torch's handler, and a hit repeats its local ops."""

from torch.distributed.tensor.parallel import loss

from ..._engine.features import FROM_LOCAL, REDISTRIBUTE, STEPS
from ..._patching.feature import Feature
from ..._patching.fingerprint import places
from ..._patching.patches import Patches
from . import handlers

_TENSOR = "torch.distributed.tensor"
_HANDLERS = "_log_softmax_handler _log_softmax_backward_handler _nll_loss_forward_handler _nll_loss_backward_handler"


def _install(patches: Patches) -> None:
    own = [vars(loss)[name] for name in _HANDLERS.split() if name in vars(loss)]
    patches.native.bind_handlers(
        LOSS_PARALLEL.watch, handlers, {op: one for op, one in loss.customized_loss_ops.items() if one in own}
    )


LOSS_PARALLEL = Feature(
    "loss_parallel",
    _install,
    mirrors=places(
        f"{_TENSOR}.parallel.loss",
        f"""{_HANDLERS} _find_all_reduce_mesh_dim _cast_to_dtensor _propagate_tensor_meta _log_softmax _nll_loss_forward
        _nll_loss_and_log_softmax_backward""",
    )
    + places(f"{_TENSOR}._ops._mask_buffer:MaskBuffer", "materialize_mask apply_mask release_mask")
    + (*FROM_LOCAL.replaces, *FROM_LOCAL.mirrors, *REDISTRIBUTE.replaces, *REDISTRIBUTE.mirrors, *STEPS.mirrors),
)
FEATURES = [LOSS_PARALLEL]
