/* The Python package's way into the C API. The classes that users see are written in Python.
 *
 * Every call that may block, or take a lock of the library's, lets go of the GIL.
 *
 * A member outlives all that points into it, because tasks, channels and arrays hold a reference.
 * Closing only leaves the job. It interrupts the calls of other threads, and the last call to end
 * does the leaving; from then on every call is refused here. */
#ifndef SV_PYTHON_NATIVE_NATIVE_H
#define SV_PYTHON_NATIVE_NATIVE_H

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <shardvan.h>
#include <unistd.h>

namespace nb = nanobind;

/* Throw the exception for a status and this thread's last error, or for a text of our own. */
[[noreturn]] void raise_last(int status);
[[noreturn]] void raise_own(int status, const std::string &text);

/* Becomes shardvan.Invalid, and can be thrown without the GIL. */
struct Misuse : std::logic_error {
    using std::logic_error::logic_error;
};

inline void check(int status)
{
    if (status != SV_OK)
        raise_last(status);
}

/* Run a call that may ask for the GIL. An interpreter that is ending unwinds such a thread by
 * force, which C++ does not survive, so the thread sleeps until the process ends. The call must
 * hold no Python objects. */
template <typename Call> auto or_sleep(Call &&call)
{
    try {
        return call();
    } catch (...) {
        while (!std::current_exception())
            pause();
        throw;
    }
}

/* Releases the GIL for as long as it lives. */
struct Released {
    static inline thread_local PyThreadState *state;

    Released()
    {
        state = PyEval_SaveThread();
    }
    Released(const Released &) = delete;
    ~Released()
    {
        retake();
    }
    static void retake()
    {
        or_sleep([] { PyEval_RestoreThread(state); });
    }
};

/* An array that has been borrowed from NumPy, PyTorch or any other exporter. */
struct Buffer {
    void *data = nullptr;
    std::vector<int64_t> shape;
    size_t size = 1, bytes = 0;
    enum sv_dtype dtype = SV_UINT8;
    int gpu = SV_UNSET;         /* for host memory */
    nb::ndarray<nb::ro> array;  /* what keeps the memory, unless it is PyTorch's */
    nb::object tensor, storage; /* the storage is held too, since a tensor can be given another */

    enum sv_memory memory() const
    {
        return gpu == SV_UNSET ? SV_MEMORY_HOST : SV_MEMORY_GPU;
    }
};

struct Layout {
    struct sv_layout *layout = nullptr;
    Layout() = default;
    Layout(const Layout &) = delete;
    ~Layout()
    {
        sv_layout_free(layout);
    }
};

/* A worker's node, a server or a scheduler. All but the three pointers is guarded by the GIL. */
struct Member {
    struct sv_node *node = nullptr;
    struct sv_server *server = nullptr;
    struct sv_scheduler *scheduler = nullptr;
    int calls = 0;
    bool closed = false, left = false;
    std::vector<struct sv_task *> spent; /* for `review` to free, unless leaving does */
    const pid_t pid;

    static void watch_forks(); /* once, before the first member is made */
    Member();
    Member(const Member &) = delete;
    ~Member();
    bool is_inherited() const;      /* whether this is a forked child, which must not use it */
    bool is_called_here() const;    /* whether this thread's signal handler interrupts a call */
    struct sv_node *worker() const; /* needs no GIL */
    void close();
    void end_embedded() const;
    void leave_if_idle();

    /* Run a C call without the GIL. Its waits end early on a signal, or if the member closes. */
    template <typename Call> int attempt(Call &&call, bool interruptible = true)
    {
        CallScope scope(this, interruptible);
        int status;
        {
            Released released;
            status = call();
        }
        scope.finish(status);
        return status;
    }

    template <typename Call> void run(Call &&call)
    {
        check(attempt(call));
    }

    /* For destructors: free a part of the member, unless closing the member does that. */
    template <typename Call> void clean_up(Call &&call)
    {
        if (closed || is_inherited())
            return;
        nb::error_scope pending;
        attempt([&] { return call(), SV_OK; }, false);
    }

  private:
    /* One call on the member, from start to end. A signal's handler may nest another inside it. */
    struct CallScope {
        static thread_local const CallScope *innermost;
        Member *member;
        const CallScope *outer;
        bool interruptible;
        CallScope(Member *called, bool may_interrupt);
        ~CallScope();
        void finish(int status) const;
        static void watch(const CallScope *scope);
    };
};

/* A tensor, set or group of the C API's, which lives as long as its member. */
template <typename Type> struct Part {
    nb::object owner;
    const Member *member;
    Type *pointer;

    Part(const Member &whole, Type *part) : owner(nb::find(whole)), member(&whole), pointer(part)
    {
    }
    Type *of(const Member &user) const
    {
        if (&user != member)
            throw Misuse("a tensor, set or group belongs to another node");
        return pointer;
    }
};

using Ranks = std::optional<std::vector<int>>; /* none stands for all */

/* An address, or a CUDA stream. */
using Handle = uintptr_t;

template <typename Type> Type *from_handle(Handle handle)
{
    return reinterpret_cast<Type *>(handle); // NOLINT(performance-no-int-to-ptr)
}

inline Handle to_handle(const void *pointer)
{
    return reinterpret_cast<Handle>(pointer);
}

template <typename Type> const Type *data_or_null(const std::optional<std::vector<Type>> &list)
{
    static const Type none{};
    return !list ? nullptr : list->empty() ? &none : list->data();
}

template <typename Type> int count_of(const std::optional<std::vector<Type>> &list)
{
    return list ? int(list->size()) : 0;
}

/* Bytes as a NumPy array or a PyTorch tensor that keeps owner alive. */
nb::object view_bytes(void *data, size_t bytes, int gpu, bool for_torch, nb::handle owner);

/* For sv_task_on_end: have the Python callback of this number run. It needs no GIL. */
void make_due(void *number, int status);

/* Before a node is freed: the memory pools must use it no more. It needs no GIL. */
void leave_pools(const struct sv_node *node);

void bind_borrowing(nb::module_ &module);
void bind_buffers(nb::module_ &module);
void bind_due(nb::module_ &module);
void bind_layouts(nb::module_ &module);
void bind_lingering(nb::module_ &module);
void bind_pools(nb::module_ &module);
void bind_sealing(nb::module_ &module);
void bind_store(nb::module_ &module, nb::class_<Member> &member);
void bind_exchange(nb::module_ &module);

#endif
