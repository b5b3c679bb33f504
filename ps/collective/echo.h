/* Echoes: bytes that go to one chosen server and come back, to test and time a link. Each is a
 * round that keeps nothing and has this worker as its only writer, so any server answers it. */
#ifndef SV_PS_COLLECTIVE_ECHO_H
#define SV_PS_COLLECTIVE_ECHO_H

#include <shardvan/group.h>

/* As sv_node_open, but a server that no van leads to fails only the tasks that need it. */
int sv_node_open_partly(const struct sv_node_opts *opts, struct sv_node **node_p);

/* alone is a group of this worker only. in and out are apart, and borrowed until the task ends. */
int sv_echo_post(struct sv_group *alone, int server, enum sv_memory memory, const void *in,
                 void *out, uint64_t bytes, struct sv_task **task_p);

/* The link to a server as sv_link_describe gives it, or "none" if none has been tried. */
void sv_echo_path(struct sv_node *node, int server, char *text, size_t room);

#endif
