// The autograd nodes of the boundary. They have the names of torch's, and call back into Cython.
#pragma once

#include "graph.h"

namespace shim {

// Both return a new reference, or null with a Python error.
inline PyObject* (*node_backward)(PyObject* plan, PyObject* mesh, PyObject* grad) = nullptr;
inline PyObject* (*node_context)(PyObject* plan, PyObject* mesh) = nullptr;

// Whether the backward of to_local takes a missing gradient as zeros.
inline bool to_local_fills_gradient = false;

class BoundaryNode : public TraceableNode {
 public:
  BoundaryNode(autograd::edge_list&& edges, PyObject* plan, PyObject* mesh)
      : TraceableNode(std::move(edges)), plan_(Py_NewRef(plan)), mesh_(Py_NewRef(mesh)) {}

  ~BoundaryNode() override {
    if (Py_IsInitialized()) {
      HoldGil gil;
      Py_DECREF(plan_);
      Py_DECREF(mesh_);
    }
  }

  Tensors apply(Tensors&& grads) override {
    if (!grads[0].defined()) {
      return {at::Tensor()};
    }
    HoldGil gil;
    pybind11::object grad = checked(THPVariable_Wrap(std::move(grads[0])));
    return {checked_tensor(checked(node_backward(plan_, mesh_, grad.ptr())).ptr())};
  }

  // Compiled autograd traces torch's own backward.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override {
    HoldGil gil;
    collect_for_tracing(args, checked(node_context(plan_, mesh_)));
  }

  Tensors apply_with_saved(const Tensors& grads, torch::dynamo::autograd::SwapSavedVariables& swap) override {
    HoldGil gil;
    return trace(swap, grads, {}, checked(node_context(plan_, mesh_)));
  }

 private:
  PyObject* plan_;
  PyObject* mesh_;
};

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

inline PendingNode boundary_node(Direction direction, autograd::Edge edge, PyObject* plan, PyObject* mesh) {
  constexpr std::array makers{make_node<NamedNode<FROM_LOCAL>, PyObject*, PyObject*>,
                              make_node<NamedNode<TO_LOCAL>, PyObject*, PyObject*>,
                              make_node<NamedNode<REDISTRIBUTE>, PyObject*, PyObject*>};
  autograd::edge_list edges;
  edges.push_back(std::move(edge));
  return {makers[direction](std::move(edges), plan, mesh)};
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
