/* Optimizers that run on the servers. A push to a tensor that has one is a gradient: the servers
 * reduce it and take one step, in one pass, and the new weights are the next version. */
#ifndef SHARDVAN_OPTIMIZER_H
#define SHARDVAN_OPTIMIZER_H

#include <shardvan/types.h>

SV_BEGIN_DECLS

struct sv_tensor;

#define SV_MAX_STATES 4
#define SV_MAX_UPDATE_NAME_BYTES 31

/* The formulas are those of torch.optim, in float32. */
enum sv_optimizer_kind {
    SV_SGD = 1, /* its state is "momentum_buffer", unless momentum is 0 */
    SV_ADAM,    /* its state is "exp_avg" and "exp_avg_sq" */
    SV_ADAMW,   /* the same state as SV_ADAM */
    SV_CUSTOM,  /* an sv_update that the servers were given; its state is "state0" and so on */
};

/* Start from one of the macros below, which have torch.optim's defaults. */
struct sv_optimizer {
    size_t size; /* sizeof this struct as the caller compiled it */
    enum sv_optimizer_kind kind;
    int nesterov; /* SGD */
    double lr, weight_decay;
    double momentum, dampening; /* SGD */
    double beta1, beta2, eps;   /* Adam and AdamW */
    const char *update;         /* SV_CUSTOM: the sv_update's name; it may read any field here */
    int states;                 /* SV_CUSTOM: how many values it keeps for each weight */
    int reserved;               /* never read, since programs of earlier releases leave it unset */
};
#define SV_OPTIMIZER_INIT(its_kind, its_decay)                                                     \
    {                                                                                              \
        SV_FIELD(size, sizeof(struct sv_optimizer)), SV_FIELD(kind, its_kind),                     \
            SV_FIELD(nesterov, 0), SV_FIELD(lr, 1e-3), SV_FIELD(weight_decay, its_decay),          \
            SV_FIELD(momentum, 0), SV_FIELD(dampening, 0), SV_FIELD(beta1, 0.9),                   \
            SV_FIELD(beta2, 0.999), SV_FIELD(eps, 1e-8), SV_FIELD(update, NULL),                   \
            SV_FIELD(states, 0), SV_FIELD(reserved, 0)                                             \
    }
#define SV_SGD_INIT SV_OPTIMIZER_INIT(SV_SGD, 0)
#define SV_ADAM_INIT SV_OPTIMIZER_INIT(SV_ADAM, 0)
#define SV_ADAMW_INIT SV_OPTIMIZER_INIT(SV_ADAMW, 0.01)
#define SV_CUSTOM_INIT SV_OPTIMIZER_INIT(SV_CUSTOM, 0)

/* Fill in the tensor's optimizer as it is now. Set size before the call.
 * Returns: SV_EINVAL if it has none, as do the calls below. */
int sv_tensor_optimizer(const struct sv_tensor *tensor, struct sv_optimizer *optimizer);

/* Change the hyperparameters for the pushes that this worker posts from now on. All writers do so
 * before the same push, or it fails with SV_EMISMATCH. The kind and the states cannot change. */
int sv_tensor_tune(struct sv_tensor *tensor, const struct sv_optimizer *optimizer);

/* Get or set the count of steps that this writer has seen succeed. Set it, while no step is under
 * way, for state that comes from elsewhere: SGD's first step would overwrite its momentum. */
int sv_tensor_steps(const struct sv_tensor *tensor, uint64_t *steps_p);
int sv_tensor_set_steps(struct sv_tensor *tensor, uint64_t steps);

/* One part of the optimizer's state, as a float32 tensor that the writers assign and pull in any
 * layout: one named above, which begins as zeros, or the "master" weights of a 16-bit tensor. It
 * has no versions; calls on it take effect in the order of posting with the tensor's own pushes.
 * Ownership: the handle lives as long as the tensor's. */
int sv_tensor_state(struct sv_tensor *tensor, const char *name, struct sv_tensor **state_p);

/* Some of a tensor's elements, in no stated order, for an update to step. */
struct sv_step {
    const char *tensor;
    const struct sv_optimizer *optimizer;
    uint64_t number; /* of the step, from 1 */
    size_t count;
    const float *gradient; /* already reduced over the writers */
    float *weights;
    float *state[SV_MAX_STATES];
};

/* An update function of the program's own, for sv_node_opts of a server without a GPU. run returns
 * 0, or another number to fail the step.
 * Threads: several of the server's threads run it at once. It must not call the library. */
struct sv_update {
    const char *name;
    int (*run)(void *context, const struct sv_step *step);
    void *context;
};

SV_END_DECLS

#endif
