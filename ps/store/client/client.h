/* The store on a worker: its tensors and sets, and the rounds that push and pull them.
 *
 * A sequence is a series of rounds with fixed writers: a tensor's, a set's, or those that another
 * module opens, such as a group's. A round is one operation. It sends one post for each leg of
 * its route, and the executors and relays do the rest. What is stored has versions, and its rounds
 * have a parent that pins a version before pulls, or commits one after pushes.
 *
 * Invariants:
 * - A push takes its round's number when it is posted, and every block of that round is either
 * posted or abandoned. So the other writers never wait for a push that has failed.
 * - The pushes and pulls of a stored set start in the order of posting, and none passes a push that
 * has not ended. Those of its optimizer state take their turns among them. They run beside each
 * other, but not beside a push, or beside another of the same part.
 *
 * Threads: calls need the runtime's lock, unless they say otherwise. */
#ifndef SV_PS_STORE_CLIENT_CLIENT_H
#define SV_PS_STORE_CLIENT_CLIENT_H

#include <shardvan.h>

#include "ps/op/op.h"
#include "ps/store/records.h"
#include "src/base/buffer.h"
#include "src/layout/route.h"

struct sv_store;
struct sv_sequence;
struct sv_view;

/* --- The store. These take the lock themselves. --- */

/* Between the member's joining and its start. It opens the host's stages too, which the caller
 * starts and stops. Leaving and closing come after the member has left. All but opening take NULL.
 */
int sv_store_open(const struct sv_member *member, struct sv_tasks *tasks,
                  struct sv_store **store_p);
struct sv_local *sv_store_local(const struct sv_store *store);
void sv_store_leave(struct sv_store *store);
void sv_store_close(struct sv_store *store);

/* As sv_tensor_open, sv_set_open, sv_node_tensors and sv_post. */
int sv_store_open_tensor(struct sv_store *store, const char *name,
                         const struct sv_tensor_opts *opts, struct sv_tensor **tensor_p);
int sv_store_open_set(struct sv_store *store, const char *name, const struct sv_set_opts *opts,
                      struct sv_set **set_p);
int sv_store_list(struct sv_store *store, struct sv_set *set, struct sv_tensor **tensors,
                  size_t capacity, size_t *count_p);
int sv_store_post(struct sv_store *store, const struct sv_item *items, size_t count, void *stream,
                  struct sv_task **task_p);

/* Append a pointer to each of the job's tensors, in the order of opening. */
int sv_store_list_all(struct sv_store *store, struct sv_buffer *tensors);

struct sv_stats sv_store_stats(struct sv_store *store);

/* After a recovery: learn from the servers how far the tensors that this worker writes have come.
 */
int sv_store_recall(struct sv_store *store);

/* The halves of sv_set_acquire. The first pins the newest version above newer_than, and so every
 * later one too. The second says which of those the caller has chosen. */
int sv_set_pin(struct sv_set *set, uint64_t newer_than, uint64_t timeout_ms, uint64_t *version_p);
void sv_set_choose(struct sv_set *set, uint64_t version);
const char *sv_set_name(const struct sv_set *set);

/* --- Other modules' sequences, whose rounds store nothing --- */

/* The writers are ranks of this worker's world, in the order of a collective's rows. The first
 * needs no lock, and its result is to be freed even after an error. Freeing ignores NULL. */
int sv_sequence_new(struct sv_store *store, const char *name, const int *writers, int count,
                    struct sv_sequence **sequence_p);
void sv_sequence_free(struct sv_sequence *sequence);

/* Have the scheduler give a group's sequence its id. key names the group among the members. This
 * takes no lock. Giving it up needs that, and frees what the group has on this host. */
int sv_sequence_claim(struct sv_sequence *sequence, const char *key);
void sv_sequence_unclaim(struct sv_sequence *sequence);

/* Give a sequence of some of a group's members, such as a pair, an id within the group's. inbox
 * is as in sv_declare_record. */
void sv_sequence_pair(struct sv_sequence *sequence, uint64_t id, const struct sv_sequence *group,
                      uint64_t inbox);

uint64_t sv_sequence_id(const struct sv_sequence *sequence);

/* How many pushes have been posted, counting from the start of the worker's epoch. */
uint64_t sv_sequence_rounds(const struct sv_sequence *sequence);

/* Count this many rounds as past, whatever has been posted. */
void sv_sequence_skip_to(struct sv_sequence *sequence, uint64_t rounds);

/* How a tensor is cut into blocks, which go to the servers in turn. */
struct sv_sharding {
    enum sv_dtype dtype;
    struct sv_shape shape;
    struct sv_blocks blocks;
    int first_server;
};

/* It checks the dtype and the shape, and needs no lock. */
int sv_sharding_make(const struct sv_member *member, enum sv_dtype dtype, int axes,
                     const uint64_t *shape, struct sv_sharding *sharding);

static inline int sv_server_after(const struct sv_member *member, int first, uint64_t steps)
{
    return (int)(((uint64_t)first + steps) % (uint64_t)member->servers);
}

/* For writers whose inputs each stand for several terms. Zeroed, each has one. */
struct sv_round_weight {
    uint32_t own, all; /* the terms in this writer's input, and in those of all writers */
    bool is_mean;      /* the input is the mean of its terms, not their reduction */
};

/* All that an item does not say of a round. */
struct sv_round_spec {
    struct sv_sequence *sequence;
    const struct sv_sharding *sharding;
    const char *label; /* such as "all_reduce", for messages; NULL keeps the round out of them */
    struct sv_scope *scope;
    enum sv_scope_order order;
    /* What the writers must agree on, and the same in words. With NULL, that is the input's layout.
     */
    uint64_t agreement;
    const char *agreement_text;
    /* Its route. A collective's count is the shape's last axis, and its root an index among the
     * writers. A message's root is the receiver's rank. Anything else goes as the sharding says. */
    const struct sv_recipe *recipe;
    bool is_message;
    int root;
    /* A receive, with what sv_task_sender is to say, which may be SV_ANY_MEMBER for now. */
    bool is_receive;
    int sender;
    bool is_unmet;    /* it has no round until sv_round_meet; its parent holds it back */
    uint64_t segment; /* tells apart the rounds of one number */
    struct sv_round_weight weight;
    /* Host memory of the library's own that both buffers lie in, or NULL. They are then not
     * checked, which would take a CUDA call. */
    struct sv_region *region;
    struct sv_view *gives, *takes; /* a model's, in place of the item's layouts; else NULL */
};

/* The kind of operation for sv_task_new. Rounds that have one parent take their first's number. */
extern const struct sv_operation_ops sv_round_ops;

/* Check the item, whose tensor is ignored, and open its buffers. */
int sv_round_define(struct sv_operation *operation, const struct sv_round_spec *spec,
                    const struct sv_item *item);

/* Make an unmet message, whose task has started, the next round of this sequence. */
void sv_round_meet(struct sv_operation *operation, struct sv_sequence *sequence, int sender);

/* A message is placed if its bytes reach the receiver outside its round. Of a send that has yet to
 * run, this says that they have. Of a receive it says that they may, and its end tells whether. */
void sv_round_allow_placing(struct sv_operation *operation);
bool sv_round_is_placed(const struct sv_operation *round);

uint64_t sv_round_sequence_id(const struct sv_operation *round);
uint64_t sv_round_number(const struct sv_operation *round); /* once its task has started */

/* --- Ordered items of GPU memory --- */

/* What makes an item's round anew, for other buffers and another sequence of the same writers. */
struct sv_round_model;

/* An item that has been checked. Its pointers last as long as its tensor, except for the model. */
struct sv_ordered {
    const char *name;
    uint32_t tensor;        /* its id, which is the same on all workers */
    const int32_t *writers; /* rising; NULL for all */
    int writer_count;
    uint64_t writers_hash;
    /* With a model, this has only the buffers and the output's dtype. */
    struct sv_collective collective;

    /* Only if it is no collective: */
    struct sv_round_model *model;    /* the reader's to free, also after an error */
    struct sv_address_range in, out; /* the parts of the buffers that it uses */
    uint64_t agreement;              /* of its input's layout */
};

/* Without the lock: whether a call's items are such, and all their writers have GPUs. It fails if
 * only some are. */
int sv_ordered_detect(struct sv_store *store, const struct sv_item *items, size_t count,
                      bool *are_ordered_p);
int sv_ordered_read(struct sv_store *store, const struct sv_item *items, size_t index,
                    struct sv_ordered *ordered);

/* The name of the tensor with this id, or NULL if this worker does not have it open. */
const char *sv_store_name_of(const struct sv_store *store, uint32_t tensor);

/* As sv_round_define, with the workers as executors. spec has a region for the two buffers, and
 * gets its sharding and its route here. */
int sv_round_model_define(struct sv_operation *operation, const struct sv_round_model *model,
                          struct sv_round_spec spec, const void *in, void *out);

/* Some bytes of a buffer. */
struct sv_runs {
    uint64_t offset, run_bytes, rows, stride;
};

/* These two need no lock. The first visits exactly the bytes that a round writes. The second comes
 * after the model's rounds have ended, and ignores NULL. */
typedef void sv_runs_visitor(void *context, struct sv_runs runs);
void sv_round_model_visit_output(const struct sv_round_model *model, sv_runs_visitor *visit,
                                 void *context);
void sv_round_model_free(struct sv_round_model *model);

/* --- For saves and loads --- */

/* What the writers know of a tensor, or a checkpoint does. No number is negative, so the highest of
 * those of all workers can be found as of integers. */
struct sv_tensor_status {
    uint64_t rounds, version, steps;
    struct sv_hyper hyper;
    uint64_t has_state;   /* in the job: some has been assigned */
    uint64_t has_witness; /* a writer that would know if it had had a value */
};

/* These three need no lock. */
const struct sv_sharding *sv_tensor_sharding(const struct sv_tensor *tensor);
const struct sv_rule *sv_tensor_rule(const struct sv_tensor *tensor);
bool sv_store_keeps(const struct sv_store *store, const struct sv_tensor *tensor);

/* The optimizers' numbers that sv_tensor_status gives are those as of this call. */
void sv_store_freeze_tuning(struct sv_store *store);
struct sv_tensor_status sv_tensor_status(const struct sv_tensor *tensor);
bool sv_tensor_has_restarted_server(const struct sv_tensor *tensor);

/* Where a tensor or a set lies: on `spread` servers, in turn from the first. */
struct sv_location {
    uint64_t sequence;
    int first_server;
    uint32_t spread;
};

/* Have its servers know the tensor, and find where it lies. Unless set is NULL, do the same for the
 * set of a tensor that is the first of its set to come here since sv_store_begin_visit. */
void sv_store_begin_visit(struct sv_store *store);
int sv_tensor_locate(struct sv_tensor *tensor, struct sv_location *location,
                     struct sv_location *set);

/* The steps of a load. The first gives the tensors of each set the highest of their versions, and
 * fails if `chooser`, such as "prefix", has left one out. The second uses up the version's number,
 * whether or not every server adopts it. The third follows once all have. */
int sv_store_unite_versions(struct sv_store *store, struct sv_tensor *const *tensors,
                            struct sv_tensor_status *statuses, size_t count, const char *chooser);
void sv_tensor_reserve_version(struct sv_tensor *tensor, uint64_t version);
void sv_tensor_restore(struct sv_tensor *tensor, const struct sv_tensor_status *status);

#endif
