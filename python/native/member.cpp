/* The life of a member: its calls, their interruption, closing and forks. */
#include <pthread.h>

#include "python/native/native.h"

namespace
{

pid_t this_process;

int is_interrupted(void *member)
{
    Released::retake();
    bool interrupted = PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0 ||
                       static_cast<Member *>(member)->closed;
    PyEval_SaveThread();
    return interrupted;
}

} // namespace

void Member::watch_forks()
{
    this_process = getpid();
    pthread_atfork(nullptr, nullptr, [] { this_process = getpid(); });
}

Member::Member() : pid(this_process)
{
}

Member::~Member()
{
    if (is_inherited())
        return;
    Released released;
    if (node != nullptr) {
        leave_pools(node);
        sv_node_end_embedded(node, false);
    }
    sv_node_close(node);
    sv_server_close(server);
    sv_scheduler_close(scheduler);
}

bool Member::is_inherited() const
{
    return pid != this_process;
}

bool Member::is_called_here() const
{
    const CallScope *scope = CallScope::innermost;
    while (scope != nullptr && scope->member != this)
        scope = scope->outer;
    return scope != nullptr;
}

struct sv_node *Member::worker() const
{
    if (node == nullptr)
        throw Misuse("only a worker's node can do that");
    return node;
}

void Member::close()
{
    closed = true;
    leave_if_idle();
}

/* Not through run(), since it comes after closing. */
void Member::end_embedded() const
{
    if (node == nullptr)
        return;
    Released released;
    sv_node_end_embedded(node, false);
}

void Member::leave_if_idle()
{
    if (!closed || left || calls > 0 || is_inherited())
        return;
    left = true;
    calls++;
    {
        Released released;
        if (node != nullptr)
            sv_node_leave(node);
        if (server != nullptr)
            sv_server_leave(server);
        sv_scheduler_close(std::exchange(scheduler, nullptr));
    }
    calls--;
}

thread_local const Member::CallScope *Member::CallScope::innermost;

void Member::CallScope::watch(const CallScope *scope)
{
    innermost = scope;
    if (scope != nullptr && scope->interruptible)
        sv_set_interrupt(is_interrupted, scope->member);
    else
        sv_set_interrupt(nullptr, nullptr);
}

Member::CallScope::CallScope(Member *called, bool may_interrupt)
    : member(called), outer(innermost), interruptible(may_interrupt)
{
    if (member->is_inherited())
        raise_own(SV_EINVAL, "a forked child cannot use its parent's node; open one in the child");
    if (member->closed)
        raise_own(SV_ECLOSED, "the node has been closed");
    member->calls++;
    watch(this);
}

Member::CallScope::~CallScope()
{
    watch(outer);
    member->calls--;
    member->leave_if_idle();
}

void Member::CallScope::finish(int status) const
{
    if (PyErr_Occurred() != nullptr)
        throw nb::python_error();
    if (member->closed && status == SV_ETIMEDOUT)
        raise_own(SV_ECLOSED, "the node was closed during the wait");
}
