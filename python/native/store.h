/* What the bindings of the store and of training share. */
#ifndef SV_PYTHON_NATIVE_STORE_H
#define SV_PYTHON_NATIVE_STORE_H

#include <functional>
#include <memory>

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>

#include "python/native/native.h"

/* Marks a call that opens or lists handles. Such a call may return a handle that another thread
 * deletes meanwhile, so while one runs, the references that Python drops are kept. The GIL guards
 * this. */
struct Opening {
    static inline int count;

    Opening()
    {
        count++;
    }
    Opening(const Opening &) = delete;
    ~Opening()
    {
        count--;
        drop_kept();
    }
    static std::vector<std::function<void()>> &kept()
    {
        static auto *drops = new std::vector<std::function<void()>>; /* it outlives Python */
        return *drops;
    }
    static void drop_kept()
    {
        while (count == 0 && !kept().empty()) {
            std::function<void()> drop = std::move(kept().back());
            kept().pop_back();
            drop();
        }
    }
};

/* A tensor or set with a reference of its own, so that it can be called after it is deleted. */
template <typename Type, void (*Ref)(Type *), void (*Unref)(Type *)> struct Counted : Part<Type> {
    std::shared_ptr<Type> reference;

    Counted(Member &whole, Type *part) : Part<Type>(whole, part)
    {
        whole.attempt([&] { return Ref(part), SV_OK; }, false);
        reference.reset(part, [&whole, owner = this->owner](Type *held) {
            Opening::kept().emplace_back(
                [&whole, owner, held] { whole.clean_up([&] { Unref(held); }); });
            Opening::drop_kept();
        });
    }
};

using Tensor = Counted<struct sv_tensor, sv_tensor_ref, sv_tensor_unref>;

/* The Python task that holds this keeps the arrays alive. */
struct Task {
    nb::object owner;
    Member *member;
    struct sv_task *task = nullptr;
    bool is_spent = false; /* `review` has seen it end, and a later one will free it */

    explicit Task(Member &poster) : owner(nb::find(poster)), member(&poster)
    {
    }
    Task(const Task &) = delete;
    ~Task()
    {
        if (is_spent)
            member->spent.push_back(task);
        else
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

    int sender() const
    {
        int found = SV_UNSET;
        member->run([&] {
            found = sv_task_sender(task);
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
