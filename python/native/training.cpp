/* Optimizers, checkpoints and restarts. */
#include <xxhash.h>
#ifdef SV_XXH_DISPATCH
#include <xxh_x86dispatch.h>
#endif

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
             states,
             0 };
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

/* Start a save, or without metadata a load. */
Started start(Member &self, const nb::bytes &folder, const std::optional<std::string> &metadata,
              struct sv_checkpoint_opts opts)
{
    opts.metadata = metadata ? metadata->c_str() : nullptr;
    const char *path = folder.c_str();
    Started started = std::make_unique<Task>(self);
    self.run([&] {
        return (metadata ? sv_node_save : sv_node_load)(self.worker(), path, &opts, &started->task);
    });
    return started;
}

Started checkpoint(Member &self, const nb::bytes &folder, const char *prefix,
                   const std::optional<std::string> &metadata)
{
    struct sv_checkpoint_opts opts = SV_CHECKPOINT_OPTS_INIT;
    opts.prefix = prefix;
    return start(self, folder, metadata, opts);
}

struct Windows {
    struct sv_windows *windows = nullptr;

    explicit Windows(int count)
    {
        check(sv_windows_open(count, &windows));
    }
    Windows(const Windows &) = delete;
    ~Windows()
    {
        sv_windows_close(windows);
    }

    void close()
    {
        struct sv_windows *closing = std::exchange(windows, nullptr);
        Released released;
        sv_windows_close(closing);
    }
};

/* The stored tensor or None, and the saved tensor's name, shape and first element. */
using Piece = std::tuple<const Tensor *, std::string, std::vector<uint64_t>, uint64_t>;

Started checkpoint_window(Member &self, const nb::bytes &folder, const Windows &windows,
                          const std::vector<Piece> &given,
                          const std::optional<std::string> &metadata, uint64_t generation)
{
    std::vector<struct sv_checkpoint_piece> pieces;
    pieces.reserve(given.size());
    for (const auto &[tensor, name, shape, first] : given)
        pieces.push_back({ tensor != nullptr ? tensor->of(self) : nullptr, name.c_str(),
                           int(shape.size()), shape.data(), first });
    struct sv_checkpoint_opts opts = SV_CHECKPOINT_OPTS_INIT;
    opts.generation = generation;
    opts.windows = windows.windows;
    opts.pieces = pieces.data();
    opts.piece_count = pieces.size();
    return start(self, folder, metadata, opts);
}

uint64_t checksum(const Buffer &buffer, uint64_t seed)
{
    if (buffer.gpu != SV_UNSET)
        throw Misuse("a checksum needs host memory");
    Released released;
    return XXH3_64bits_withSeed(buffer.data, buffer.bytes, seed);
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
        .def("mark_failed",
             [](Member &self) {
                 if (self.node != nullptr)
                     self.clean_up([&] { sv_node_mark_failed(self.node); });
             })
        .def("tune", tune)
        .def("steps", get_steps)
        .def("set_steps", set_steps)
        .def("open_state", open_state)
        .def("checkpoint", checkpoint, "folder"_a, "prefix"_a, "metadata"_a.none())
        .def("checkpoint_window", checkpoint_window, "folder"_a, "windows"_a, "pieces"_a,
             "metadata"_a.none(), "generation"_a);
    nb::class_<Windows>(module, "Windows").def(nb::init<int>()).def("close", &Windows::close);
    module.def("checksum", checksum);
    module.def("describe_checkpoint", describe_checkpoint);
}
