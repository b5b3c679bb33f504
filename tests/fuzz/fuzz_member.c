/* What a worker and a server make of the scheduler's messages. The input is a script. */
#include "ps/control/wire/wire.h"
#include "ps/store/client/internal.h"
#include "tests/fuzz/script.h"

/* The peers' addresses are the fuzzer's, so nothing may connect to them. */
int __wrap_sv_link_open(struct sv_transport *transport, sv_peer_id peer, enum sv_van_kind van,
                        const char *address, struct sv_link **link_p);
int __wrap_sv_link_open(struct sv_transport *transport, sv_peer_id peer, enum sv_van_kind van,
                        const char *address, struct sv_link **link_p)
{
    (void)transport, (void)peer, (void)van, (void)link_p;
    return sv_fail(SV_EPEERLOST, "%s is out of reach", address);
}

static bool open_tensors(struct sv_node *node)
{
    float values[4] = { 0 };
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    opts.axes = 1;
    opts.shape = &(uint64_t){ SV_COUNT_OF(values) };
    struct sv_tensor *tensors[4];
    struct sv_task *task;
    size_t count;
    bool taken = sv_tensor_open(node, "own", &opts, &tensors[0]) == SV_OK;
    if (taken && sv_push_pull(tensors[0], values, values, sizeof(values), &task) == SV_OK)
        sv_task_free(task);
    taken &= sv_tensor_open(node, "t", NULL, &tensors[1]) == SV_OK;
    return taken & (sv_node_tensors(node, NULL, tensors, SV_COUNT_OF(tensors), &count) == SV_OK);
}

static bool be_worker(const struct sv_node_opts *opts)
{
    struct sv_node *node;
    if (sv_node_open(opts, &node) != SV_OK)
        return false;
    char value[4];
    struct sv_group *group;
    bool taken = sv_node_barrier(node) == SV_OK;
    taken &= sv_node_get(node, "key", value, sizeof(value), NULL) == SV_OK;
    taken &= open_tensors(node);
    taken &= sv_group_open(node, NULL, 0, &group) == SV_OK;
    sv_node_close(node);
    return taken;
}

static bool be_server(const struct sv_node_opts *opts)
{
    struct sv_server *server;
    if (sv_server_open(opts, &server) != SV_OK)
        return false;
    sv_server_close(server);
    return true;
}

bool fuzz_one(const uint8_t *data, size_t bytes)
{
    struct sv_node_opts opts = script_start(data, bytes);
    bool taken = be_worker(&opts);
    opts = script_start(data, bytes);
    return be_server(&opts) && taken;
}

static void print_claim(struct sv_buffer *input, int id, const char *name)
{
    struct sv_spec spec = { .shape = { 2, { 3, 5 } }, .dtype = SV_FLOAT32, .keep = 2 };
    json_t *text = sv_wire_from_bytes(&spec, sizeof(spec));
    fuzz_print(input, "'claim':%d,'first_server':0,'name':'%s','spec':'%s'", id, name,
               json_string_value(text));
    json_decref(text);
}

static void print_replies(struct sv_buffer *input, int first_server)
{
    fuzz_print(input,
               "{'type':'reply','epoch':0}\n{'type':'reply','value':'dg=='}\n"
               "{'type':'reply','claim':1,'first_server':%d}\n{'type':'reply',",
               first_server);
    print_claim(input, 2, "dA==");
    fuzz_print(input, "}\n{'type':'reply','more':false,'tensors':[{");
    print_claim(input, 3, "dQ==");
    fuzz_print(input, "}]}\n{'type':'reply','claim':4,'first_server':0}\n{'type':'reply'}\n");
}

void fuzz_write_seeds(void)
{
    struct sv_buffer input = { 0 };
    script_welcome(&input, 0);
    fuzz_print(&input, "{'type':'question','for':'YQ=='}\n");
    print_replies(&input, 0);
    fuzz_seed("calm", FUZZ_TAKEN, &input);

    script_welcome(&input, 0);
    for (int peer = 1; peer <= SV_MAX_RANKS; peer += SV_MAX_RANKS - 1)
        fuzz_print(&input,
                   "{'type':'gone','peer':%d,'in_order':false,'how':'died'}\n"
                   "{'type':'back','epoch':1,'peer':%d,'card':" SCRIPT_PEER_INFO "}\n",
                   peer, peer);
    print_replies(&input, 0);
    fuzz_seed("restarts", FUZZ_TAKEN, &input);

    script_welcome(&input, 0);
    fuzz_print(&input,
               "{'type':'reply','error':{'status':%d,'text':'bm8=','blamed':[1]}}\n"
               "{'type':'end','in_order':true,'how':'was closed'}\n",
               SV_EPEERLOST);
    fuzz_seed("end", FUZZ_REFUSED, &input);

    script_welcome(&input, 2);
    print_replies(&input, 0);
    fuzz_seed("rank-past-the-roster", FUZZ_REFUSED, &input);

    script_welcome(&input, 0);
    print_replies(&input, -1);
    fuzz_seed("no-such-first-server", FUZZ_REFUSED, &input);

    script_welcome(&input, 0);
    fuzz_print(&input, "{'type':'gone','peer':%u}\n", sv_peer(SV_ROLE_SERVER, 1));
    print_replies(&input, 0);
    fuzz_seed("no-such-server-is-gone", FUZZ_TAKEN, &input);

    script_welcome(&input, 0);
    fuzz_print(&input, "{'type':'back','epoch':1,'peer':%u,'card':" SCRIPT_PEER_INFO "}\n",
               sv_peer(SV_ROLE_SERVER, 0));
    print_replies(&input, 0);
    fuzz_seed("server-is-back-without-having-gone", FUZZ_TAKEN, &input);

    script_welcome(&input, 0);
    fuzz_print(&input, "{'type':'reply','error':{'status':0,'text':''}}\n");
    fuzz_seed("error-that-says-ok", FUZZ_REFUSED, &input);
}
