/* Tensors, sets, groups and their tasks. */
#include "python/native/store.h"

using namespace nb::literals;

namespace
{

using Sizes = std::optional<std::vector<uint64_t>>;
using Set = Counted<struct sv_set, sv_set_ref, sv_set_unref>;

/* Closing may come while other threads are in calls on the group, so the last of them frees it. The
 * counts are guarded by the GIL. */
struct Group : Part<struct sv_group> {
    using Part::Part;
    int calls = 0;
    bool closed = false;
};

/* A call's use of a group, or of none. */
struct GroupUse {
    Member &member;
    Group *group;
    struct sv_group *pointer = nullptr;

    GroupUse(Member &user, Group *used) : member(user), group(used)
    {
        if (group == nullptr)
            return;
        pointer = group->of(member);
        if (pointer == nullptr)
            raise_own(SV_ECLOSED, "the group has been closed");
        group->calls++;
    }
    GroupUse(const GroupUse &) = delete;
    ~GroupUse()
    {
        if (group == nullptr || --group->calls > 0 || !group->closed)
            return;
        group->pointer = nullptr;
        member.clean_up([&] { sv_group_close(pointer); });
    }
};

template <typename Type> Type *or_null(const Part<Type> *part, const Member &user)
{
    return part != nullptr ? part->of(user) : nullptr;
}

Tensor open_tensor(Member &self, const char *name, const Sizes &shape, int dtype, int keep,
                   const Ranks &writers, const Set *set, const std::optional<Optimizer> &optimizer)
{
    struct sv_optimizer read = optimizer ? read_optimizer(*optimizer) : sv_optimizer{};
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    opts.dtype = sv_dtype(dtype);
    opts.axes = count_of(shape);
    opts.shape = data_or_null(shape);
    opts.keep = keep;
    opts.writer_count = count_of(writers);
    opts.writers = data_or_null(writers);
    opts.set = or_null(set, self);
    opts.optimizer = optimizer ? &read : nullptr;
    struct sv_tensor *tensor = nullptr;
    Opening opening;
    self.run([&] { return sv_tensor_open(self.worker(), name, shape ? &opts : nullptr, &tensor); });
    return { self, tensor };
}

/* name, shape, dtype, size in bytes, keep, writers, and whether it has an optimizer */
nb::tuple describe_tensor(Member &self, const Tensor &given)
{
    const auto *tensor = given.of(self);
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    self.run([&] { return sv_tensor_describe(tensor, &opts); });
    Ranks writers;
    if (opts.writers != nullptr)
        writers.emplace(opts.writers, opts.writers + opts.writer_count);
    return nb::make_tuple(nb::bytes(sv_tensor_name(tensor)),
                          std::vector<uint64_t>(opts.shape, opts.shape + opts.axes),
                          int(opts.dtype), sv_tensor_bytes(tensor), opts.keep, writers,
                          opts.optimizer != nullptr);
}

std::vector<Tensor> list_tensors(Member &self, const Set *set)
{
    std::vector<struct sv_tensor *> tensors;
    size_t count = 0;
    Opening opening;
    do {
        tensors.resize(count);
        self.run([&] {
            return sv_node_tensors(self.worker(), or_null(set, self), tensors.data(),
                                   tensors.size(), &count);
        });
    } while (count > tensors.size());
    std::vector<Tensor> found;
    for (size_t i = 0; i < count; i++)
        found.emplace_back(self, tensors[i]);
    return found;
}

Set open_set(Member &self, const char *name, std::optional<int> keep, const Ranks &writers,
             uint64_t lease_ms)
{
    struct sv_set_opts opts = { sizeof(opts), keep.value_or(0), count_of(writers),
                                data_or_null(writers), lease_ms };
    struct sv_set *set = nullptr;
    Opening opening;
    self.run([&] { return sv_set_open(self.worker(), name, keep ? &opts : nullptr, &set); });
    return { self, set };
}

uint64_t acquire(Member &self, const Set &set, Group *group, uint64_t newer_than,
                 uint64_t timeout_ms)
{
    uint64_t version = 0;
    GroupUse use(self, group);
    self.run([&] {
        return sv_set_acquire(set.of(self), use.pointer, newer_than, timeout_ms, &version);
    });
    return version;
}

/* tensor, op, in, its layout, out, its layout, version, wire dtype, whether it assigns, and whether
 * it is ordered */
using Item =
    std::tuple<Tensor, int, std::optional<Buffer *>, std::optional<Layout *>,
               std::optional<Buffer *>, std::optional<Layout *>, uint64_t, int, bool, bool>;

Started post(Member &self, const std::vector<Item> &given, Handle stream)
{
    std::vector<struct sv_item> items;
    items.reserve(given.size());
    for (const auto &[tensor, op, in, in_layout, out, out_layout, version, wire_dtype, assigns,
                      ordered] : given) {
        struct sv_item &item = items.emplace_back(sv_item SV_ITEM_INIT);
        item.tensor = tensor.of(self);
        item.action = !in ? SV_PULL : out ? SV_PUSH_PULL : assigns ? SV_ASSIGN : SV_PUSH;
        item.op = sv_op(op);
        item.version = version;
        item.wire_dtype = wire_dtype;
        item.ordered = ordered;
        item.in_layout = in_layout ? (*in_layout)->layout : nullptr;
        item.out_layout = out_layout ? (*out_layout)->layout : nullptr;
        auto describe = [&](const Buffer &buffer, uint64_t &bytes, int &dtype) {
            bytes = buffer.bytes;
            dtype = buffer.dtype;
            item.memory = buffer.gpu != SV_UNSET ? SV_MEMORY_GPU : item.memory;
            return buffer.data;
        };
        item.in = in ? describe(**in, item.in_bytes, item.in_dtype) : nullptr;
        item.out = out ? describe(**out, item.out_bytes, item.out_dtype) : nullptr;
    }
    Started started = std::make_unique<Task>(self);
    self.run([&] {
        return sv_post(self.worker(), items.data(), items.size(), from_handle<void>(stream),
                       &started->task);
    });
    return started;
}

/* handle, size and index */
nb::tuple open_group(Member &self, const Ranks &ranks)
{
    struct sv_group *group = nullptr;
    self.run(
        [&] { return sv_group_open(self.worker(), data_or_null(ranks), count_of(ranks), &group); });
    return nb::make_tuple(Group(self, group), sv_group_size(group), sv_group_index(group));
}

void abort_group(Member &self, Group &group)
{
    GroupUse use(self, &group);
    self.run([&] { return sv_group_abort(use.pointer), SV_OK; });
}

void set_group_timeout(Member &self, Group &group, uint64_t timeout_ms)
{
    GroupUse use(self, &group);
    self.run([&] { return sv_group_set_timeout(use.pointer, timeout_ms), SV_OK; });
}

void close_group(Member &self, Group &group)
{
    GroupUse use(self, &group);
    group.closed = true;
    abort_group(self, group);
}

Handle group_stream(Member &self, Group &group)
{
    void *stream = nullptr;
    GroupUse use(self, &group);
    self.run([&] { return sv_group_stream(use.pointer, &stream); });
    return to_handle(stream);
}

struct sv_collective collective_of(int kind, int op, uint64_t count, const Buffer *in,
                                   const Buffer *out, Handle stream)
{
    struct sv_collective collective = SV_COLLECTIVE_INIT;
    collective.kind = sv_collective_kind(kind);
    collective.op = sv_op(op);
    collective.count = count;
    collective.in = in != nullptr ? in->data : nullptr;
    collective.out = out != nullptr ? out->data : nullptr;
    collective.stream = from_handle<void>(stream);
    if (const Buffer *either = in != nullptr ? in : out; either != nullptr) {
        collective.dtype = either->dtype;
        collective.memory = either->memory();
    }
    return collective;
}

Started post_collective(Member &self, Group &group, int kind, int op, int peer, uint64_t count,
                        const Buffer *in, const Buffer *out, const Sizes &in_counts,
                        const Sizes &out_counts, Handle stream, uint64_t tag, int ends_on)
{
    struct sv_collective collective = collective_of(kind, op, count, in, out, stream);
    collective.peer = peer;
    collective.tag = tag;
    collective.ends_on = sv_ends_on(ends_on);
    collective.in_counts = data_or_null(in_counts);
    collective.out_counts = data_or_null(out_counts);
    Started started = std::make_unique<Task>(self);
    GroupUse use(self, &group);
    self.run([&] { return sv_group_post(use.pointer, &collective, &started->task); });
    return started;
}

/* Post, wait and free in one call, for host memory. So the task has ended when this returns or
 * raises. */
void all_reduce_now(Member &self, Group &group, int op, const Buffer &buffer, uint64_t timeout_ms)
{
    struct sv_collective collective =
        collective_of(SV_ALL_REDUCE, op, buffer.size, &buffer, &buffer, 0);
    GroupUse use(self, &group);
    self.run([&] {
        struct sv_task *task = nullptr;
        int status = sv_group_post(use.pointer, &collective, &task);
        status = status == SV_OK ? sv_task_wait(task, timeout_ms) : status;
        sv_task_free(task);
        return status;
    });
}

/* Whether each task has succeeded or failed, or nothing while it runs. It lets go of the GIL only
 * once, also to free the tasks that have been dropped since an earlier review saw them end. */
std::vector<std::optional<bool>> review(Member &self, const std::vector<Task *> &tasks)
{
    std::vector<std::optional<bool>> found(tasks.size());
    std::vector<struct sv_task *> spent = std::exchange(self.spent, {});
    self.run([&] {
        for (struct sv_task *task : spent)
            sv_task_free(task);
        for (size_t i = 0; i < tasks.size(); i++)
            if (int status = sv_task_test(tasks[i]->task); status != SV_EAGAIN)
                found[i] = status == SV_OK;
        return SV_OK;
    });
    for (size_t i = 0; i < tasks.size(); i++)
        tasks[i]->is_spent = found[i].has_value();
    return found;
}

} // namespace

void bind_store(nb::module_ &module, nb::class_<Member> &member)
{
    nb::class_<Tensor>(module, "Tensor").def_prop_ro("address", [](const Tensor &self) {
        return to_handle(self.pointer);
    });
    nb::class_<Set>(module, "Set");     // NOLINT(bugprone-unused-raii)
    nb::class_<Group>(module, "Group"); // NOLINT(bugprone-unused-raii)
    nb::class_<Task>(module, "Task")
        .def("test", &Task::test)
        .def("versions", &Task::versions)
        .def("sender", &Task::sender)
        .def("metadata",
             [](Task &self) {
                 const char *text = nullptr;
                 self.member->run([&] { return text = sv_task_metadata(self.task), SV_OK; });
                 return nb::bytes(text != nullptr ? text : "null");
             })
        .def("wait",
             [](Task &self, uint64_t timeout_ms) {
                 self.member->run([&] { return sv_task_wait(self.task, timeout_ms); });
             })
        .def("wait_stream",
             [](Task &self, Handle stream) {
                 self.member->run(
                     [&] { return sv_task_wait_stream(self.task, from_handle<void>(stream)); });
             })
        .def("on_end",
             [](Task &self, Handle number) {
                 self.member->run([&] {
                     return sv_task_on_end(self.task, make_due, from_handle<void>(number));
                 });
             })
        .def("stop",
             [](Task &self) {
                 self.member->attempt(
                     [&] {
                         sv_task_cancel(self.task);
                         return sv_task_wait(self.task, SV_WAIT_FOREVER);
                     },
                     false);
             })
        .def("cancel", [](Task &self) {
            self.member->run([&] { return sv_task_cancel(self.task), SV_OK; });
        });
    member
        .def("open_tensor", open_tensor, "name"_a, "shape"_a.none(), "dtype"_a, "keep"_a,
             "writers"_a.none(), "set"_a.none(), "optimizer"_a.none())
        .def("describe_tensor", describe_tensor)
        .def("list_tensors", list_tensors, "set"_a.none())
        .def("open_set", open_set, "name"_a, "keep"_a.none(), "writers"_a.none(), "lease_ms"_a)
        .def("acquire", acquire, "set"_a, "group"_a.none(), "newer_than"_a, "timeout_ms"_a)
        .def("release",
             [](Member &self, const Set &set) {
                 self.run([&] { return sv_set_release(set.of(self)), SV_OK; });
             })
        .def("delete_tensor",
             [](Member &self, const Tensor &tensor) {
                 self.run([&] { return sv_tensor_delete(tensor.of(self)); });
             })
        .def("delete_set",
             [](Member &self, const Set &set) {
                 self.run([&] { return sv_set_delete(set.of(self)); });
             })
        .def("delete_key",
             [](Member &self, const char *key) {
                 self.run([&] { return sv_node_delete(self.worker(), key); });
             })
        .def("post", post)
        .def("open_group", open_group, "ranks"_a.none())
        .def("abort_group", abort_group)
        .def("set_group_timeout", set_group_timeout)
        .def("close_group", close_group)
        .def("group_stream", group_stream)
        .def("review", review)
        .def("all_reduce_now", all_reduce_now)
        .def("post_collective", post_collective, "group"_a, "kind"_a, "op"_a, "peer"_a, "count"_a,
             "source"_a.none(), "out"_a.none(), "in_counts"_a.none(), "out_counts"_a.none(),
             "stream"_a, "tag"_a, "ends_on"_a);
    bind_training(module, member);
}
