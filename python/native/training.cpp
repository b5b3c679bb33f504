/* Optimizers and checkpoints. */
#include "python/native/store.h"

using namespace nb::literals;

struct sv_optimizer read_optimizer(const Optimizer &given)
{
    const auto &[kind, update, states, nesterov, lr, weight_decay, momentum, dampening, beta1,
                 beta2, eps] = given;
    return { sizeof(struct sv_optimizer),
             sv_optimizer_kind(kind),
             nesterov,
             lr,
             weight_decay,
             momentum,
             dampening,
             beta1,
             beta2,
             eps,
             update.c_str(),
             states };
}

namespace
{

Optimizer get_optimizer(Member &self, const Tensor &tensor)
{
    struct sv_optimizer found = SV_SGD_INIT;
    self.run([&] { return sv_tensor_optimizer(tensor.of(self), &found); });
    return { found.kind,     found.update != nullptr ? found.update : "",
             found.states,   found.nesterov != 0,
             found.lr,       found.weight_decay,
             found.momentum, found.dampening,
             found.beta1,    found.beta2,
             found.eps };
}

void tune(Member &self, const Tensor &tensor, const Optimizer &given)
{
    struct sv_optimizer optimizer = read_optimizer(given);
    self.run([&] { return sv_tensor_tune(tensor.of(self), &optimizer); });
}

uint64_t get_steps(Member &self, const Tensor &tensor)
{
    uint64_t steps = 0;
    self.run([&] { return sv_tensor_steps(tensor.of(self), &steps); });
    return steps;
}

void set_steps(Member &self, const Tensor &tensor, uint64_t steps)
{
    self.run([&] { return sv_tensor_set_steps(tensor.of(self), steps); });
}

Tensor open_state(Member &self, const Tensor &tensor, const char *name)
{
    struct sv_tensor *state = nullptr;
    self.run([&] { return sv_tensor_state(tensor.of(self), name, &state); });
    return { self, state };
}

/* Without metadata, it is a load. */
Started checkpoint(Member &self, const nb::bytes &folder, const char *prefix,
                   const std::optional<std::string> &metadata)
{
    struct sv_checkpoint_opts opts = { sizeof(opts), prefix,
                                       metadata ? metadata->c_str() : nullptr };
    const char *path = folder.c_str();
    Started started = std::make_unique<Task>(self);
    self.run([&] {
        return (metadata ? sv_node_save : sv_node_load)(self.worker(), path, &opts, &started->task);
    });
    return started;
}

nb::bytes describe_checkpoint(const nb::bytes &folder)
{
    const char *path = folder.c_str();
    char *text = nullptr;
    int status;
    {
        Released released;
        status = sv_checkpoint_describe(path, &text);
    }
    check(status);
    return nb::bytes(std::unique_ptr<char, void (*)(void *)>(text, free).get());
}

} // namespace

void bind_training(nb::module_ &module, nb::class_<Member> &member)
{
    member.def("optimizer", get_optimizer)
        .def("tune", tune)
        .def("steps", get_steps)
        .def("set_steps", set_steps)
        .def("open_state", open_state)
        .def("checkpoint", checkpoint, "folder"_a, "prefix"_a, "metadata"_a.none());
    module.def("describe_checkpoint", describe_checkpoint);
}
