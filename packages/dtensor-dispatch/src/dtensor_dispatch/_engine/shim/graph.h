// What our autograd nodes share: how they are made and linked, and how compiled autograd traces them.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/dynamo/compiled_autograd.h>
#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
#include <ATen/NodeCreationHooks.h>
#include <torch/csrc/autograd/node_creation_hook.h>
#define SHIM_HAS_NODE_CREATION_HOOKS
#endif

#include "wrapper.h"

namespace shim {

namespace autograd = torch::autograd;
using NodePointer = decltype(autograd::Edge::function);
using Tensors = autograd::variable_list;

template <typename Node, typename... Arguments>
NodePointer make_node(autograd::edge_list&& edges, Arguments... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::move(edges), arguments...);
  } else {
    // torch's deleter frees a long chain of nodes without recursion.
    return std::shared_ptr<Node>(new Node(std::move(edges), arguments...), [](Node* node) { deleteNode(node); });
  }
}

// Python's `type(grad_fn)` is looked up by C++ type.
template <typename Node>
void register_node_type() {
  static PyTypeObject type{PyVarObject_HEAD_INIT(nullptr, 0)};
  autograd::registerCppFunction(typeid(Node), autograd::_initFunctionPyTypeObject(type, Node::label, nullptr, nullptr));
}

// The grad_fn of a result that has no tensor yet. It gets one through `attach`, or does without through `edge`.
struct PendingNode {
  NodePointer node;

  bool exists() const { return node != nullptr; }

  void attach(const at::Tensor& result) {
    NodePointer taken = std::move(node);
    if (taken && autograd::isDifferentiableType(result.scalar_type())) {
      autograd::set_history(result, taken);
#ifdef SHIM_HAS_NODE_CREATION_HOOKS
      autograd::fire_node_creation_hooks(taken);
#endif
    }
  }

  // From a DTensor of these sizes around `local`, which will never be made.
  autograd::Edge edge(const at::Tensor& local, at::IntArrayRef sizes) {
    const uint32_t input = node->add_input_metadata(local.options(), c10::fromIntArrayRefUnchecked(sizes),
                                                    /*is_tensor_subclass=*/true, /*is_nested=*/false, local.scalar_type());
    return {node, input};
  }
};

inline autograd::Edge edge_from(const at::Tensor& tensor) { return autograd::impl::gradient_edge(tensor); }

inline PyObject* node_object(const autograd::Edge& edge) {
  return checked(autograd::functionToPyObject(edge.function)).release().ptr();
}

inline int64_t node_address(const autograd::Edge& edge) { return reinterpret_cast<int64_t>(edge.function.get()); }

// Whether somebody is told of each node that this thread makes.
inline bool nodes_are_watched() {
#ifdef SHIM_HAS_NODE_CREATION_HOOKS
  if (!at::impl::NodeCreationHooks::empty()) {
    return true;
  }
#endif
  return autograd::AnomalyMode::is_enabled();
}

inline bool saved_tensors_are_hooked() { return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty(); }

// A node that compiled autograd traces as it would a Python autograd function. `context` stands for its `ctx`.
class TraceableNode : public autograd::Node {
 public:
  // Whether the backward that this thread is running includes this node.
  bool is_scheduled() {
    const auto* in_graph = autograd::get_current_graph_task_nodes_in_graph();
    if (!in_graph || !in_graph->contains(this)) {
      return false;
    }
    const auto& chosen = *autograd::get_current_graph_task_exec_info();
    return chosen.empty() || (chosen.contains(this) && chosen.at(this).needed_);
  }

 protected:
  using Node::Node;

  void collect_for_tracing(torch::dynamo::autograd::CompiledNodeArgs& args, pybind11::object context) const {
    result_sizes_.clear();
    for (const autograd::Edge& edge : next_edges()) {
      std::vector<c10::SymInt>& sizes = result_sizes_.emplace_back();
      if (edge.is_valid()) {
        const autograd::InputMetadata& result = edge.function->input_metadata(edge.input_nr);
        args.collect(sizes = result.shape_as_dim_vector().vec());
        args.collect(result.options());
      }
    }
    c10::SafePyObject held(context.release().ptr(), c10::impl::getGlobalPyInterpreter());
    args.collect_pynode_objs(this, std::move(held), std::nullopt, {});
  }

  Tensors trace(torch::dynamo::autograd::SwapSavedVariables& swap, const Tensors& grads, Tensors saved,
                pybind11::object context) {
    swap.before(result_sizes_);
    swap.before(saved);
    pybind11::tuple metadata = result_metadata(), saved_objects = as_objects(saved);
    swap.after(saved);
    swap.after(result_sizes_);
    Tensors results(num_outputs());
    if (std::ranges::any_of(grads, &at::Tensor::defined)) {
      pybind11::tuple traced = pybind11::handle(swap.get_py_compiler()).attr("proxy_call_backward")(
          as_objects(grads), metadata, saved_objects, std::get<0>(swap.retrieve_pynode_objs(this)), context,
          pybind11::none(), pybind11::list());
      for (size_t i = 0; i < results.size(); ++i) {
        results[i] = checked_tensor(traced[i].ptr());
      }
    }
    return results;
  }

 private:
  static pybind11::tuple as_objects(const Tensors& tensors) {
    pybind11::list objects;
    for (const at::Tensor& tensor : tensors) {
      objects.append(checked(THPVariable_Wrap(tensor)));
    }
    return objects;
  }

  pybind11::tuple result_metadata() const {
    pybind11::list all;
    for (size_t i = 0; i < num_outputs(); ++i) {
      if (!task_should_compute_output(i)) {
        all.append(pybind11::none());
        continue;
      }
      auto options = next_edge(i).function->input_metadata(next_edge(i).input_nr).options();
      pybind11::list sizes;
      for (const c10::SymInt& size : result_sizes_[i]) {
        sizes.append(checked(to_python(size)));
      }
      all.append(pybind11::make_tuple(
          pybind11::module_::import("torch").attr("strided"), checked(to_python(options.device())),
          checked(dtype_to_python(static_cast<int64_t>(options.dtype().toScalarType()))), sizes));
    }
    return all;
  }

  mutable std::vector<std::vector<c10::SymInt>> result_sizes_;
};

}  // namespace shim
