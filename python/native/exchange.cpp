/* One end of a channel. */
#include <algorithm>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>

#include "python/native/native.h"

using namespace nb::literals;

namespace
{

/* key, peer and array */
using Parcels = std::vector<std::tuple<uint64_t, int, Buffer *>>;

/* The Python channel that holds this keeps the arrays alive, and closes it when no call runs. */
struct Channel {
    nb::object owner;
    Member *member;
    struct sv_channel *channel = nullptr;
    bool on_gpu = false, closing = false;
    int calls = 0;

    template <typename Call> void run(Call &&call)
    {
        if (closing)
            raise_own(SV_ECLOSED, "this end of the channel has been closed");
        struct CountedCall {
            int &count;
            ~CountedCall()
            {
                count--;
            }
        } counted{ ++calls };
        member->run(call);
    }

    void check_memory(const Buffer &buffer, uint64_t key) const
    {
        if ((buffer.gpu != SV_UNSET) != on_gpu && buffer.size > 0)
            raise_own(SV_EINVAL, "the array with key " + std::to_string(key) + " is in " +
                                     (on_gpu ? "host" : "GPU") +
                                     " memory, unlike this end; set its device to match");
    }

    std::vector<struct sv_parcel> parcels_of(const Parcels &given) const
    {
        std::vector<struct sv_parcel> parcels;
        parcels.reserve(given.size());
        for (const auto &[key, peer, buffer] : given) {
            check_memory(*buffer, key);
            size_t axes = buffer->shape.size();
            parcels.push_back({ key, peer, buffer->dtype, int(axes), {}, buffer->data });
            std::copy_n(buffer->shape.data(), std::min<size_t>(axes, SV_MAX_AXES),
                        parcels.back().shape);
        }
        return parcels;
    }

    std::vector<struct sv_place> places_of(const Parcels &given, size_t peers) const
    {
        std::vector<struct sv_place> places;
        places.reserve(given.size());
        for (const auto &[key, peer, buffer] : given) {
            check_memory(*buffer, key);
            size_t slices = peer == SV_EVERY ? std::max<size_t>(peers, 1) : 1;
            if (buffer->size % slices != 0)
                raise_own(SV_EINVAL, "the array for key " + std::to_string(key) +
                                         " does not divide among " + std::to_string(slices) +
                                         " peers");
            places.push_back({ key, peer, buffer->data, buffer->bytes / slices });
        }
        return places;
    }
};

std::unique_ptr<Channel> open_channel(Member &member, const char *name, int depth,
                                      uint64_t request_bytes, uint64_t answer_bytes,
                                      const Ranks &workers, const Ranks &servers, bool on_gpu,
                                      const Parcels &given_places, size_t peers, uint64_t spin_us,
                                      size_t trace_calls)
{
    auto opened = std::make_unique<Channel>();
    opened->owner = nb::find(member);
    opened->member = &member;
    opened->on_gpu = on_gpu;
    std::vector<struct sv_place> places = opened->places_of(given_places, peers);
    struct sv_channel_opts opts = SV_CHANNEL_OPTS_INIT;
    opts.depth = depth;
    opts.request_bytes = request_bytes;
    opts.answer_bytes = answer_bytes;
    opts.workers = data_or_null(workers);
    opts.worker_count = count_of(workers);
    opts.servers = data_or_null(servers);
    opts.server_count = count_of(servers);
    opts.memory = on_gpu ? SV_MEMORY_GPU : SV_MEMORY_HOST;
    opts.places = places.data();
    opts.place_count = places.size() / size_t(std::max(depth, 1));
    opts.spin_us = spin_us;
    opts.trace_calls = trace_calls;
    member.run([&] {
        return member.node != nullptr
                   ? sv_channel_open(member.node, name, &opts, &opened->channel)
                   : sv_server_channel_open(member.server, name, &opts, &opened->channel);
    });
    return opened;
}

void call(Channel &self, int slot, const Parcels &sent, const Parcels &into, size_t peers,
          Handle stream)
{
    std::vector<struct sv_parcel> parcels = self.parcels_of(sent);
    std::vector<struct sv_place> places = self.places_of(into, peers);
    self.run([&] {
        return sv_channel_call(self.channel, slot, parcels.data(), parcels.size(), places.data(),
                               places.size(), from_handle<void>(stream));
    });
}

void answer(Channel &self, int slot, int worker, const Parcels &sent, Handle stream)
{
    std::vector<struct sv_parcel> parcels = self.parcels_of(sent);
    self.run([&] {
        return sv_channel_answer(self.channel, slot, worker, parcels.data(), parcels.size(),
                                 from_handle<void>(stream));
    });
}

nb::tuple wait_any(Channel &self, uint64_t timeout_ms)
{
    int slot = 0, worker = 0;
    self.run([&] { return sv_channel_wait_any(self.channel, timeout_ms, &slot, &worker); });
    return nb::make_tuple(slot, worker);
}

/* For each tensor: its key, dtype, shape, address and size in bytes. */
nb::list received(Channel &self, int slot, int peer)
{
    const struct sv_parcel *parcels = nullptr;
    size_t count = 0;
    self.run([&] { return sv_channel_received(self.channel, slot, peer, &parcels, &count); });
    nb::list found;
    for (const struct sv_parcel *parcel = parcels; parcel < parcels + count; parcel++) {
        std::vector<uint64_t> shape(parcel->shape, parcel->shape + parcel->axes);
        uint64_t bytes = sv_dtype_size(parcel->dtype);
        for (uint64_t length : shape)
            bytes *= length;
        found.append(nb::make_tuple(parcel->key, int(parcel->dtype), nb::tuple(nb::cast(shape)),
                                    to_handle(parcel->data), bytes));
    }
    return found;
}

nb::tuple timing(Channel &self, int slot, int peer)
{
    struct sv_timing found = {};
    found.size = sizeof(found);
    self.run([&] { return sv_channel_timing(self.channel, slot, peer, &found); });
    return nb::make_tuple(found.worker, found.server, found.slot, found.call, found.called_ns,
                          found.started_ns, found.sent_ns, found.arrived_ns, found.taken_ns,
                          found.answered_ns, found.returned_ns, found.collected_ns,
                          found.network_ns, found.queue_ns, found.server_ns);
}

/* Returns whether this call has closed it: not while another runs, and not a second time. */
bool close_channel(Channel &self)
{
    if (self.calls > 0 || std::exchange(self.closing, true))
        return false;
    check(self.member->attempt([&] { return sv_channel_close(self.channel); }, false));
    return true;
}

} // namespace

void bind_exchange(nb::module_ &module)
{
    nb::class_<Channel>(module, "Channel")
        .def_ro("calls", &Channel::calls)
        .def("call", call)
        .def("answer", answer)
        .def("wait",
             [](Channel &self, int slot, uint64_t timeout_ms) {
                 self.run([&] { return sv_channel_wait(self.channel, slot, timeout_ms); });
             })
        .def("wait_stream",
             [](Channel &self, int slot, Handle stream) {
                 self.run([&] {
                     return sv_channel_wait_stream(self.channel, slot, from_handle<void>(stream));
                 });
             })
        .def("wait_any", wait_any)
        .def("received", received)
        .def("check",
             [](Channel &self) { self.run([&] { return sv_channel_status(self.channel); }); })
        .def(
            "cancel",
            [](Channel &self) { self.run([&] { return sv_channel_cancel(self.channel), SV_OK; }); })
        .def("keep_memory",
             [](Channel &self) {
                 self.run([&] { return sv_channel_keep_memory(self.channel), SV_OK; });
             })
        .def("timing", timing)
        .def("save_trace",
             [](Channel &self, const nb::bytes &path) {
                 const char *text = path.c_str();
                 self.run([&] { return sv_channel_save_trace(self.channel, text); });
             })
        .def("close", close_channel);
    module.def("open_channel", open_channel, "member"_a, "name"_a, "depth"_a, "request_bytes"_a,
               "answer_bytes"_a, "workers"_a.none(), "servers"_a.none(), "on_gpu"_a, "places"_a,
               "peers"_a, "spin_us"_a, "trace_calls"_a);
    module.def("view", [](Handle data, size_t bytes, int gpu, bool for_torch, nb::handle owner) {
        return view_bytes(from_handle<void>(data), bytes, gpu, for_torch, owner);
    });
}
