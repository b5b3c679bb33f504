/* The module: its exceptions, and the binding of a member. */
#include "python/native/native.h"

namespace
{

void set_error(int status, const char *text, nb::handle workers, nb::handle servers)
{
    nb::object errors =
        nb::steal(or_sleep([] { return PyImport_ImportModule("shardvan._errors"); }));
    nb::object error = nb::steal(or_sleep([&] {
        return PyObject_CallMethod(errors.ptr(), "from_status", "syOO", sv_status_name(status),
                                   text, workers.ptr(), servers.ptr());
    }));
    if (error.is_valid())
        PyErr_SetObject(error.type().ptr(), error.ptr());
}

nb::object blamed(enum sv_role role)
{
    std::vector<int> ranks(sv_last_error_ranks(role, nullptr, 0));
    sv_last_error_ranks(role, ranks.data(), ranks.size());
    return nb::cast(ranks);
}

/* The texts stay alive in the dict. */
struct sv_node_opts read_options(const nb::dict &given)
{
    struct sv_node_opts opts = SV_NODE_OPTS_INIT;
    size_t known = 0;
    auto take = [&](const char *name, auto &field) {
        if (given.contains(name)) {
            field = nb::cast<std::remove_reference_t<decltype(field)>>(given[name]);
            known++;
        }
    };
#define TAKE(field) take(#field, opts.field)
    TAKE(scheduler), TAKE(secret), TAKE(rank), TAKE(workers), TAKE(servers), TAKE(gpu), TAKE(van);
    TAKE(nic), TAKE(host_id), TAKE(local_reduce), TAKE(log), TAKE(timeout_ms), TAKE(heartbeat_ms);
    TAKE(threads), TAKE(attach), TAKE(cores), TAKE(rails), TAKE(rdma_gid), TAKE(rdma_mtu);
    TAKE(rdma_traffic_class), TAKE(rdma_retries), TAKE(rdma_ack_timeout), TAKE(rejoin_ms);
    TAKE(ports), TAKE(interface), TAKE(embed), TAKE(join_timeout_ms);
    TAKE(rdma_service_level), TAKE(rdma_cm), TAKE(rdma_queue_pairs);
#undef TAKE
    if (known != given.size())
        raise_own(SV_EINVAL, "an option is not one of the library's");
    return opts;
}

void open(Member &self, int role, const nb::dict &options)
{
    struct sv_node_opts opts = read_options(options);
    self.run([&] {
        return role == SV_ROLE_WORKER   ? sv_node_open(&opts, &self.node)
               : role == SV_ROLE_SERVER ? sv_server_open(&opts, &self.server)
                                        : sv_scheduler_open(&opts, &self.scheduler);
    });
}

/* rank, workers, servers and GPU */
nb::tuple roster(Member &self)
{
    if (self.server == nullptr)
        return nb::make_tuple(sv_node_rank(self.worker()), sv_node_workers(self.worker()),
                              sv_node_servers(self.worker()), sv_node_gpu(self.worker()));
    return nb::make_tuple(sv_server_rank(self.server), sv_server_workers(self.server),
                          sv_server_servers(self.server), sv_server_gpu(self.server));
}

void wait_for_end(Member &self)
{
    if (self.server == nullptr && self.scheduler == nullptr && !self.closed)
        raise_own(SV_EINVAL, "only a server or a scheduler can wait for the job's end");
    self.run([&] {
        return self.server != nullptr ? sv_server_wait(self.server)
                                      : sv_scheduler_wait(self.scheduler);
    });
}

nb::bytes get(Member &self, const char *key)
{
    std::vector<char> value(SV_MAX_VALUE_BYTES);
    size_t bytes = 0;
    self.run([&] { return sv_node_get(self.worker(), key, value.data(), value.size(), &bytes); });
    return nb::bytes(value.data(), bytes);
}

nb::tuple stats(Member &self)
{
    struct sv_stats found = {};
    found.size = sizeof(found);
    self.run([&] { return sv_node_stats(self.worker(), &found); });
    return nb::make_tuple(found.pushed_bytes, found.pulled_bytes, found.staged_bytes,
                          found.nccl_calls);
}

template <typename Value, int (*parse)(const char *, const char *, Value *)>
Value parsed(const char *what, const char *text)
{
    Value value;
    check(parse(what, text, &value));
    return value;
}

/* Python reads settings with the library's own parsers, defaults and table of launchers. */
void bind_settings(nb::module_ &module)
{
    module.attr("default_timeout_ms") = SV_DEFAULT_TIMEOUT_MS;
    module.def("launcher_variables", []() -> nb::object {
        const char *rank, *count;
        return sv_launcher_variables(&rank, &count) ? nb::object(nb::make_tuple(rank, count))
                                                    : nb::none();
    });
    module.def("parse_ms", parsed<uint64_t, sv_parse_seconds>);
    module.def("parse_size", parsed<uint64_t, sv_parse_size>);
    module.def("parse_device", parsed<int, sv_parse_device>);
    module.def("parse_dtype", [](const char *text) {
        enum sv_dtype dtype;
        check(sv_dtype_parse(text, &dtype));
        return int(dtype);
    });
    module.def("parse_choice",
               [](const char *what, const char *text, const std::vector<std::string> &choices) {
                   std::vector<const char *> names(choices.size() + 1);
                   for (size_t i = 0; i < choices.size(); i++)
                       names[i] = choices[i].c_str();
                   int index;
                   check(sv_parse_choice(what, text, names.data(), &index));
                   return choices[size_t(index)];
               });
}

} // namespace

void raise_last(int status)
{
    std::string text = sv_last_error();
    nb::object workers = blamed(SV_ROLE_WORKER), servers = blamed(SV_ROLE_SERVER);
    set_error(status, text.c_str(), workers, servers);
    throw nb::python_error();
}

void raise_own(int status, const std::string &text)
{
    set_error(status, text.c_str(), nb::list(), nb::list());
    throw nb::python_error();
}

NB_MODULE(_native, module)
{
    Member::watch_forks();
    nb::set_leak_warnings(false); /* a program may well exit with arrays alive */
    nb::register_exception_translator([](const std::exception_ptr &thrown, void *) {
        try {
            std::rethrow_exception(thrown);
        } catch (const Misuse &misuse) {
            set_error(SV_EINVAL, misuse.what(), nb::list(), nb::list());
        }
    });
    module.attr("version") = sv_version();
    module.def("now", [] { return double(sv_clock_ns()) / 1e9; });
    module.def("hold_clock", [] { check(sv_clock_hold()); });
    module.def("release_clock", sv_clock_release);

    nb::class_<Member> member(module, "Member");
    member.def(nb::init<>())
        .def("open", open)
        .def("close", &Member::close)
        .def("end_embedded", &Member::end_embedded)
        .def_ro("calls", &Member::calls)
        .def_ro("closed", &Member::closed)
        .def("is_called_here", &Member::is_called_here)
        .def("roster", roster)
        .def("address", [](Member &self) { return sv_scheduler_address(self.scheduler); })
        .def("van", [](Member &self, int server) { return sv_node_van(self.worker(), server); })
        .def("wait", wait_for_end)
        .def("barrier",
             [](Member &self) { self.run([&] { return sv_node_barrier(self.worker()); }); })
        .def("recover",
             [](Member &self) { self.run([&] { return sv_node_recover(self.worker()); }); })
        .def("restarted", [](Member &self) { return sv_node_restarted(self.worker()) != 0; })
        .def("put",
             [](Member &self, const char *key, const nb::bytes &value) {
                 const void *data = value.c_str();
                 size_t bytes = value.size();
                 self.run([&] { return sv_node_put(self.worker(), key, data, bytes); });
             })
        .def("get", get)
        .def("stats", stats);
    bind_settings(module);
    bind_borrowing(module);
    bind_buffers(module);
    bind_due(module);
    bind_layouts(module);
    bind_lingering(module);
    bind_pools(module);
    bind_sealing(module);
    bind_store(module, member);
    bind_exchange(module);
}
