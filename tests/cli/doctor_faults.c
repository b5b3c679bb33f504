/* Linked into a test build of the command, this gives it two stand-in GPUs and one fault. FAULT is
 * "hang", "crash" or "no-ipc" for the GPUs; or "spoil", "slow" or "die", and then a worker and a
 * server, for their link; or "rdma", which calls the links to server 0 so. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ps/collective/internal.h"
#include "ps/node/node.h"
#include "tests/support/fake_gpu.h"

enum {
    GPUS = 2,
    SLOW_US = 200000,
};

__typeof__(sv_echo_post) __real_sv_echo_post, __wrap_sv_echo_post;
__typeof__(sv_node_describe_link) __real_sv_node_describe_link, __wrap_sv_node_describe_link;

static bool is_fault(const char *name)
{
    const char *fault = getenv("FAULT");
    return fault != NULL && strcmp(fault, name) == 0;
}

static bool is_link_fault(const char *name, const struct sv_group *alone, int server)
{
    char fault[64];
    snprintf(fault, sizeof fault, "%s %d %d", name, alone->ranks[0], server);
    return is_fault(fault);
}

static int open_gpu(int index, struct sv_gpu **gpu_p)
{
    static _Atomic int refusals;
    while (is_fault("hang"))
        pause();
    if (is_fault("crash"))
        raise(SIGKILL);
    if (is_fault("no-ipc"))
        fake_gpu_refuse_ipc(&refusals);
    return index < GPUS ? fake_gpu_ops.open(index, gpu_p) : sv_fail(SV_ENODEV, "no such GPU");
}

__attribute__((constructor)) static void use_faulty_gpus(void)
{
    static struct sv_gpu_ops ops;
    ops = fake_gpu_ops;
    ops.open = open_gpu;
    sv_gpu_backend = &ops;
}

int __wrap_sv_echo_post(struct sv_group *alone, int server, enum sv_memory memory, const void *in,
                        void *out, uint64_t bytes, struct sv_task **task_p)
{
    bool is_large = bytes > SV_INLINE_BYTES;
    if (is_large && is_link_fault("die", alone, server))
        raise(SIGKILL);
    if (!is_large && is_link_fault("slow", alone, server))
        usleep(SLOW_US);
    if (is_large && is_link_fault("spoil", alone, server))
        bytes--;
    return __real_sv_echo_post(alone, server, memory, in, out, bytes, task_p);
}

void __wrap_sv_node_describe_link(struct sv_node *node, int server, char *text, size_t room)
{
    if (is_fault("rdma") && server == 0)
        snprintf(text, room, "rdma fake_0+fake_1");
    else
        __real_sv_node_describe_link(node, server, text, room);
}
