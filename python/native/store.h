/* What the bindings of the store and of training share. */
#ifndef SV_PYTHON_NATIVE_STORE_H
#define SV_PYTHON_NATIVE_STORE_H

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>

#include "python/native/native.h"

using Tensor = Part<struct sv_tensor>;

/* The Python task that holds this keeps the arrays alive. */
struct Task {
    nb::object owner;
    Member *member;
    struct sv_task *task = nullptr;

    explicit Task(Member &poster) : owner(nb::find(poster)), member(&poster)
    {
    }
    Task(const Task &) = delete;
    ~Task()
    {
        member->clean_up([&] { sv_task_free(task); });
    }

    bool test() const
    {
        int status = member->attempt([&] { return sv_task_test(task); });
        check(status != SV_EAGAIN ? status : SV_OK);
        return status == SV_OK;
    }

    std::vector<uint64_t> versions(size_t count) const
    {
        std::vector<uint64_t> found(count);
        member->run([&] {
            for (size_t i = 0; i < count; i++)
                found[i] = sv_task_version(task, i);
            return SV_OK;
        });
        return found;
    }
};

using Started = std::unique_ptr<Task>;

/* kind, update, states, nesterov, lr, weight_decay, momentum, dampening, beta1, beta2 and eps */
using Optimizer =
    std::tuple<int, std::string, int, bool, double, double, double, double, double, double, double>;

/* It points into what is given. */
struct sv_optimizer read_optimizer(const Optimizer &given);

void bind_training(nb::module_ &module, nb::class_<Member> &member);

#endif
