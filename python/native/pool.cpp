/* The allocator behind a memory pool of PyTorch's. It takes each segment from CUDA, and registers
 * it with a node.
 *
 * A segment is not cut from sv_alloc's slabs, because PyTorch takes it for a whole allocation of
 * CUDA's: it shares tensors with other processes by their offset in it, and counts on a free to
 * wait for the kernels that use it. So a segment also outlives its node.
 *
 * PyTorch calls it with its allocator locked, from any thread, so it never takes the GIL. */
#include <map>
#include <mutex>

#include "python/native/native.h"

namespace
{

struct Segment {
    size_t bytes;
    int gpu;
    struct sv_node *node = nullptr; /* that has registered it */
    bool is_dropped = false;        /* by PyTorch, though a channel may still hold it */
};

struct Allocator {
    std::mutex mutex;
    int (*cuda_malloc)(void **, size_t) = nullptr;
    int (*cuda_free)(void *) = nullptr;
    struct sv_node *node = nullptr; /* that registers new segments */
    std::map<void *, Segment> segments;

    /* A segment that cannot be registered works as any other memory does. */
    void enroll(void *data, Segment &segment) const
    {
        if (node != nullptr && sv_node_gpu(node) == segment.gpu &&
            sv_register(node, SV_MEMORY_GPU, data, segment.bytes) == SV_OK)
            segment.node = node;
    }

    static bool withdraw(void *data, Segment &segment)
    {
        if (segment.node != nullptr && sv_unregister(segment.node, data) == SV_OK)
            segment.node = nullptr;
        return segment.node == nullptr;
    }

    void free_dropped()
    {
        for (auto at = segments.begin(); at != segments.end();) {
            bool frees = at->second.is_dropped && withdraw(at->first, at->second);
            if (frees)
                cuda_free(at->first);
            at = frees ? segments.erase(at) : std::next(at);
        }
    }
};

/* Never destroyed, since PyTorch may free a segment while the process ends. */
Allocator &allocator()
{
    static auto *const one = new Allocator;
    return *one;
}

void *allocate_segment(size_t bytes, int gpu, void * /* stream */)
{
    Allocator &self = allocator();
    std::lock_guard guard(self.mutex);
    void *data;
    if (self.cuda_malloc(&data, bytes) != 0)
        return nullptr;
    self.enroll(data, self.segments[data] = Segment{ bytes, gpu });
    return data;
}

void free_segment(void *data, size_t /* bytes */, int /* gpu */, void * /* stream */)
{
    Allocator &self = allocator();
    std::lock_guard guard(self.mutex);
    self.segments.at(data).is_dropped = true;
    self.free_dropped();
}

/* Have the member's node register all segments, also those of an earlier node's time. */
void serve_pools(Member &member, Handle cuda_malloc, Handle cuda_free)
{
    member.run([&] {
        Allocator &self = allocator();
        std::lock_guard guard(self.mutex);
        self.cuda_malloc = from_handle<int(void **, size_t)>(cuda_malloc);
        self.cuda_free = from_handle<int(void *)>(cuda_free);
        self.node = member.worker();
        for (auto &[data, segment] : self.segments)
            if (segment.node != self.node && !segment.is_dropped && self.withdraw(data, segment))
                self.enroll(data, segment);
        return SV_OK;
    });
}

} // namespace

void leave_pools(const struct sv_node *node)
{
    Allocator &self = allocator();
    std::lock_guard guard(self.mutex);
    if (self.node == node)
        self.node = nullptr;
    for (auto &[data, segment] : self.segments)
        if (segment.node == node)
            segment.node = nullptr;
}

void bind_pools(nb::module_ &module)
{
    module.def("serve_pools", serve_pools);
    module.attr("allocate_segment") = to_handle(reinterpret_cast<void *>(allocate_segment));
    module.attr("free_segment") = to_handle(reinterpret_cast<void *>(free_segment));
}
