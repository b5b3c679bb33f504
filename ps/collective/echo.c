/* A round that is aimed at one server. */
#include "ps/collective/echo.h"

#include <stdio.h>

#include "ps/collective/group.h"

static int define(struct sv_flight *flight, struct sv_group *alone, int server,
                  const struct sv_item *item)
{
    struct sv_form *form = &flight->form;
    int status = sv_form_make(alone->sequence.node, SV_UINT8, 1, &item->in_bytes, form);
    if (status != SV_OK)
        return status;
    form->blocks = sv_blocks_cut(&form->shape, 1, 1);
    form->first_server = server;
    flight->sequence = &alone->sequence;
    flight->label = "echo";
    return sv_flight_define(flight, item);
}

int sv_echo_post(struct sv_group *alone, int server, enum sv_memory memory, const void *in,
                 void *out, uint64_t bytes, struct sv_task **task_p)
{
    struct sv_node *node = alone->sequence.node;
    struct sv_item item = SV_ITEM_INIT;
    item.op = SV_OP_COPY;
    item.memory = memory;
    item.in = in;
    item.out = out;
    item.in_bytes = item.out_bytes = bytes;
    struct sv_task *task = sv_task_new(node, 1);
    if (task == NULL)
        return sv_fail_memory();
    sv_runtime_lock(node->member.runtime);
    int status = sv_task_start(task, define(task->flights, alone, server, &item), NULL, task_p);
    sv_runtime_unlock(node->member.runtime);
    return status;
}

void sv_echo_path(struct sv_node *node, int server, char *text, size_t room)
{
    sv_runtime_lock(node->member.runtime);
    const struct sv_link *link = node->contacts[server].link;
    if (link != NULL)
        sv_link_describe(link, text, room);
    else
        snprintf(text, room, "none");
    sv_runtime_unlock(node->member.runtime);
}
