/* An echo: a round that stores nothing and has this worker as its only writer, aimed at one server.
 */
#include "ps/collective/internal.h"

int sv_echo_post(struct sv_group *alone, int server, enum sv_memory memory, const void *in,
                 void *out, uint64_t bytes, struct sv_task **task_p)
{
    const struct sv_member *member = alone->groups->member;
    struct sv_sharding sharding;
    SV_TRY(sv_sharding_make(member, SV_UINT8, 1, &bytes, &sharding));
    sharding.blocks = sv_blocks_cut(&sharding.shape, 1, 1);
    sharding.first_server = server;
    struct sv_round_spec spec = { alone->sequence, &sharding, "echo", .scope = &alone->scope };
    struct sv_item item = SV_ITEM_INIT;
    item.op = SV_OP_COPY;
    item.memory = memory;
    item.in = in;
    item.out = out;
    item.in_bytes = item.out_bytes = bytes;
    struct sv_task *task = sv_task_new(alone->groups->tasks, &sv_round_ops, 1);
    if (task == NULL)
        return sv_fail_memory();
    SV_LOCK_GUARD(member->runtime);
    return sv_task_start(task, sv_round_define(sv_task_item(task, 0), &spec, &item), NULL, task_p);
}
