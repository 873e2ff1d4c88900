// The autograd nodes of the boundary. They have the names of torch's, and call back into Cython.
#pragma once

#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/dynamo/compiled_autograd.h>
#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
#include <torch/csrc/autograd/node_creation_hook.h>
#define SHIM_HAS_NODE_CREATION_HOOKS
#endif

#include "wrapper.h"

namespace shim {

namespace autograd = torch::autograd;

// Both return a new reference, or null with a Python error.
inline PyObject* (*node_backward)(PyObject* plan, PyObject* mesh, PyObject* grad) = nullptr;
inline PyObject* (*node_context)(PyObject* plan, PyObject* mesh) = nullptr;

// Whether the backward of to_local takes a missing gradient as zeros.
inline bool to_local_fills_gradient = false;

class BoundaryNode : public autograd::Node {
 public:
  BoundaryNode(autograd::edge_list&& edges, PyObject* plan, PyObject* mesh)
      : Node(std::move(edges)), plan_(Py_NewRef(plan)), mesh_(Py_NewRef(mesh)) {}

  ~BoundaryNode() override {
    if (Py_IsInitialized()) {
      HoldGil gil;
      Py_DECREF(plan_);
      Py_DECREF(mesh_);
    }
  }

  autograd::variable_list apply(autograd::variable_list&& grads) override {
    if (!grads[0].defined()) {
      return {at::Tensor()};
    }
    HoldGil gil;
    pybind11::object grad = checked(THPVariable_Wrap(std::move(grads[0])));
    return {checked_tensor(checked(node_backward(plan_, mesh_, grad.ptr())).ptr())};
  }

  // Compiled autograd traces torch's own backward, as it would for a Python autograd function.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override {
    HoldGil gil;
    const autograd::InputMetadata& input = next_edge(0).function->input_metadata(next_edge(0).input_nr);
    input_sizes_ = input.shape_as_dim_vector().vec();
    args.collect(input_sizes_);
    args.collect(input.options());
    c10::SafePyObject context(checked(node_context(plan_, mesh_)).release().ptr(), c10::impl::getGlobalPyInterpreter());
    args.collect_pynode_objs(this, std::move(context), std::nullopt, {});
  }

  autograd::variable_list apply_with_saved(const autograd::variable_list& grads,
                                           torch::dynamo::autograd::SwapSavedVariables& saved) override {
    if (!grads[0].defined()) {
      saved.before(input_sizes_);
      saved.after(input_sizes_);
      return {at::Tensor()};
    }
    HoldGil gil;
    auto options = next_edge(0).function->input_metadata(next_edge(0).input_nr).options();
    saved.before(input_sizes_);
    pybind11::list sizes;
    for (const c10::SymInt& size : input_sizes_) {
      sizes.append(checked(to_python(size)));
    }
    saved.after(input_sizes_);
    auto result_metadata = pybind11::make_tuple(
        pybind11::module_::import("torch").attr("strided"), checked(to_python(options.device())),
        checked(dtype_to_python(static_cast<int64_t>(options.dtype().toScalarType()))), sizes);
    pybind11::tuple results = pybind11::handle(saved.get_py_compiler()).attr("proxy_call_backward")(
        pybind11::make_tuple(checked(THPVariable_Wrap(grads[0]))), pybind11::make_tuple(result_metadata),
        pybind11::tuple(), std::get<0>(saved.retrieve_pynode_objs(this)), checked(node_context(plan_, mesh_)),
        pybind11::none(), pybind11::list());
    return {checked_tensor(results[0].ptr())};
  }

 private:
  PyObject* plan_;
  PyObject* mesh_;
  mutable std::vector<c10::SymInt> input_sizes_;
};

enum Direction { FROM_LOCAL, TO_LOCAL, REDISTRIBUTE };

// Python's `type(grad_fn)` is looked up by C++ type, so each direction needs one of its own.
template <Direction direction>
struct NamedNode final : BoundaryNode {
  using BoundaryNode::BoundaryNode;
  static constexpr const char* label =
      std::array{"_FromTorchTensorBackward", "_ToTorchTensorBackward", "RedistributeBackward"}[direction];

  std::string name() const override { return label; }

  autograd::variable_list apply(autograd::variable_list&& grads) override {
    if (direction == TO_LOCAL && to_local_fills_gradient && !grads[0].defined()) {
      grads[0] = input_metadata(0).zeros_like();
    }
    return BoundaryNode::apply(std::move(grads));
  }

  static void register_python_type() {
    static PyTypeObject type{PyVarObject_HEAD_INIT(nullptr, 0)};
    autograd::registerCppFunction(typeid(NamedNode), autograd::_initFunctionPyTypeObject(type, label, nullptr, nullptr));
  }
};

inline void register_node_types() {
  NamedNode<FROM_LOCAL>::register_python_type();
  NamedNode<TO_LOCAL>::register_python_type();
  NamedNode<REDISTRIBUTE>::register_python_type();
}

using NodePointer = decltype(autograd::Edge::function);

template <typename Node>
NodePointer make_node(autograd::edge_list&& edges, PyObject* plan, PyObject* mesh) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::move(edges), plan, mesh);
  } else {
    // torch's deleter frees a long chain of nodes without recursion.
    return std::shared_ptr<Node>(new Node(std::move(edges), plan, mesh), [](Node* node) { deleteNode(node); });
  }
}

template <Direction direction>
void record_as(const at::Tensor& input, const at::Tensor& output, PyObject* plan, PyObject* mesh) {
  NodePointer node = make_node<NamedNode<direction>>(autograd::collect_next_edges(input), plan, mesh);
  autograd::set_history(output, node);
#ifdef SHIM_HAS_NODE_CREATION_HOOKS
  autograd::fire_node_creation_hooks(node);
#endif
}

inline void record(Direction direction, const at::Tensor& input, const at::Tensor& output, PyObject* plan,
                   PyObject* mesh) {
  constexpr std::array recorders{record_as<FROM_LOCAL>, record_as<TO_LOCAL>, record_as<REDISTRIBUTE>};
  if (autograd::isDifferentiableType(output.scalar_type())) {
    recorders[direction](input, output, plan, mesh);
  }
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
