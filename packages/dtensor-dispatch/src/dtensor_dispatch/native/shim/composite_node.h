// The one autograd node of a composite op. It holds what the nodes of the parts would have saved, and calls back
// into Cython. The GIL guards its fields.
#pragma once

#include <torch/csrc/autograd/saved_variable.h>

#include "graph.h"

namespace shim {

class CompositeNode;

// Returns 0, or -1 with a Python error.
inline int (*composite_backward)(PyObject* history, CompositeNode* node, Tensors& grads, Tensors& results) = nullptr;
// Returns compiled autograd's `ctx` as a new reference, or null with a Python error. Fills `saved` with DTensors.
inline PyObject* (*composite_context)(PyObject* history, CompositeNode* node, Tensors& saved) = nullptr;

class CompositeNode final : public TraceableNode {
 public:
  static constexpr const char* label = "CompositeBackward";

  CompositeNode(autograd::edge_list&& edges, PyObject* history)
      : TraceableNode(std::move(edges)), history_(Py_NewRef(history)) {}

  ~CompositeNode() override {
    if (Py_IsInitialized()) {
      HoldGil gil;
      Py_DECREF(history_);
    }
  }

  std::string name() const override { return label; }

  // `source` is the DTensor that `local` is, or is a view of, or null. Writing to it makes the backward raise.
  void save(const at::Tensor& local, const at::Tensor* source) {
    saved_.push_back({local, source ? autograd::SavedVariable(*source, /*is_output=*/false) : autograd::SavedVariable()});
    has_saved_ = true;
  }

  // Raises as the nodes of the parts would. A source is undefined where there is none.
  void unpack(Tensors& locals, Tensors& sources) const {
    TORCH_CHECK(!has_saved_ || !released_, autograd::ERR_BACKWARD_TWICE);
    for (const Saved& saved : saved_) {
      locals.push_back(saved.local);
      sources.push_back(saved.source.unpack());
    }
  }

  void will_release_variables() override { is_last_run_ = true; }

  // So that each saved tensor is freed after its last use, as it is with a node for each part.
  void release_if_last_run() {
    if (is_last_run_) {
      release_variables();
    }
  }

  void release_variables() override {
    if (!released_ && Py_IsInitialized()) {
      HoldGil gil;
      released_ = true;
      // Freeing a tensor may hand the GIL over, so the fields are emptied first.
      auto dropped = std::make_pair(std::exchange(saved_, {}), std::exchange(traced_, {}));
    }
  }

  Tensors apply(Tensors&& grads) override {
    Tensors results(num_outputs());
    HoldGil gil;
    if (composite_backward(history_, this, grads, results) < 0) {
      throw_python_error();
    }
    return results;
  }

  at::Tensor zeros_for_gradient() const { return input_metadata(0).zeros_like(); }

  // The next two put a saved DTensor back in the graph, for a backward that is itself recorded.
  void link_to_edge(const at::Tensor& saved, size_t edge) { autograd::impl::set_gradient_edge(saved, next_edge(edge)); }

  // As one more result of this node. `input` is at most the number of those that it has.
  void link_to_self(const at::Tensor& saved, uint32_t input) {
    if (input == num_inputs()) {
      add_input_metadata(saved);
    }
    autograd::impl::set_gradient_edge(saved, {getptr(), input});
  }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override {
    HoldGil gil;
    traced_.clear();
    collect_for_tracing(args, checked(composite_context(history_, const_cast<CompositeNode*>(this), traced_)));
    args.collect(traced_);
    for (size_t i = 0; i < num_outputs(); ++i) {
      args.collect(task_should_compute_output(i));
    }
  }

  Tensors apply_with_saved(const Tensors& grads, torch::dynamo::autograd::SwapSavedVariables& swap) override {
    HoldGil gil;
    Tensors unused;
    return trace(swap, grads, traced_, checked(composite_context(history_, this, unused)));
  }

 private:
  struct Saved {
    at::Tensor local;
    autograd::SavedVariable source;
  };

  PyObject* history_;
  std::vector<Saved> saved_;
  mutable Tensors traced_;  // the saved DTensors that compiled autograd has been given
  bool has_saved_ = false;
  std::atomic<bool> is_last_run_ = false, released_ = false;
};

inline void register_composite_node_type() { register_node_type<CompositeNode>(); }

inline CompositeNode* make_composite_node(PendingNode& pending, autograd::edge_list& edges, PyObject* history) {
  pending.node = make_node<CompositeNode>(std::move(edges), history);
  return static_cast<CompositeNode*>(pending.node.get());
}

inline void share_version(const at::Tensor& view, const at::Tensor& base) {
  view.unsafeGetTensorImpl()->set_version_counter(base.unsafeGetTensorImpl()->version_counter());
}

}  // namespace shim
