/* Opening sets, and holding one of their versions for a group of readers. */
#include <stdlib.h>
#include <string.h>

#include "ps/store/client/spec.h"
#include "src/base/opts.h"

void sv_set_free(struct sv_set *set)
{
    sv_sequence_close(&set->sequence);
    free(set->definition);
    free(set);
}

void sv_sets_free(struct sv_node *node)
{
    HASH_CLEAR(hh, node->sets);
    struct sv_set *set, *next;
    DL_FOREACH_SAFE(node->set_handles, set, next)
        sv_set_free(set);
}

static int define(struct sv_set *set, const struct sv_set_opts *given)
{
    struct sv_sequence *sequence = &set->sequence;
    const struct sv_member *member = &sequence->node->member;
    struct sv_set_opts opts = SV_SET_OPTS_INIT;
    int status = sv_opts_read(&opts, given, "SV_SET_OPTS_INIT");
    if (status == SV_OK && (opts.keep < 1 || opts.keep > SV_MAX_KEEP))
        status = sv_fail(SV_EINVAL, "keep is %d, not 1 to %d", opts.keep, SV_MAX_KEEP);
    if (status == SV_OK)
        status =
            sv_sequence_set_writers(sequence, opts.writers, opts.writer_count, member->job_workers);
    if (status != SV_OK)
        return status;
    sequence->keep = (uint32_t)opts.keep;
    sequence->lease_ms = opts.lease_ms;
    sequence->spread = (uint32_t)member->servers;
    set->definition = sv_sequence_define(sequence, "a set");
    return set->definition != NULL ? SV_OK : sv_fail_memory();
}

/* The node's set of this name. If there is none, that becomes `added`, which may be NULL. */
static struct sv_set *look_up(struct sv_node *node, const char *name, struct sv_set *added)
{
    struct sv_set *known;
    sv_runtime_lock(node->member.runtime);
    sv_node_hear_news(node);
    HASH_FIND_STR(node->sets, name, known);
    if (known != NULL &&
        sv_sequence_is_outdated(&known->sequence, added ? &added->sequence : NULL)) {
        sv_set_unname(known);
        known = NULL;
    }
    if (known == NULL && added != NULL) {
        HASH_ADD_KEYPTR(hh, node->sets, added->sequence.name, strlen(name), added);
        known = added->hh.tbl != NULL ? added : NULL;
        added->sequence.is_named = known != NULL;
        if (known != NULL)
            DL_APPEND(node->set_handles, added);
    }
    sv_runtime_unlock(node->member.runtime);
    return known;
}

/* With a grant, opts are the scheduler's own and need no claim. */
static int open_defined(struct sv_node *node, const char *name, const struct sv_set_opts *opts,
                        const struct sv_grant *grant, struct sv_set **set_p)
{
    struct sv_set *set = calloc(1, sizeof(*set)), *known = NULL;
    if (set == NULL)
        return sv_fail_memory();
    int status = sv_sequence_open(&set->sequence, node, name);
    if (status == SV_OK)
        status = define(set, opts);
    if (status != SV_OK) {
        sv_error_prefix(sv_error_last(), "cannot open the set \"%s\"", name);
    } else if (grant != NULL) {
        set->sequence.id = grant->id;
        set->sequence.first_server = grant->first_server;
    } else {
        status = sv_spec_claim(&set->sequence, NULL, set->definition);
    }
    if (status == SV_OK && (known = look_up(node, name, set)) == NULL)
        status = sv_fail_memory();
    if (known != set)
        sv_set_free(set);
    if (status == SV_OK)
        *set_p = known;
    return status;
}

struct search {
    struct sv_node *node;
    struct sv_set **set_p;
};

static int open_found(void *context, const char *name, const struct sv_grant *grant,
                      const void *data, size_t bytes)
{
    const struct search *search = context;
    const struct sv_spec *spec = sv_spec_read(data, bytes);
    if (spec == NULL)
        return sv_fail_within("cannot open the set \"%s\"", name);
    struct sv_set_opts opts = SV_SET_OPTS_INIT;
    opts.keep = spec->keep;
    opts.writer_count = spec->writer_count;
    opts.writers = spec->writer_count > 0 ? spec->writers : NULL;
    opts.lease_ms = spec->lease_ms;
    return open_defined(search->node, name, &opts, grant, search->set_p);
}

int sv_set_open(struct sv_node *node, const char *name, const struct sv_set_opts *opts,
                struct sv_set **set_p)
{
    int status = sv_name_check(name, "set");
    if (status != SV_OK)
        return status;
    if (opts != NULL)
        return open_defined(node, name, opts, NULL, set_p);
    struct sv_set *known = look_up(node, name, NULL);
    if (known != NULL) {
        *set_p = known;
        return SV_OK;
    }
    return sv_control_find(node->member.control, SV_CLAIM_SET, name, open_found,
                           &(struct search){ node, set_p });
}

int sv_set_find(struct sv_node *node, const char *name, uint32_t id, struct sv_set **set_p)
{
    *set_p = look_up(node, name, NULL);
    int status = SV_OK;
    if (*set_p == NULL || (*set_p)->sequence.id != id)
        status = sv_control_find_id(node->member.control, id, open_found,
                                    &(struct search){ node, set_p });
    if (status == SV_OK && (*set_p)->sequence.id != id)
        status = sv_fail(SV_EINVAL, "it has been deleted");
    return status == SV_OK ? SV_OK : sv_fail_within("cannot open the set \"%s\"", name);
}

void sv_set_release(struct sv_set *set)
{
    struct sv_sequence *sequence = &set->sequence;
    sv_runtime_lock(sequence->node->member.runtime);
    sv_pins_release(sequence, sequence->held_pin);
    sequence->held = sequence->held_pin = 0;
    sv_runtime_unlock(sequence->node->member.runtime);
}

/* Pin the newest version above newer_than, and so every later one too. */
static int hold(struct sv_sequence *sequence, uint64_t newer_than, uint64_t timeout_ms,
                uint64_t *version_p)
{
    struct sv_task *task = sv_task_new(sequence->node, 1);
    if (task == NULL)
        return sv_fail_memory();
    task->flights->sequence = sequence;
    task->flights->number = SV_VERSION_NEWEST;
    task->flights->above = newer_than;
    sv_runtime_lock(sequence->node->member.runtime);
    int status = sv_task_start(task, sv_sequence_check_live(sequence), NULL, &task);
    sv_runtime_unlock(sequence->node->member.runtime);
    if (status != SV_OK)
        return sv_fail_within("cannot acquire a version of \"%s\"", sequence->name);
    status = sv_task_wait(task, timeout_ms);
    *version_p = sv_task_version(task, 0);
    sv_task_free(task);
    return status;
}

/* The highest of the members' versions is one that each of their pins covers. */
static int agree(struct sv_set *set, struct sv_group *group, int own_status, uint64_t timeout_ms,
                 uint64_t *version_p)
{
    const struct sv_member *member = &set->sequence.node->member;
    struct sv_error own;
    sv_error_copy(&own, sv_error_last());
    /* The second value is the worst failure, with the rank that had it. */
    int64_t values[2] = { (int64_t)*version_p, (int64_t)-own_status * SV_MAX_RANKS + member->rank };
    struct sv_collective highest = SV_COLLECTIVE_INIT;
    highest.dtype = SV_INT64;
    highest.op = SV_OP_MAX;
    highest.count = SV_COUNT_OF(values);
    highest.in = highest.out = values;
    struct sv_task *task;
    int status = sv_group_post(group, &highest, &task);
    if (status != SV_OK)
        return status;
    /* Another member may wait out its whole timeout before it comes here. */
    uint64_t patience_ms = timeout_ms == SV_WAIT_DEFAULT ? member->settings.timeout_ms : timeout_ms;
    status = sv_task_wait(task, sv_max(patience_ms, patience_ms + member->settings.timeout_ms));
    sv_task_free(task);
    if (own_status != SV_OK)
        return sv_fail_with(&own);
    if (status != SV_OK)
        return sv_fail_within("cannot agree on a version of \"%s\"", set->sequence.name);
    if (values[1] >= SV_MAX_RANKS) {
        sv_peer_id other = sv_world_worker(member->world, (int)(values[1] % SV_MAX_RANKS));
        status = (int)-(values[1] / SV_MAX_RANKS);
        sv_error_init(sv_error_last(), status,
                      SV_PEER_FORMAT " got no newer version of \"%s\" (%s)", SV_PEER_ARGS(other),
                      set->sequence.name, sv_status_name(status));
        sv_error_blame(sv_error_last(), other);
    }
    *version_p = (uint64_t)values[0];
    return status;
}

int sv_set_acquire(struct sv_set *set, struct sv_group *group, uint64_t newer_than,
                   uint64_t timeout_ms, uint64_t *version_p)
{
    struct sv_sequence *sequence = &set->sequence;
    uint64_t version = 0;
    sv_set_release(set);
    int status = hold(sequence, newer_than, timeout_ms, &version);
    if (group != NULL)
        status = agree(set, group, status, timeout_ms, &version);
    if (status != SV_OK) {
        sv_set_release(set);
        return status;
    }
    sv_runtime_lock(sequence->node->member.runtime);
    sequence->held = version;
    sv_runtime_unlock(sequence->node->member.runtime);
    *version_p = version;
    return SV_OK;
}
