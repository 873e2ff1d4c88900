// The one autograd node of a composite op. It holds what the nodes of the parts would have saved, and calls back
// into Cython. The GIL guards its fields.
#pragma once

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "shim/graph.h"

namespace shim {

class CompositeNode;

// Returns 0, or -1 with a Python error.
inline int (*composite_backward)(PyObject* history, Tensors& grads, Tensors& results) = nullptr;
// Returns compiled autograd's `ctx` as a new reference, or null with a Python error. Fills `saved` with DTensors.
inline PyObject* (*composite_context)(PyObject* history, Tensors& saved) = nullptr;

class CompositeNode final : public TraceableNode {
 public:
  static constexpr const char* label = "CompositeBackward";

  // `link` is a field of `history`, which points to this node for as long as it lives.
  CompositeNode(autograd::edge_list&& edges, uint64_t sequence_nr, PyObject* history, CompositeNode** link)
      : TraceableNode(sequence_nr, std::move(edges)), history_(Py_NewRef(history)), link_(link) {
    *link_ = this;
  }

  ~CompositeNode() override {
    if (Py_IsInitialized()) {
      HoldGil gil;
      *link_ = nullptr;
      Py_DECREF(history_);
    }
  }

  std::string name() const override { return label; }

  // `source` is the DTensor that the value is, or is a view of. Writing to it makes the backward raise.
  // Either may be undefined.
  void save(const at::Tensor& local, const at::Tensor& source) {
    saved_ = saved_ ? saved_ : std::make_shared<std::vector<Saved>>();
    saved_->push_back({local, autograd::SavedVariable(source, /*is_output=*/false)});
    has_saved_ = true;
  }

  void share_saved(const CompositeNode& other) { saved_ = other.saved_, has_saved_ = other.has_saved_; }

  // Raises as the nodes of the parts would.
  void unpack(Tensors& locals, Tensors& sources) const {
    if (has_saved_) {
      TORCH_CHECK(saved_ && !saved_->empty(), autograd::ERR_BACKWARD_TWICE);
      for (const Saved& saved : *saved_) {
        locals.push_back(saved.local);
        sources.push_back(saved.source.unpack());
      }
    }
  }

  void will_release_variables() override { is_last_run_ = true; }

  // So that each saved tensor is freed after its last use, as it is with a node for each part.
  void release_if_last_run() {
    if (is_last_run_ && saved_) {
      // Freeing a tensor may hand the GIL over, so the fields are emptied first.
      std::vector<Saved> dropped = std::exchange(*saved_, {});
      release_variables();
    }
  }

  // Only this node's share, since torch also calls this when it frees a node.
  void release_variables() override {
    if (!released_.exchange(true) && Py_IsInitialized()) {
      HoldGil gil;
      auto dropped = std::make_pair(std::exchange(saved_, nullptr), std::exchange(traced_, {}));
    }
  }

  Tensors apply(Tensors&& grads) override {
    Tensors results(num_outputs());
    HoldGil gil;
    if (composite_backward(history_, grads, results) < 0) {
      throw_python_error();
    }
    return results;
  }

  at::Tensor zeros_for_gradient() const { return input_metadata(0).zeros_like(); }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override {
    HoldGil gil;
    traced_.clear();
    pybind11::object context = checked(composite_context(history_, traced_));
    args.collect(static_cast<int64_t>(PyObject_Hash(context.attr("structure").ptr())));
    collect_for_tracing(args, std::move(context));
    args.collect(traced_);
    for (size_t i = 0; i < num_outputs(); ++i) {
      args.collect(task_should_compute_output(i));
    }
  }

  Tensors apply_with_saved(const Tensors& grads, torch::dynamo::autograd::SwapSavedVariables& swap) override {
    HoldGil gil;
    Tensors unused;
    return trace(swap, grads, traced_, checked(composite_context(history_, unused)));
  }

 private:
  struct Saved {
    at::Tensor local;
    autograd::SavedVariable source;
  };

  PyObject* history_;
  CompositeNode** link_;
  std::shared_ptr<std::vector<Saved>> saved_;
  mutable Tensors traced_;  // the saved DTensors that compiled autograd has been given
  bool has_saved_ = false;
  std::atomic<bool> is_last_run_ = false, released_ = false;
};

inline void register_composite_node_type() { register_node_type<CompositeNode>(); }

inline PendingNode composite_node(autograd::edge_list edges, uint64_t sequence_nr, PyObject* history,
                                  CompositeNode** link) {
  return {make_node<CompositeNode>(std::move(edges), sequence_nr, history, link)};
}

// The leaf that the edge leads to, if no hook will run as it takes its gradient. Otherwise undefined.
inline at::Tensor leaf_without_hooks(const autograd::Edge& edge) {
  auto* node = dynamic_cast<autograd::AccumulateGrad*>(edge.function.get());
  const bool is_quiet = node && node->pre_hooks().empty() && node->post_hooks().empty() &&
                        node->tensor_pre_hooks().empty() && !node->tensor_post_acc_grad_hooks();
  return is_quiet ? node->variable : at::Tensor();
}

inline at::Tensor gradient_of(const at::Tensor& leaf) { return leaf.mutable_grad(); }

inline uint64_t sequence_nr_of(const autograd::Edge& edge) { return edge.function->sequence_nr(); }

inline void share_version(const at::Tensor& view, const at::Tensor& base) {
  view.unsafeGetTensorImpl()->set_version_counter(base.unsafeGetTensorImpl()->version_counter());
}

// Autograd learns that the result is a view, but gives it no node.
inline void call_view_op(const c10::OperatorHandle& op, std::vector<c10::IValue>* stack) {
  at::AutoDispatchBelowAutograd below;
  op.callBoxed(stack);
}

}  // namespace shim
