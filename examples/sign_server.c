/* A server with an optimizer of its own: it moves each weight by the sign of its momentum. The same
 * program is the worker that uses it, to find the mean of the workers' ranks.
 * Run it with: shardvan launch -w 4 -s 2 --server-cmd './sign_server serve' -- ./sign_server */
#include <math.h>
#include <shardvan.h>
#include <stdio.h>

static int step_by_sign(void *context, const struct sv_step *step)
{
    (void)context;
    float lr = (float)step->optimizer->lr, momentum = (float)step->optimizer->momentum;
    for (size_t i = 0; i < step->count; i++) {
        step->state[0][i] = momentum * step->state[0][i] + step->gradient[i];
        step->weights[i] -= copysignf(lr, step->state[0][i]);
    }
    return 0;
}

static int serve(void)
{
    const struct sv_update update = { "sign", step_by_sign, NULL };
    struct sv_node_opts opts = SV_NODE_OPTS_INIT;
    opts.updates = &update;
    opts.update_count = 1;
    struct sv_server *server = NULL;
    int failed = sv_server_open(&opts, &server) || sv_server_wait(server);
    sv_server_close(server);
    return failed;
}

static int train(struct sv_node *node, float *weight)
{
    struct sv_optimizer optimizer = SV_CUSTOM_INIT;
    optimizer.update = "sign";
    optimizer.states = 1;
    optimizer.momentum = 0.5;
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    opts.optimizer = &optimizer;
    struct sv_tensor *tensor;
    struct sv_task *task;
    int failed = sv_tensor_open(node, "mean", &opts, &tensor) ||
                 sv_assign(tensor, weight, sizeof(*weight), &task) || sv_task_finish(task);
    for (int step = 1; step <= 200 && !failed; step++) {
        float gradient = *weight - (float)sv_node_rank(node);
        optimizer.lr = 1.0 / step;
        failed = sv_tensor_tune(tensor, &optimizer) ||
                 sv_push_pull(tensor, &gradient, weight, sizeof(*weight), &task) ||
                 sv_task_finish(task);
    }
    return failed;
}

int main(int argc, char **argv)
{
    (void)argv;
    struct sv_node *node = NULL;
    float weight = 0;
    int failed = argc > 1 ? serve() : sv_node_open(NULL, &node) || train(node, &weight);
    if (failed) {
        fprintf(stderr, "%s\n", sv_last_error());
    } else if (node != NULL) {
        printf("the mean rank is about %.2f\n", weight);
        failed = fabsf(weight - (float)(sv_node_workers(node) - 1) / 2) > 0.05F;
    }
    sv_node_close(node);
    return failed;
}
