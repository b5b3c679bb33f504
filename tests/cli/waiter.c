/* A worker for the tests of `shardvan status`. Every worker sums "warm" once. Then the one of rank
 * r does what argument r + 1 names, or else the last, and stays until it is killed. */
#include <shardvan.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MANY = 1000
};

static float values[MANY][2];

static int push(struct sv_node *node, const char *name, float *data, struct sv_task **task_p)
{
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    opts.axes = 1;
    opts.shape = (uint64_t[]){ 2 };
    struct sv_optimizer optimizer = SV_CUSTOM_INIT;
    optimizer.update = "hang";
    opts.optimizer = strcmp(name, "hang") == 0 ? &optimizer : NULL;
    struct sv_tensor *tensor;
    return sv_tensor_open(node, name, &opts, &tensor) ||
           (opts.optimizer != NULL &&
            (sv_assign(tensor, data, sizeof(values[0]), task_p) || sv_task_finish(*task_p))) ||
           sv_push_pull(tensor, data, data, sizeof(values[0]), task_p);
}

static int push_many(struct sv_node *node)
{
    for (int i = 0; i < MANY; i++) {
        char name[16];
        struct sv_task *task;
        snprintf(name, sizeof(name), "t%d", i);
        if (push(node, name, values[i], &task))
            return 1;
    }
    return 0;
}

static int act(struct sv_node *node, const char *action)
{
    struct sv_task *task;
    struct sv_channel *channel;
    struct sv_channel_opts opts = SV_CHANNEL_OPTS_INIT;
    opts.request_bytes = opts.answer_bytes = sizeof(values[0]);
    if (strncmp(action, "push=", strlen("push=")) == 0)
        return push(node, action + strlen("push="), values[0], &task) || sv_task_finish(task);
    if (strcmp(action, "many") == 0)
        return push_many(node);
    if (strcmp(action, "barrier") == 0)
        return sv_node_barrier(node);
    if (strcmp(action, "get") == 0)
        return sv_node_get(node, "go", NULL, 0, NULL);
    if (strcmp(action, "save") == 0)
        return sv_node_save(node, "saved", NULL, &task);
    if (strncmp(action, "channel=", strlen("channel=")) == 0)
        return sv_channel_open(node, action + strlen("channel="), &opts, &channel);
    if (strcmp(action, "channel") == 0)
        return sv_channel_open(node, "ffn", &opts, &channel);
    if (strcmp(action, "call") == 0)
        return sv_channel_open(node, "ffn", &opts, &channel) ||
               sv_channel_call(channel, 0, NULL, 0, NULL, 0, SV_NO_STREAM) ||
               sv_channel_wait(channel, 0, SV_WAIT_DEFAULT);
    return 0;
}

static int hang(void *context, const struct sv_step *step)
{
    (void)context;
    (void)step;
    return (int)sleep(3600);
}

/* As a server it waits for a batch, of which a worker that only opens the channel gives no part. */
static int serve(void)
{
    struct sv_server *server;
    struct sv_channel *channel;
    struct sv_channel_opts opts = SV_CHANNEL_OPTS_INIT;
    opts.request_bytes = opts.answer_bytes = sizeof(values[0]);
    struct sv_node_opts node_opts = SV_NODE_OPTS_INIT;
    node_opts.updates = &(struct sv_update){ "hang", hang, NULL };
    node_opts.update_count = 1;
    return sv_server_open(&node_opts, &server) ||
           sv_server_channel_open(server, "ffn", &opts, &channel) ||
           sv_channel_wait(channel, 0, SV_WAIT_DEFAULT);
}

int main(int argc, char **argv)
{
    if (argc < 2)
        return serve();
    struct sv_node *node;
    struct sv_task *task;
    if (sv_node_open(NULL, &node) || push(node, "warm", values[0], &task) || sv_task_finish(task) ||
        act(node, argv[sv_node_rank(node) + 1 < argc ? sv_node_rank(node) + 1 : argc - 1]))
        fprintf(stderr, "%s\n", sv_last_error());
    pause();
    return EXIT_FAILURE;
}
