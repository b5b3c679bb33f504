/* The public calls on a worker or a server, each passed on to the module that does it. */
#include <stdio.h>

#include "ps/node/internal.h"
#include "src/base/opts.h"

/* What workers and servers both have. The prefixes are those of the public names. */
#define DEFINE_MEMBER_CALLS(type, memory_prefix)                                                   \
    int type##_rank(const struct type *self)                                                       \
    {                                                                                              \
        return self->member.rank;                                                                  \
    }                                                                                              \
    int type##_workers(const struct type *self)                                                    \
    {                                                                                              \
        return self->member.workers;                                                               \
    }                                                                                              \
    int type##_servers(const struct type *self)                                                    \
    {                                                                                              \
        return self->member.servers;                                                               \
    }                                                                                              \
    int type##_gpu(const struct type *self)                                                        \
    {                                                                                              \
        return self->member.settings.gpu;                                                          \
    }                                                                                              \
    int memory_prefix##_alloc(struct type *self, enum sv_memory memory, uint64_t bytes,            \
                              void **data_p)                                                       \
    {                                                                                              \
        return sv_buffers_alloc(self->member.buffers, memory, bytes, data_p);                      \
    }                                                                                              \
    int memory_prefix##_free(struct type *self, void *data)                                        \
    {                                                                                              \
        return sv_buffers_free(self->member.buffers, data);                                        \
    }                                                                                              \
    int memory_prefix##_register(struct type *self, enum sv_memory memory, void *data,             \
                                 uint64_t bytes)                                                   \
    {                                                                                              \
        return sv_buffers_register(self->member.buffers, memory, data, bytes);                     \
    }                                                                                              \
    int memory_prefix##_unregister(struct type *self, void *data)                                  \
    {                                                                                              \
        return sv_buffers_unregister(self->member.buffers, data);                                  \
    }                                                                                              \
    int memory_prefix##_channel_open(struct type *self, const char *name,                          \
                                     const struct sv_channel_opts *opts,                           \
                                     struct sv_channel **channel_p)                                \
    {                                                                                              \
        return sv_channel_table_open(self->channels, name, opts, channel_p);                       \
    }

/* sv_node_rank, sv_node_workers, sv_node_servers, sv_node_gpu, sv_alloc, sv_free, sv_register,
 * sv_unregister and sv_channel_open */
DEFINE_MEMBER_CALLS(sv_node, sv)

/* sv_server_rank, sv_server_workers, sv_server_servers, sv_server_gpu, sv_server_alloc,
 * sv_server_free, sv_server_register, sv_server_unregister and sv_server_channel_open */
DEFINE_MEMBER_CALLS(sv_server, sv_server)

const struct sv_member *sv_node_member(const struct sv_node *node)
{
    return &node->member;
}

const char *sv_node_van(const struct sv_node *node, int server)
{
    if (server < 0 || server >= node->member.servers)
        return NULL;
    enum sv_van_kind van = SV_VAN_AUTO;
    SV_LOCK_GUARD(node->member.runtime);
    (void)sv_peer_van(sv_member_server(&node->member, server), &van);
    return sv_van_name(van);
}

void sv_node_describe_link(struct sv_node *node, int server, char *text, size_t room)
{
    SV_LOCK_GUARD(node->member.runtime);
    const struct sv_link *link = sv_peer_link(sv_member_server(&node->member, server));
    if (link != NULL)
        sv_link_describe(link, text, room);
    else
        snprintf(text, room, "none");
}

int sv_node_put(struct sv_node *node, const char *key, const void *value, size_t bytes)
{
    return sv_control_put(node->member.control, key, value, bytes);
}

int sv_node_get(struct sv_node *node, const char *key, void *value, size_t capacity,
                size_t *bytes_p)
{
    return sv_control_get(node->member.control, key, value, capacity, bytes_p);
}

int sv_node_delete(struct sv_node *node, const char *key)
{
    return sv_control_unset(node->member.control, key);
}

int sv_node_stats(struct sv_node *node, struct sv_stats *stats)
{
    struct sv_stats full = sv_store_stats(node->store);
    return sv_opts_write(stats, &full, "{ sizeof(struct sv_stats) }");
}

int sv_tensor_open(struct sv_node *node, const char *name, const struct sv_tensor_opts *opts,
                   struct sv_tensor **tensor_p)
{
    return sv_store_open_tensor(node->store, name, opts, tensor_p);
}

int sv_set_open(struct sv_node *node, const char *name, const struct sv_set_opts *opts,
                struct sv_set **set_p)
{
    return sv_store_open_set(node->store, name, opts, set_p);
}

int sv_node_tensors(struct sv_node *node, struct sv_set *set, struct sv_tensor **tensors,
                    size_t capacity, size_t *count_p)
{
    return sv_store_list(node->store, set, tensors, capacity, count_p);
}

int sv_post(struct sv_node *node, const struct sv_item *items, size_t count, void *stream,
            struct sv_task **task_p)
{
    return sv_groups_post_items(node->groups, items, count, stream, task_p);
}

int sv_group_open(struct sv_node *node, const int *ranks, int count, struct sv_group **group_p)
{
    return sv_groups_add(node->groups, ranks, count, false, group_p);
}

int sv_node_save(struct sv_node *node, const char *folder, const struct sv_checkpoint_opts *opts,
                 struct sv_task **task_p)
{
    return sv_checkpoint_client_post(node->checkpoints, false, folder, opts, task_p);
}

int sv_node_load(struct sv_node *node, const char *folder, const struct sv_checkpoint_opts *opts,
                 struct sv_task **task_p)
{
    return sv_checkpoint_client_post(node->checkpoints, true, folder, opts, task_p);
}
