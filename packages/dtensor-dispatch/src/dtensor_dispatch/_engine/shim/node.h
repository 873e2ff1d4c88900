// The autograd nodes of the boundary. They have the names of torch's, and call back into Cython.
#pragma once

#include "graph.h"

namespace shim {

// `call` is a BoundaryCall (boundary/nodes.pxi). Both return a new reference, or null with a Python error.
inline PyObject* (*node_backward)(PyObject* call, at::Tensor& grad) = nullptr;  // takes `grad` away
inline PyObject* (*node_context)(PyObject* call) = nullptr;

// Whether the backward of to_local takes a missing gradient as zeros.
inline bool to_local_fills_gradient = false;

class BoundaryNode : public TraceableNode {
 public:
  // `link` is a field of `call`, which points to this node for as long as it lives.
  BoundaryNode(autograd::edge_list&& edges, PyObject* call, BoundaryNode** link)
      : TraceableNode(std::move(edges)), call_(Py_NewRef(call)), link_(link) {
    *link_ = this;
  }

  ~BoundaryNode() override {
    if (Py_IsInitialized()) {
      HoldGil gil;
      *link_ = nullptr;
      Py_DECREF(call_);
    }
  }

  Tensors apply(Tensors&& grads) override {
    HoldGil gil;
    return {checked_tensor(checked(node_backward(call_, grads[0])).ptr())};
  }

  PyObject* call() const { return call_; }

  // Compiled autograd traces torch's own backward.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override {
    HoldGil gil;
    collect_for_tracing(args, checked(node_context(call_)));
  }

  Tensors apply_with_saved(const Tensors& grads, torch::dynamo::autograd::SwapSavedVariables& swap) override {
    HoldGil gil;
    return trace(swap, grads, {}, checked(node_context(call_)));
  }

 private:
  PyObject* call_;
  BoundaryNode** link_;
};

// That of the node, if it is one of these. Borrowed.
inline PyObject* boundary_call(const autograd::Edge& edge) {
  const auto* node = dynamic_cast<const BoundaryNode*>(edge.function.get());
  return node ? node->call() : Py_None;
}

enum Direction { FROM_LOCAL, TO_LOCAL, REDISTRIBUTE };

template <Direction direction>
struct NamedNode final : BoundaryNode {
  using BoundaryNode::BoundaryNode;
  static constexpr const char* label =
      std::array{"_FromTorchTensorBackward", "_ToTorchTensorBackward", "RedistributeBackward"}[direction];

  std::string name() const override { return label; }

  Tensors apply(Tensors&& grads) override {
    if (direction == TO_LOCAL && to_local_fills_gradient && !grads[0].defined()) {
      grads[0] = input_metadata(0).zeros_like();
    }
    return BoundaryNode::apply(std::move(grads));
  }
};

inline void register_node_types() {
  register_node_type<NamedNode<FROM_LOCAL>>();
  register_node_type<NamedNode<TO_LOCAL>>();
  register_node_type<NamedNode<REDISTRIBUTE>>();
}

inline PendingNode boundary_node(Direction direction, autograd::Edge edge, PyObject* call, BoundaryNode** link) {
  constexpr std::array makers{make_node<NamedNode<FROM_LOCAL>, PyObject*, BoundaryNode**>,
                              make_node<NamedNode<TO_LOCAL>, PyObject*, BoundaryNode**>,
                              make_node<NamedNode<REDISTRIBUTE>, PyObject*, BoundaryNode**>};
  autograd::edge_list edges;
  edges.push_back(std::move(edge));
  return {makers[direction](std::move(edges), call, link)};
}

// The next two do what the body of an autograd function does, with grad mode off.
inline at::Tensor view_of(const at::Tensor& tensor) {
  c10::AutoGradMode no_grad(false);
  return tensor.view_as(tensor);
}

inline at::Tensor cast(const at::Tensor& tensor, int64_t dtype) {
  DropGil unlocked;
  c10::AutoGradMode no_grad(false);
  return tensor.to(static_cast<at::ScalarType>(dtype));
}

// So that autograd refuses an in-place write that would route the gradient around our node.
inline void mark_as_function_output(const at::Tensor& view) {
  if (view.is_view()) {
    autograd::impl::get_view_autograd_meta(view)->set_creation_meta(autograd::CreationMeta::IN_CUSTOM_FUNCTION);
  }
}

}  // namespace shim
