/* The queue of the callbacks that are due, each known by a number; see shardvan/_callbacks.py.
 *
 * The library's thread only appends to it and never takes the GIL. So closing a node, which waits
 * for that thread, waits for no Python code, and works in an interpreter that is ending. */
#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <mutex>

#include "python/native/native.h"

namespace
{

struct Queue {
    std::mutex mutex;
    std::condition_variable grown;
    std::deque<Handle> numbers;
};

Queue *queue; /* never freed, since threads use it until the process ends */

std::optional<Handle> take_due(uint64_t timeout_ms)
{
    Released released;
    std::unique_lock lock(queue->mutex);
    if (!queue->grown.wait_for(lock, std::chrono::milliseconds(timeout_ms),
                               [] { return !queue->numbers.empty(); }))
        return std::nullopt;
    Handle number = queue->numbers.front();
    queue->numbers.pop_front();
    return number;
}

} // namespace

void make_due(void *number, int /* status */)
{
    std::lock_guard lock(queue->mutex);
    queue->numbers.push_back(to_handle(number));
    queue->grown.notify_one();
}

void bind_due(nb::module_ &module)
{
    queue = new Queue;
    pthread_atfork(nullptr, nullptr, [] { queue = new Queue; });
    module.def("make_due", [](Handle number) { make_due(from_handle<void>(number), SV_OK); });
    module.def("take_due", take_due);
}
