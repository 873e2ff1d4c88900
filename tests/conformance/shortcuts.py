"""Leaving out work that is the same for every layout of a sample, and takes most of a sweep's time."""

import contextlib
from unittest import mock

from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.utils._pytree import tree_map_only

from dtensor_dispatch._engine.ops import propagation


@contextlib.contextmanager
def inferring_once():
    """The global shapes of results, which torch finds with fake tensors."""
    known, stock = {}, propagation._with_fake_tensors

    def with_fake_tensors(infer, schema):
        arguments = tree_map_only(
            DTensorSpec, lambda spec: str(spec.tensor_meta), (schema.args_schema, schema.kwargs_schema)
        )
        if (key := (schema.op, repr(arguments))) not in known:
            known[key] = stock(infer, schema)
        return known[key]

    with mock.patch.object(propagation, "_with_fake_tensors", with_fake_tensors):
        yield


def sample_inputs(info, dtype, requires_grad):
    """Without the search of the stack for one of torch's own tests."""
    with mock.patch("torch.testing._internal.common_utils.extract_test_fn", lambda: None):
        return info.sample_inputs("cpu", dtype, requires_grad=requires_grad)
