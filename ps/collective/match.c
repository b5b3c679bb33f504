/* Matching receives with sends, where a receive may be from any member.
 *
 * A message is a round of the sequence of one sender, receiver and tag, and a receive that names
 * its sender takes that sequence's next round when it is posted. One from any member cannot, so it
 * stands in a line until the executor's inbox has a send that no receive has taken. Later receives
 * of the same tag stand behind it, since the send that they name may turn out to be its own. That
 * delays none of them: no send of that tag waits while the first in a line does.
 *
 * A receive that stands in line is a round with no number, under a parent that holds it back. */
#include <inttypes.h>
#include <stdio.h>
#include <utlist.h>

#include "ps/collective/internal.h"

/* The receives of one group and tag that have no round yet. It is freed by a pass that finds it
 * empty, and its group may be gone by then. */
struct sv_line {
    uint64_t inbox; /* its key */
    uint64_t tag;
    struct sv_group *group;
    struct sv_match *matches;    /* in the order of posting */
    struct sv_line *prev, *next; /* among the stirred; prev is NULL while it is not */
};

static void stir(struct sv_line *line, struct sv_matcher *matcher)
{
    if (line->prev == NULL)
        DL_APPEND(matcher->stirred, line);
}

void sv_match_leave(struct sv_match *match)
{
    struct sv_line *line = match->line;
    if (line == NULL)
        return;
    DL_DELETE(line->matches, match);
    match->line = NULL;
    stir(line, &line->group->groups->matcher);
}

/* The receiver's side of the sequence from one member. */
static int pair_from(struct sv_group *group, int from, uint64_t tag,
                     struct sv_sequence **sequence_p)
{
    struct sv_pair_key key = { (uint64_t)from, (uint64_t)group->index, tag, false };
    return sv_group_pair(group, key, true, sequence_p);
}

/* Give the receive the next round from this member. */
static int meet_in(struct sv_match *match, struct sv_group *group, int from, uint64_t tag)
{
    struct sv_sequence *pair;
    SV_TRY(pair_from(group, from, tag, &pair));
    sv_round_meet(sv_operation_first_child(&match->operation), pair, from);
    sv_match_leave(match);
    sv_operation_wake(&match->operation);
    return SV_OK;
}

static int meet(struct sv_match *match, int from)
{
    return meet_in(match, match->line->group, from, match->line->tag);
}

/* Meet the member's first send up to round `last` that no receive has taken and that has not
 * failed; SV_EAGAIN if there is none. That send may still be on its way, behind a later one. */
static int meet_up_to(struct sv_match *match, int from, uint64_t last)
{
    struct sv_store_server *executor = match->line->group->groups->matcher.executor;
    struct sv_sequence *pair;
    SV_TRY(pair_from(match->line->group, from, match->line->tag, &pair));
    for (uint64_t next; (next = sv_sequence_rounds(pair) + 1) <= last;) {
        if (!sv_gather_discard_failed(executor, sv_sequence_id(pair), next))
            return meet(match, from);
        sv_sequence_skip_to(pair, next);
    }
    return SV_EAGAIN;
}

static int index_members(struct sv_group *group)
{
    int workers = group->groups->member->workers;
    SV_TRY(sv_calloc(&group->indexes, (size_t)workers));
    for (int rank = 0; rank < workers; rank++)
        group->indexes[rank] = SV_UNSET;
    for (int i = 0; i < group->size; i++)
        group->indexes[group->ranks[i]] = i;
    return SV_OK;
}

/* Senders are served in the order in which their sends have arrived, so none starves. */
static int meet_waiting_send(struct sv_match *match)
{
    const struct sv_line *line = match->line;
    struct sv_group *group = line->group;
    struct sv_store_server *executor = group->groups->matcher.executor;
    if (group->indexes == NULL)
        SV_TRY(index_members(group));
    int rank;
    uint64_t number;
    for (; sv_inbox_peek(executor, line->inbox, &rank, &number);
         sv_inbox_pop(executor, line->inbox)) {
        int from = rank < group->groups->member->workers ? group->indexes[rank] : SV_UNSET;
        int status = from != SV_UNSET ? meet_up_to(match, from, number) : SV_EAGAIN;
        if (status != SV_EAGAIN)
            return status;
    }
    return SV_EAGAIN;
}

/* Why the member can send no more, or NULL. */
static const struct sv_error *why_absent(const struct sv_group *group, int index)
{
    const struct sv_member *member = group->groups->member;
    return sv_peer_why_absent(sv_member_worker(member, group->ranks[index]),
                              sv_epoch_current(member), false);
}

/* The reason of one of the other members if none of them can send; else NULL. The search begins
 * where the last one ended. Without a scheduler, only a link tells of a member's end. */
static const struct sv_error *why_deserted(struct sv_group *group)
{
    const struct sv_member *member = group->groups->member;
    const struct sv_error *why = NULL;
    for (int i = 0; i < group->size; i++, group->witness = (group->witness + 1) % group->size) {
        if (group->witness == group->index)
            continue;
        if (sv_member_is_orphaned(member))
            (void)sv_peer_reach(sv_member_worker(member, group->ranks[group->witness]));
        why = why_absent(group, group->witness);
        if (why == NULL)
            break;
    }
    return why;
}

/* Returns SV_EAGAIN while it has to wait. */
static int meet_any(struct sv_match *match)
{
    int status = meet_waiting_send(match);
    if (status != SV_EAGAIN)
        return status;
    struct sv_group *group = match->line->group;
    const struct sv_error *why = why_deserted(group);
    if (why == NULL)
        return SV_EAGAIN;
    /* A send of this member's own may not have reached the inbox yet. */
    struct sv_pair_key key = { (uint64_t)group->index, (uint64_t)group->index, match->line->tag,
                               false };
    struct sv_sequence *own;
    SV_TRY(sv_group_pair(group, key, false, &own));
    status = meet_up_to(match, group->index, sv_sequence_rounds(own));
    return status != SV_EAGAIN
               ? status
               : sv_fail_with(sv_error_prefix(sv_error_clone(why), "no other member can send"));
}

/* Returns whether it has left its line. */
static bool settle(struct sv_match *match)
{
    int status = match->from == SV_ANY_MEMBER ? meet_any(match) : meet(match, match->from);
    if (status != SV_OK && status != SV_EAGAIN)
        sv_operation_fail(&match->operation, sv_error_caught());
    return status != SV_EAGAIN;
}

/* A receive from an absent member leaves out of turn, to fail as it would have without a line. */
static void review(struct sv_matcher *matcher)
{
    matcher->needs_review = false;
    struct sv_line *line;
    SV_DICT_EACH(line, &matcher->lines) {
        struct sv_match *match, *next;
        DL_FOREACH_SAFE(line->matches, match, next)
            if (match->from != SV_ANY_MEMBER && why_absent(line->group, match->from) != NULL)
                settle(match);
        stir(line, matcher);
    }
}

static struct sv_matcher *matcher_of(struct sv_module *module)
{
    return SV_CONTAINER_OF(module, struct sv_matcher, module);
}

static bool poll_lines(struct sv_module *module)
{
    struct sv_matcher *matcher = matcher_of(module);
    if (matcher->needs_review)
        review(matcher);
    bool worked = matcher->stirred != NULL;
    while (matcher->stirred != NULL) {
        struct sv_line *line = matcher->stirred;
        while (line->matches != NULL && settle(line->matches))
            continue;
        DL_DELETE(matcher->stirred, line);
        line->prev = NULL;
        if (line->matches == NULL)
            free(sv_dict_remove(&matcher->lines, &line->inbox, sizeof(line->inbox)));
    }
    return worked;
}

/* Once a worker recovers, every member's posts are refused. Members that only waited for each
 * other's sends would never find out. */
static void hear(struct sv_module *module, const struct sv_event *event)
{
    struct sv_matcher *matcher = matcher_of(module);
    matcher->needs_review |= event->kind == SV_ON_PRESENCE;
    if (event->kind != SV_ON_RECOVERY)
        return;
    struct sv_line *line;
    SV_DICT_EACH(line, &matcher->lines)
        while (line->matches != NULL)
            sv_operation_fail(&line->matches->operation, event->why);
}

static void on_send(void *watcher, uint64_t inbox)
{
    struct sv_matcher *matcher = watcher;
    struct sv_line *line = sv_dict_find(&matcher->lines, &inbox, sizeof(inbox));
    if (line != NULL)
        stir(line, matcher);
}

void sv_matcher_open(struct sv_groups *groups, struct sv_store_server *executor)
{
    static const struct sv_module_ops ops = { .hear = hear, .poll = poll_lines };
    groups->matcher.executor = executor;
    sv_inboxes_watch(executor, on_send, &groups->matcher);
    sv_module_add(groups->member, &groups->matcher.module, &ops);
}

void sv_matcher_close(struct sv_groups *groups)
{
    sv_inboxes_watch(groups->matcher.executor, NULL, NULL);
    sv_dict_free(&groups->matcher.lines, free);
}

bool sv_match_waits(const struct sv_match *match)
{
    return match->line != NULL;
}

/* This worker's own executor is asked, since it knows what has been sent with other tags. */
void sv_match_inspect(const struct sv_match *match, struct sv_operation_facts *facts)
{
    if (match->line == NULL)
        return;
    const struct sv_member *member = match->line->group->groups->member;
    facts->delay = match->delay;
    facts->holder = sv_member_worker(member, member->rank);
}

bool sv_match_is_needed(const struct sv_group *group, int from, uint64_t tag)
{
    const struct sv_dict *lines = &group->groups->matcher.lines;
    if (from == SV_ANY_MEMBER || sv_dict_count(lines) == 0)
        return from == SV_ANY_MEMBER;
    uint64_t inbox = sv_group_inbox(group, (uint64_t)group->index, tag);
    const struct sv_line *line = sv_dict_find(lines, &inbox, sizeof(inbox));
    return line != NULL && line->matches != NULL && why_absent(group, from) == NULL;
}

/* The match must join the line before the next pass. */
static int choose_line(struct sv_match *match, struct sv_group *group, int from, uint64_t tag)
{
    struct sv_matcher *matcher = &group->groups->matcher;
    uint64_t inbox = sv_group_inbox(group, (uint64_t)group->index, tag);
    struct sv_line *line = sv_dict_obtain(&matcher->lines, &inbox, sizeof(inbox), sizeof(*line));
    if (line == NULL)
        return sv_fail_memory();
    line->group = group;
    line->tag = tag;
    stir(line, matcher);
    match->line = line;
    match->from = from;
    snprintf(match->delay, sizeof(match->delay),
             "; %s for a send with tag %" PRIu64 " from any member",
             from == SV_ANY_MEMBER ? "it waits" : "an earlier receive waits", tag);
    return SV_OK;
}

static void join_line(struct sv_operation *operation)
{
    struct sv_match *match = (struct sv_match *)operation;
    DL_APPEND(match->line->matches, match);
}

int sv_match_seek(struct sv_match *match, struct sv_group *group, int from, uint64_t tag)
{
    if (!sv_match_is_needed(group, from, tag))
        return meet_in(match, group, from, tag);
    SV_TRY(choose_line(match, group, from, tag));
    join_line(&match->operation);
    return SV_OK;
}

static int advance(struct sv_operation *operation)
{
    return sv_match_waits((struct sv_match *)operation) ? SV_EAGAIN
                                                        : sv_plain_parent_ops.advance(operation);
}

static void fail(struct sv_operation *operation, const struct sv_error *why)
{
    (void)why;
    sv_match_leave((struct sv_match *)operation);
}

static void inspect(const struct sv_operation *operation, struct sv_operation_facts *facts)
{
    sv_match_inspect((const struct sv_match *)operation, facts);
}

int sv_match_define(struct sv_operation *round, struct sv_group *group, int from, uint64_t tag)
{
    static const struct sv_operation_ops ops = { .bytes = sizeof(struct sv_match),
                                                 .start = join_line,
                                                 .advance = advance,
                                                 .fail = fail,
                                                 .inspect = inspect };
    struct sv_match *match = sv_operation_new_parent(round, &ops);
    return match != NULL ? choose_line(match, group, from, tag) : sv_fail_memory();
}
