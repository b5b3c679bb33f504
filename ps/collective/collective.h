/* Process groups and their collectives.
 *
 * A collective is a round that stores nothing: a shape, and a layout on either side. The members
 * execute it, along a route of src/layout. A group has one sequence for those rounds, and one for
 * each pair of members and tag that sends; match.c finds which a receive from any member is in.
 * Collectives on GPU memory are the calls of pipeline.h instead. These calls take the
 * runtime's lock themselves. */
#ifndef SV_PS_COLLECTIVE_COLLECTIVE_H
#define SV_PS_COLLECTIVE_COLLECTIVE_H

#include "ps/store/client/client.h"
#include "ps/store/server/server.h"

/* A worker's groups. Stopping comes before its tasks are stopped, and releases the groups' streams.
 * Closing comes after the member has left. Both ignore NULL. */
struct sv_groups;
int sv_groups_open(const struct sv_member *member, struct sv_tasks *tasks, struct sv_store *store,
                   struct sv_store_server *executor, struct sv_groups **groups_p);
void sv_groups_stop(struct sv_groups *groups);
void sv_groups_close(struct sv_groups *groups);

/* Sends and receives of GPU memory end in two steps, which ignore NULL. The first releases their
 * streams without waiting, and so comes before anything that waits for a stream. The second comes
 * after the tasks have been stopped. */
void sv_groups_cancel_messages(struct sv_groups *groups);
void sv_groups_stop_messages(struct sv_groups *groups);

/* As sv_group_open. A group that the library opens for itself counts apart from the program's, and
 * errors do not speak of its rounds. */
int sv_groups_add(struct sv_groups *groups, const int *ranks, int count, bool is_internal,
                  struct sv_group **group_p);

/* As sv_post. Ordered items of GPU memory are calls on the group of their writers, and all others
 * go to the store. */
int sv_groups_post_items(struct sv_groups *groups, const struct sv_item *items, size_t count,
                         void *stream, struct sv_task **task_p);

/* Fail the group's next round for all members. */
void sv_group_abandon(struct sv_group *group, const struct sv_error *why);

/* Count this many of its rounds as past, whatever has been posted. */
void sv_group_skip_to(struct sv_group *group, uint64_t rounds);

/* Send bytes to one chosen server and back, to test and time a link. alone is a group of this
 * worker only. in and out are apart, and borrowed until the task ends. */
int sv_echo_post(struct sv_group *alone, int server, enum sv_memory memory, const void *in,
                 void *out, uint64_t bytes, struct sv_task **task_p);

#endif
