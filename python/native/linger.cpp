/* The server and scheduler of a worker that has left, while the other workers still need them.
 *
 * A thread waits for those workers and then closes both. It never takes the GIL, so it outlives the
 * interpreter: only the C library's exit handlers learn the exit status, which decides whether the
 * process waits. */
#include <nanobind/stl/shared_ptr.h>

#include <atomic>
#include <cstdlib>
#include <future>
#include <list>
#include <memory>
#include <thread>

#include "python/native/native.h"

namespace
{

using Milliseconds = std::chrono::milliseconds;

struct Lingering {
    nb::handle owner; /* the Member; holds a reference until `wait` has seen the end */
    pid_t pid = getpid();
    Milliseconds exit_patience{};
    std::atomic<bool> stopping{ false };
    std::shared_future<void> ended;

    bool ends_within(Milliseconds time) const
    {
        /* By the library's clock, since the standard one counts a suspension. */
        uint64_t began_ns = sv_clock_ns();
        for (Milliseconds left = time; ended.wait_for(left) != std::future_status::ready;) {
            left = time - Milliseconds((sv_clock_ns() - began_ns) / 1000000);
            if (left <= Milliseconds::zero())
                return false;
        }
        return true;
    }

    void stop()
    {
        stopping = true;
        ended.wait();
    }
};

/* Guarded by the GIL. It is never destroyed, since the exit handler reads it. */
auto &all = *new std::list<std::shared_ptr<Lingering>>;

void serve(Lingering &lingering, struct sv_node *node, struct sv_scheduler *scheduler)
{
    sv_set_interrupt([](void *flag) { return int(*static_cast<std::atomic<bool> *>(flag)); },
                     &lingering.stopping);
    sv_node_end_embedded(node, true);
    if (scheduler != nullptr && !lingering.stopping)
        sv_scheduler_wait(scheduler); /* the others' faults are theirs to report */
    sv_scheduler_close(scheduler);
}

void before_exit(int status, void *)
{
    for (const auto &lingering : all) {
        if (lingering->pid != getpid())
            continue;
        if (status == 0)
            lingering->ends_within(lingering->exit_patience);
        lingering->stop();
    }
}

/* It takes over the scheduler of `hosted`, which may be NULL. */
std::shared_ptr<Lingering> linger(Member &member, Member *hosted, uint64_t exit_patience_ms)
{
    auto lingering = std::make_shared<Lingering>();
    struct sv_node *node = member.worker();
    struct sv_scheduler *scheduler = hosted != nullptr ? hosted->scheduler : nullptr;
    std::packaged_task<void()> task([=, &state = *lingering] { serve(state, node, scheduler); });
    lingering->ended = task.get_future();
    lingering->exit_patience = Milliseconds(exit_patience_ms);
    std::thread(std::move(task)).detach();
    if (hosted != nullptr)
        hosted->scheduler = nullptr;
    lingering->owner = nb::find(member).release();
    all.push_back(lingering);
    return lingering;
}

bool wait(Lingering &self, uint64_t timeout_ms)
{
    if (self.pid != getpid())
        return true;
    {
        Released released;
        if (!self.ends_within(Milliseconds(timeout_ms)))
            return false;
    }
    all.remove_if([&](const auto &listed) { return listed.get() == &self; });
    std::exchange(self.owner, {}).dec_ref();
    return true;
}

/* Exit handlers run in reverse order, so this one precedes those of CUDA and other libraries. */
void watch_exit()
{
    if (on_exit(before_exit, nullptr) != 0)
        raise_own(SV_ENOMEM, "there is no room for an exit handler");
}

} // namespace

void bind_lingering(nb::module_ &module)
{
    nb::class_<Lingering>(module, "Lingering").def("wait", wait).def("stop", [](Lingering &self) {
        Released released;
        self.stop();
    });
    module.def("linger", linger, nb::arg(), nb::arg().none(), nb::arg());
    module.def("watch_exit", watch_exit);
}
